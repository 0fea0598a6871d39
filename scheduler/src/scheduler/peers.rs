//! Takes a prompt's prefix from another server's cache, and offers this one's to the others.
//!
//! A request whose own tiers lack much of its prompt waits a moment while the peers say how much they
//! have. An answer is only an offer: what does not arrive is computed.

use std::time::Duration;

use terrace_kvcache::{BlockHash, BlockId, HoldId, Origin, PeerId, RankId, Tier};

use super::{Scheduler, Timer};
use crate::rank::LEASE_GRACE;
use crate::sequence::Sequence;
use crate::{Command, RequestId};

/// The longest that a request waits for the peers' answers.
pub const PEER_ANSWER_TIME: Duration = Duration::from_millis(500);
/// Peers are not asked about fewer rows than this.
const LEAST_ROWS: usize = 4;
/// What a peer can read. Memory that others lend to this server is theirs to serve.
const OWN_TIERS: [Tier; 3] = [Tier::Device, Tier::Host, Tier::Disk];

/// Blocks that stay as they are while a peer reads them.
#[derive(Debug)]
pub struct HeldForPeer {
    /// To [let go](Scheduler::let_go) of afterwards.
    pub holds: Vec<HoldId>,
    /// The rank that has them.
    pub rank: RankId,
    /// Where each is.
    pub blocks: Vec<(Tier, BlockId)>,
}

impl Scheduler {
    /// Says how many peers answer each [`Command::FindPrefix`].
    pub fn set_peers(&mut self, peers: usize) {
        self.peers = peers;
    }

    /// Has a new sequence wait for the peers' answers, if they could save it much.
    pub(super) fn ask_peers(&mut self, seq: &mut Sequence, rank: RankId) {
        let (limits, cache) = (&self.limits, &self.shared.cache);
        if self.peers == 0
            || seq.kv_transfer.origin() != Origin::Tiers
            || !cache.peers_pay(rank, 1.0)
        {
            return;
        }
        let rows = seq.reusable(limits);
        let lacking = rows.len() - cache.lookup(rank, &Tier::ALL, rows).total();
        if lacking >= LEAST_ROWS {
            self.shared.commands.push(Command::FindPrefix { request: seq.id, rows: rows.into() });
            seq.awaited_peers = self.peers;
            self.set_timer(self.shared.now + PEER_ANSWER_TIME, Timer::PeerAnswers(seq.id));
        }
    }

    /// Gives one peer's answer to a [`Command::FindPrefix`]: the rows that it has, or 0 if it failed.
    pub fn peer_has(&mut self, id: RequestId, peer: PeerId, rows: usize) {
        self.hear_peers(id, |seq| {
            seq.awaited_peers -= 1;
            if rows > seq.peer_offer.map_or(0, |(_, best)| best) {
                seq.peer_offer = Some((peer, rows));
            }
        });
    }

    /// Lets `hear` change the sequence of a request that waits for peers, if one still does.
    pub(super) fn hear_peers(&mut self, id: RequestId, hear: impl Fn(&mut Sequence)) {
        for rank in self.placed.get(&id).map(|placed| placed.ranks.clone()).unwrap_or_default() {
            let own = &mut self.ranks[rank.index()];
            if let Some(seq) = own.sequence(id).filter(|seq| seq.awaited_peers > 0) {
                hear(seq);
                own.full = false;
                self.wake(rank);
            }
        }
        self.settle();
    }

    /// How many of a prompt's rows a peer could take from here.
    pub fn rows_for_peer(&self, rows: &[BlockHash]) -> usize {
        let cached = self.ranks.iter().map(|rank| self.cache().lookup(rank.id, &OWN_TIERS, rows));
        cached.map(|tiers| tiers.total()).max().unwrap_or(0)
    }

    /// Holds the longest run of these blocks, from the first, that one rank has.
    pub fn hold_for_peer(&mut self, hashes: &[BlockHash]) -> HeldForPeer {
        let cache = &mut self.shared.cache;
        let found =
            self.ranks.iter().map(|it| (it.id, cache.locate(it.id, &OWN_TIERS, hashes).collect()));
        let longest = found.max_by_key(|(_, blocks): &(_, Vec<_>)| blocks.len());
        let (rank, blocks) = longest.expect("there is a rank");
        // A disk block needs no hold, as it is read by its hash and checked.
        let holds = [Tier::Device, Tier::Host].map(|tier| {
            let own = blocks.iter().filter(|block| block.0 == tier).map(|block| block.1);
            cache.hold(rank, tier, own.collect())
        });
        if let Some(&(Tier::Device, last)) = blocks.last()
            && self.ranks[rank.index()].renew_leases(last, &self.shared)
        {
            self.set_timer(self.shared.now + LEASE_GRACE, Timer::LeaseGrace(rank));
        }
        HeldForPeer { holds: holds.into(), rank, blocks }
    }
}
