//! Brings blocks to a device: for a request that starts, or ahead of one.

use super::jobs::Source;
use super::{Cache, HoldId, JobId};
use crate::pool::Holder;
use crate::{BlockHash, BlockId, LoadPolicy, PeerId, PerTier, Purpose, RankId, Tier};

/// Where a request gets the blocks that its device lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// From the rank's own tiers, as far as they have them.
    Tiers,
    /// The same, and then from a peer whose cache has this many of the blocks, from the first.
    TiersAndPeer(PeerId, usize),
    /// From the rank that prefilled it and keeps the whole chain under this hold.
    Held(HoldId),
    /// From the peer that prefilled it.
    Peer(PeerId),
    /// From a rank that has yet to prefill it, by [`feed`](Cache::feed) and [`seal`](Cache::seal).
    Push,
}

/// The device blocks of a request that may start.
#[derive(Debug)]
pub struct Admission {
    /// All that it asked for.
    pub blocks: Vec<BlockId>,
    /// The leading ones that are ready, by the tier that had them when the request arrived.
    pub hits: PerTier<usize>,
    /// Fills blocks after those. The request must wait until this has [`Landed`](super::Landed).
    pub job: Option<JobId>,
}

/// What became of a prefetch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Prefetching {
    /// This many blocks are on their way, or none if there is nothing to gain or no room.
    Started(usize),
    /// Other transfers must end first.
    Later,
}

impl Cache {
    /// Takes hold of `prefix`, which [`prefix`](Self::prefix) just gave for `hashes`, and of enough
    /// empty blocks to make `total`, and sends for further blocks of `hashes`.
    ///
    /// It takes all or nothing, so two requests never wait for each other with half their blocks.
    pub fn admit(
        &mut self,
        rank: RankId,
        hashes: &[BlockHash],
        prefix: Vec<BlockId>,
        total: usize,
        origin: Origin,
    ) -> Option<Admission> {
        let present = prefix.len();
        if total - present > self.room_beside(rank, &prefix) {
            return None;
        }
        let blocks = self.extend_chain(rank, prefix, total, Holder::User)?;
        let mut hits = PerTier::default();
        for &block in &blocks[..present] {
            let prefetched = self.device_mut(rank).note_reuse(block);
            prefetched.inspect(|mark| self.stats.tiers[mark.from].prefetch_used += 1);
            hits[prefetched.filter(|mark| mark.queued).map_or(Tier::Device, |mark| mark.from)] += 1;
        }

        let found = match origin {
            Origin::Tiers | Origin::TiersAndPeer(..) => {
                self.find_below(rank, &hashes[present..], false)
            }
            _ => Vec::new(),
        };
        let (purpose, end) = match origin {
            Origin::Tiers => (Purpose::Load, present + found.len()),
            Origin::TiersAndPeer(_, has) => {
                (Purpose::Load, (present + found.len()).max(has.min(hashes.len())))
            }
            Origin::Held(id) => (Purpose::Handoff, hashes.len().min(self.holds[&id].blocks.len())),
            Origin::Peer(_) | Origin::Push => (Purpose::Handoff, hashes.len()),
        };
        let job = (end > present).then(|| {
            self.device_mut(rank).hold(&blocks[..end], Holder::Copy);
            let job = self.open_load(purpose, rank, hashes, blocks[..end].to_vec(), present);
            match origin {
                Origin::Tiers => self.send_for(job, rank, &found),
                Origin::TiersAndPeer(peer, _) => {
                    self.send_for(job, rank, &found);
                    self.send(job, vec![Source::Peer(peer); end - present - found.len()]);
                }
                Origin::Held(id) => {
                    let (from, chain) = (self.holds[&id].rank, self.holds[&id].blocks.clone());
                    self.feed(job, from, &chain, 1, 1);
                }
                Origin::Peer(peer) => self.send(job, vec![Source::Peer(peer); end - present]),
                Origin::Push => return job,
            }
            self.seal(job);
            job
        });
        Some(Admission { blocks, hits, job })
    }

    /// Takes hold of `count` more device blocks for a request and appends them to `table`, unless
    /// there are not so many now.
    pub fn grow(&mut self, rank: RankId, count: usize, table: &mut Vec<BlockId>) -> bool {
        self.allocate(rank, count, Holder::User, table)
    }

    /// Starts to bring a chain to the device, for a request that is waiting. `spare` blocks are
    /// left for those ahead of it.
    pub fn prefetch_queued(
        &mut self,
        rank: RankId,
        hashes: &[BlockHash],
        spare: usize,
    ) -> Prefetching {
        self.prefetch(rank, hashes, Some(spare), true)
    }

    /// Starts to bring a chain to the device for a request that has yet to arrive, and counts what
    /// is there as just used. With `spare` of `None` the rank is idle, and the budget does not apply.
    pub fn prefetch_ahead(
        &mut self,
        rank: RankId,
        hashes: &[BlockHash],
        spare: Option<usize>,
    ) -> Prefetching {
        self.prefetch(rank, hashes, spare, false)
    }

    fn prefetch(
        &mut self,
        rank: RankId,
        hashes: &[BlockHash],
        spare: Option<usize>,
        queued: bool,
    ) -> Prefetching {
        let hashes = &*self.to_fetch(rank, hashes, !queued);
        let prefix = self.prefix(rank, hashes);
        let present = prefix.len();
        if hashes.get(present).is_some_and(|hash| self.device(rank).is_arriving(hash)) {
            return Prefetching::Later;
        }
        // With no request waiting, even a slow load takes no one's time.
        let mut found = self.find_below(rank, &hashes[present..], !queued);
        if found.is_empty() && queued {
            return Prefetching::Started(0);
        }
        let mut room = self.room_beside(rank, &prefix);
        if let Some(spare) = spare {
            let taken = self.ranks[rank.index()].prefetching + self.hinted_count(rank);
            room = room.saturating_sub(spare).min(self.prefetch_budget(rank).saturating_sub(taken));
        }
        if room < found.len() && self.is_draining(rank) {
            return Prefetching::Later;
        }
        found.truncate(room);
        // Making room may write to the lower tiers, which must not evict what was found there.
        self.pin_found(rank, &found, true);
        let chain = self.extend_chain(rank, prefix, present + found.len(), Holder::Copy);
        let outcome = chain.map_or(Prefetching::Later, |chain| {
            let job = self.open_load(Purpose::Prefetch, rank, hashes, chain, present);
            self.job(job).queued = queued;
            self.ranks[rank.index()].prefetching += found.len();
            self.send_for(job, rank, &found);
            self.seal(job);
            Prefetching::Started(found.len())
        });
        self.pin_found(rank, &found, false);
        outcome
    }

    /// Whether blocks from peers are worth waiting for. They count as the remote tier.
    pub fn peers_pay(&self, rank: RankId, blocks_per_row: f64) -> bool {
        self.policy.load == LoadPolicy::Always
            || self.ranks[rank.index()].costs.load_pays(self.now, Tier::Remote, blocks_per_row)
    }

    /// The device blocks that could be allocated while `prefix` is held.
    pub fn room_beside(&self, rank: RankId, prefix: &[BlockId]) -> usize {
        let device = self.device(rank);
        device.available() - prefix.iter().filter(|&&id| !device.is_held(id)).count()
    }

    /// Holds `chain` and adds empty blocks up to `total`, unless old contents must be saved first.
    fn extend_chain(
        &mut self,
        rank: RankId,
        mut chain: Vec<BlockId>,
        total: usize,
        holder: Holder,
    ) -> Option<Vec<BlockId>> {
        self.device_mut(rank).hold(&chain, holder);
        if self.allocate(rank, total - chain.len(), holder, &mut chain) {
            return Some(chain);
        }
        self.device_mut(rank).release(&chain, holder);
        None
    }

    fn allocate(
        &mut self,
        rank: RankId,
        count: usize,
        holder: Holder,
        table: &mut Vec<BlockId>,
    ) -> bool {
        if !self.make_room(rank, Tier::Device, count) {
            return false;
        }
        let (device, start) = (self.device_mut(rank), table.len());
        table.resize_with(start + count, || device.allocate(holder).expect("the room was counted"));
        // Blocks that follow each other in memory can move in one copy.
        table[start..].sort_unstable();
        true
    }

    /// The nearest copies of the longest prefix of `hashes` that is worth loading.
    pub(super) fn find_below(
        &self,
        rank: RankId,
        hashes: &[BlockHash],
        at_any_cost: bool,
    ) -> Vec<(Tier, BlockId)> {
        // The cost of a resume set was weighed as a whole, when it was chosen.
        let always =
            at_any_cost || self.policy.load == LoadPolicy::Always || self.groups.is_hybrid();
        let pays =
            |&tier: &Tier| always || self.ranks[rank.index()].costs.load_pays(self.now, tier, 1.0);
        let tiers: Vec<_> = self.lower_tiers(rank).filter(pays).collect();
        self.locate(rank, &tiers, hashes).collect()
    }

    pub(super) fn pin_found(&mut self, rank: RankId, found: &[(Tier, BlockId)], pin: bool) {
        for &(tier, block) in found.iter().rev() {
            let pool = self.pool_mut((rank, tier));
            if pin {
                pool.hold(&[block], Holder::Copy)
            } else {
                pool.release(&[block], Holder::Copy)
            }
        }
    }

    /// Opens a job that fills a pinned chain from `present` on.
    fn open_load(
        &mut self,
        purpose: Purpose,
        rank: RankId,
        hashes: &[BlockHash],
        chain: Vec<BlockId>,
        present: usize,
    ) -> JobId {
        let targets = hashes.iter().copied().zip(chain.iter().copied()).skip(present).collect();
        self.open_job(purpose, (rank, Tier::Device), chain, targets)
    }

    fn send_for(&mut self, job: JobId, rank: RankId, found: &[(Tier, BlockId)]) {
        for run in found.chunk_by(|a, b| a.0 == b.0) {
            let pool = (rank, run[0].0);
            self.pin(job, pool, run.iter().map(|&(_, block)| block).collect());
            for &(_, block) in run {
                self.pool_mut(pool).note_reuse(block);
            }
        }
        self.send(job, found.iter().map(|&(tier, id)| Source::Pool((rank, tier), id)).collect());
    }
}
