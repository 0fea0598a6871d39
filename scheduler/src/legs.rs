//! Splits a request between a prefill rank and a decode rank.
//!
//! The prefill leg computes the prompt and its token is dropped. The decode leg gets the full
//! blocks that it lacks, computes the rest of the prompt and answers. Whatever goes wrong on the
//! way, the decode leg just computes more.

use std::sync::Arc;

use terrace_kvcache::{HoldId, JobId, Origin, PeerId, RankId};

use crate::rank::{LEASE_GRACE, Notice, Shared};
use crate::scheduler::{Placement, Timer};
use crate::sequence::Sequence;
use crate::{Command, Handoff, Limits, Request, RequestId, Scheduler, Stopping};

/// The prefill pool does not take a prompt of which it would compute this many times more than the
/// decode rank.
const MAX_EXTRA_WORK: usize = 8;

/// The part of a request that this process has, when a router outside splits it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Leg {
    /// All of it.
    Whole,
    /// Its blocks are kept afterwards, until [`end_lease`](Scheduler::end_lease), the lease's end,
    /// or another request needs their room.
    Prefill,
    /// Its prompt's blocks are pulled from the peer that had the prefill leg.
    Decode {
        /// The peer.
        peer: PeerId,
        /// Its number for the lease.
        lease: u64,
    },
}

/// The part that a sequence plays in a handoff.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Duty {
    /// None, or none any more.
    Answer,
    /// Answers, and leaves its blocks for a peer.
    Lease,
    /// Prefills, and leaves its blocks for a decode rank.
    Keep,
    /// Prefills, and sends its blocks through a job.
    Feed(JobId),
    /// Answers with the blocks that a prefill rank kept.
    Pull(HoldId),
    /// Answers with the blocks that a peer kept.
    PullFrom(PeerId, u64),
    /// Answers with the blocks that it will be fed.
    Await,
}

impl Duty {
    /// Whether the client gets its tokens.
    pub(crate) fn answers(self) -> bool {
        !matches!(self, Self::Keep | Self::Feed(_))
    }

    pub(crate) fn origin(self) -> Origin {
        match self {
            Self::Answer | Self::Lease | Self::Keep | Self::Feed(_) => Origin::Tiers,
            Self::Pull(hold) => Origin::Held(hold),
            Self::PullFrom(peer, _) => Origin::Peer(peer),
            Self::Await => Origin::Push,
        }
    }

    /// Frees the other leg from waiting for this one.
    pub(crate) fn wind_up(self, shared: &mut Shared) {
        match self {
            Self::Feed(job) => shared.cache.seal(job),
            Self::Pull(hold) => shared.cache.let_go(hold),
            Self::PullFrom(peer, lease) => shared.commands.push(Command::EndLease { peer, lease }),
            Self::Answer | Self::Lease | Self::Keep | Self::Await => {}
        }
    }
}

impl Sequence {
    /// Sends on its full blocks, if it feeds a job. The `ahead` positions that a step is computing
    /// count too, in the first `done` layers.
    pub(crate) fn feed(
        &self,
        rank: RankId,
        ahead: usize,
        done: usize,
        block_size: usize,
        shared: &mut Shared,
    ) {
        if let (Duty::Feed(job), false) = (self.duty, self.cancelled) {
            shared.cache.feed(job, rank, self.full_blocks(ahead, block_size), done, shared.layers);
        }
    }
}

impl Scheduler {
    /// Sends a new request to its first rank.
    pub(crate) fn dispatch(&mut self, request: Request, leg: Leg) {
        let decode = self.route(&request.content, false);
        let duty = match leg {
            Leg::Prefill => Duty::Lease,
            Leg::Decode { peer, lease } => Duty::PullFrom(peer, lease),
            Leg::Whole if !self.is_split(&request, decode.1) => Duty::Answer,
            Leg::Whole if self.strategy.handoff == Handoff::Pull => Duty::Keep,
            Leg::Whole => Duty::Await,
        };
        let other_leg = matches!(duty, Duty::Keep | Duty::Await).then(|| request.clone());
        self.placed.insert(request.id, Placement { ranks: Vec::new(), other_leg });
        match duty {
            Duty::Keep => self.start_prefill(request, duty),
            Duty::Await => self.start(Sequence::new(request, duty), (decode.0, 0)),
            _ => self.start(Sequence::new(request, duty), decode),
        }
    }

    /// Acts on the news of a rank.
    pub(crate) fn apply(&mut self, notice: Notice) {
        match notice {
            Notice::Reserved(id, job) => {
                let request = self.placement(id).other_leg.take();
                self.start_prefill(request.expect("a request reserves once"), Duty::Feed(job));
            }
            Notice::Answered => self.unfinished -= 1,
            Notice::Reclaimed(id) => _ = self.leases.remove(&id),
            Notice::Left(rank, seq, hold) => {
                self.placement(seq.id).ranks.retain(|&other| other != rank);
                match hold {
                    Some(hold) if seq.duty == Duty::Keep => self.start_decode(seq.id, hold),
                    Some(hold) => self.lease(seq.id, rank, hold),
                    None => {}
                }
                if seq.duty.answers() && !seq.cancelled {
                    self.expect_next_turn(&seq);
                }
                if self.placement(seq.id).ranks.is_empty() {
                    self.placed.remove(&seq.id);
                    self.conversations.dismiss(seq.id);
                }
                self.wake(rank);
            }
        }
    }

    /// Gives up the blocks that were kept after a [`Leg::Prefill`], unless that has happened.
    pub fn end_lease(&mut self, id: RequestId) {
        if let Some(hold) = self.leases.remove(&id) {
            self.let_go(hold);
        }
    }

    /// The prefill legs whose blocks are being kept.
    pub fn leases(&self) -> usize {
        self.leases.len()
    }

    fn lease(&mut self, id: RequestId, rank: RankId, hold: HoldId) {
        if let Some(earlier) = self.leases.insert(id, hold) {
            self.shared.cache.let_go(earlier);
        }
        self.set_timer(self.shared.now + self.strategy.lease, Timer::Lease(id));
        self.set_timer(self.shared.now + LEASE_GRACE, Timer::LeaseGrace(rank));
    }

    /// Whether the prefill pool takes a request whose decode rank lacks this many of its tokens.
    fn is_split(&self, request: &Request, lacking: usize) -> bool {
        let (content, block_size) = (&request.content, self.limits.block_size);
        let fits = |limits: Limits| limits.check(content.known(), 1).is_ok();
        self.prefill_limits.is_some_and(fits)
            && self.can_prefill()
            && content.known() > block_size
            && !content.names().is_empty()
            && request.sampling.prompt_logprobs.is_none()
            && self.pays_to_split(lacking, || self.route(content, true).1)
    }

    /// The same, from just the tokens that the decode rank and the best prefill rank lack.
    pub(crate) fn pays_to_split(&self, decode: usize, prefill: impl FnOnce() -> usize) -> bool {
        decode >= self.strategy.min_prefill_tokens && prefill() <= MAX_EXTRA_WORK * decode
    }

    fn start_prefill(&mut self, request: Request, duty: Duty) {
        let target = self.route(&request.content, true);
        let leg = Request { sampling: Arc::default(), stopping: Stopping::after(1), ..request };
        self.start(Sequence::new(leg, duty), target);
    }

    fn start_decode(&mut self, id: RequestId, hold: HoldId) {
        let request = self.placement(id).other_leg.take().expect("a request is prefilled once");
        let (rank, _) = self.route(&request.content, false);
        let mut seq = Sequence::new(request, Duty::Pull(hold));
        seq.started = true;
        self.start(seq, (rank, 0));
    }

    /// Queues a sequence on a rank that is expected to compute this many tokens of its prompt.
    fn start(&mut self, mut seq: Sequence, (rank, backlog): (RankId, usize)) {
        seq.backlog = backlog;
        self.placement(seq.id).ranks.push(rank);
        self.ranks[rank.index()].last_chosen = self.tick();
        self.ranks[rank.index()].add(seq);
        self.wake(rank);
    }
}
