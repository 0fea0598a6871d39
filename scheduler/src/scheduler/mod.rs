//! The one object that a driver talks to: all ranks of a process or a cluster, and their cache.

mod disaggregation;
mod drafts;
mod hints;
mod journal;
mod loss;
mod masks;
mod peers;
mod route;
mod scorers;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;
use terrace_kvcache::{
    BlockHash, Cache, DiskChange, HoldId, Oracle, Paused, PeerId, RankId, Selection, Tier,
    TransferId, TurnId,
};

use self::hints::Pending;
pub use self::peers::{HeldForPeer, PEER_ANSWER_TIME};
use crate::rank::{Rank, Shared};
use crate::{
    Batch, ChunkOutput, Command, Config, DraftStats, Event, FinishReason, Handoff, Limits,
    MAX_MASK_WAIT, Prefetch, Refusal, Request, RequestId, RequestPart, Role, Stats, Strategy,
};

/// Where a request is.
#[derive(Debug)]
pub(crate) struct Placement {
    /// The ranks that have a part of it.
    pub(crate) ranks: Vec<RankId>,
    pub(crate) turn: TurnId,
    /// The request, for a part that has yet to start.
    pub(crate) other_part: Option<Request>,
}

#[derive(Debug)]
pub(crate) enum Timer {
    Lease(RequestId),
    /// A lease on this rank may now be reclaimed.
    LeaseGrace(RankId),
    Hold(HoldId),
    NextTurn(Paused, Arc<Vec<BlockHash>>),
    PeerAnswers(RequestId),
    /// A step on this rank may have waited long enough for its masks.
    Masks(RankId),
}

/// Decides what each step computes and which blocks move.
#[derive(Debug)]
pub struct Scheduler {
    pub(crate) strategy: Strategy,
    /// What every rank that decodes can take, and every rank of the prefill pool if there is one.
    pub(crate) limits: Limits,
    pub(crate) prefill_limits: Option<Limits>,
    pub(crate) ranks: Vec<Rank>,
    pub(crate) shared: Shared,
    pub(crate) placed: FxHashMap<RequestId, Placement>,
    pub(crate) leases: FxHashMap<RequestId, HoldId>,
    pub(crate) hints: Vec<Pending>,
    /// The hashes in all of [`Timer::NextTurn`].
    expected_rows: usize,
    /// The requests that have not ended, and the most that there may be.
    pub(crate) unfinished: usize,
    max_requests: usize,
    peers: usize,
    timers: BTreeMap<(Duration, u64), Timer>,
    ticks: u64,
    /// The sequences that have been given to ranks.
    routed: usize,
    /// What [`Routing::LlmdEstimated`](crate::Routing) has sent to each rank.
    sent: Vec<scorers::Sent>,
    ready: VecDeque<RankId>,
}

impl Scheduler {
    /// An idle scheduler with an empty cache, at time zero. [`Limits`] alone make one rank.
    pub fn new(config: impl Into<Config>) -> Self {
        let config = config.into();
        let groups = config.limits().groups;
        let pools = config.ranks.iter().map(|rank| (rank.limits.device_blocks, rank.tiers));
        let prefill = config.ranks.iter().filter(|rank| rank.role == Role::Prefill);
        Self {
            strategy: config.strategy,
            limits: config.limits(),
            prefill_limits: prefill.map(|rank| rank.limits).min_by_key(|l| l.room_after(0)),
            ranks: (0..)
                .zip(&config.ranks)
                .map(|(id, rank)| Rank::new(RankId(id), rank, &config.strategy))
                .collect(),
            shared: Shared {
                cache: Cache::new(config.strategy.cache, groups, pools),
                now: Duration::ZERO,
                // A block of a hybrid model holds only some of its layers, so it moves whole.
                layers: if groups.is_hybrid() { 1 } else { config.layers },
                events: Vec::new(),
                commands: Vec::new(),
                notices: VecDeque::new(),
                drafts: DraftStats::default(),
            },
            placed: FxHashMap::default(),
            leases: FxHashMap::default(),
            hints: Vec::new(),
            expected_rows: 0,
            unfinished: 0,
            max_requests: config.max_requests(),
            peers: 0,
            timers: BTreeMap::new(),
            ticks: 0,
            routed: 0,
            sent: Vec::new(),
            ready: VecDeque::new(),
        }
    }

    /// Says what time it is, which never goes back, and acts on the timers that are due.
    pub fn set_time(&mut self, now: Duration) {
        self.shared.now = now;
        self.shared.cache.set_time(now);
        while let Some(due) = self.timers.first_entry().filter(|timer| timer.key().0 <= now) {
            match due.remove() {
                Timer::Lease(id) => self.end_lease(id),
                Timer::LeaseGrace(rank) => {
                    self.ranks[rank.index()].full = false;
                    self.announce(rank);
                }
                Timer::Masks(rank) => self.announce(rank),
                Timer::Hold(hold) => self.let_go(hold),
                Timer::NextTurn(paused, hashes) => self.prefetch_turn(paused, &hashes),
                Timer::PeerAnswers(id) => self.hear_peers(id, |seq| seq.awaited_peers = 0),
            }
            self.settle();
        }
    }

    /// When it next needs [`set_time`](Self::set_time), even if nothing else happens.
    pub fn next_timer(&self) -> Option<Duration> {
        self.timers.first_key_value().map(|(&(at, _), _)| at)
    }

    /// Queues a request.
    pub fn add(&mut self, request: Request) -> Result<(), Refusal> {
        self.add_part(request, RequestPart::Whole)
    }

    /// Queues a request, or the part of one that a router gave this process.
    pub fn add_part(&mut self, request: Request, part: RequestPart) -> Result<(), Refusal> {
        self.limits.check(request.content.known(), request.stopping.max_tokens)?;
        if self.placed.contains_key(&request.id) {
            return Err(Refusal::DuplicateId);
        }
        if self.unfinished == self.max_requests {
            return Err(Refusal::QueueFull { limit: self.limits.max_queued });
        }
        self.unfinished += 1;
        self.dispatch(request, part);
        self.settle();
        Ok(())
    }

    /// Ends a request, if it has not ended yet. Its blocks return once nothing writes to them.
    pub fn cancel(&mut self, id: RequestId) {
        let ranks = self.placed.get(&id).map(|placed| placed.ranks.clone()).unwrap_or_default();
        let cancel = |rank: &RankId| self.ranks[rank.index()].cancel(id, &mut self.shared);
        if ranks.iter().map(cancel).fold(false, |any, cancelled| any | cancelled) {
            self.unfinished -= 1;
            self.shared.events.push((id, Event::Finished(FinishReason::Cancelled)));
            for rank in ranks {
                if self.awaits_masks(rank) {
                    self.announce(rank);
                }
            }
            self.settle();
        }
    }

    /// Says that the answer to the prompt with these hashes has called a tool, so that its conversation
    /// waits for no person.
    pub fn awaits_tool(&mut self, hashes: &[BlockHash]) {
        self.shared.cache.awaits_tool(hashes);
    }

    /// Takes one of the ranks that may have new work to [`schedule`](Self::schedule).
    pub fn next_ready(&mut self) -> Option<RankId> {
        self.ready.pop_front().inspect(|rank| self.ranks[rank.index()].woken = false)
    }

    /// A rank's next step, or `None` if it has nothing to run until it is ready again.
    pub fn schedule(&mut self, rank: RankId) -> Option<Batch> {
        let batch = self.ranks[rank.index()].schedule(true, &mut self.shared);
        self.settle();
        batch
    }

    /// Like [`schedule`](Self::schedule), but no waiting request starts. Ranks that step together
    /// can so start their prompts together.
    pub fn schedule_running(&mut self, rank: RankId) -> Option<Batch> {
        let batch = self.ranks[rank.index()].schedule(false, &mut self.shared);
        self.settle();
        batch
    }

    /// How many more tokens each request of a rank's only step in flight could sample after it,
    /// with no end and no preemption before the last. It is 0 unless all of them can
    /// [fast-forward](Self::fast_forward).
    pub fn steady_tokens(&mut self, rank: RankId) -> usize {
        self.ranks[rank.index()].steady_tokens(&mut self.shared.cache)
    }

    /// Has a rank's only step in flight yield up to `tokens` more for each request that decodes and
    /// has no real tokens, as far as its length and the free blocks allow. They get no event.
    pub fn fast_forward(&mut self, rank: RankId, tokens: usize) {
        self.ranks[rank.index()].fast_forward(tokens, &mut self.shared.cache);
    }

    /// Says that a rank's oldest step in flight has written its first `layers` layers. Only a
    /// layer-wise handoff needs to know.
    pub fn layers_done(&mut self, rank: RankId, layers: usize) {
        if self.strategy.handoff == Handoff::Layerwise && layers < self.shared.layers {
            self.ranks[rank.index()].layers_done(layers, &mut self.shared);
        }
    }

    /// Applies the outputs of a rank's oldest step in flight, one for each of its chunks.
    pub fn complete(&mut self, rank: RankId, outputs: Vec<ChunkOutput>) {
        self.ranks[rank.index()].complete(outputs, &mut self.shared);
        if self.awaits_masks(rank) {
            self.set_timer(self.shared.now + MAX_MASK_WAIT, Timer::Masks(rank));
        }
        self.announce(rank);
        self.settle();
    }

    /// Ends a transfer, whose first `copied` blocks arrived. `took` leaves out any wait in a queue.
    pub fn transfer_done(&mut self, id: TransferId, copied: usize, took: Duration) {
        self.shared.cache.transfer_done(id, copied, took);
        self.settle();
    }

    /// Says how many empty blocks a peer lends from now on; 0 if it is lost.
    pub fn borrow(&mut self, peer: PeerId, blocks: u32) {
        self.shared.cache.borrow(peer, blocks);
    }

    /// Has the cache evict by what `oracle` knows of the future, as only a simulation can.
    pub fn foresee(&mut self, oracle: &Arc<dyn Oracle>) {
        self.shared.cache.foresee(oracle);
    }

    /// Says what a rank's disk pool holds at the start, or has gained or lost by other servers.
    pub fn disk_changed(&mut self, rank: RankId, changes: Vec<DiskChange>) {
        self.shared.cache.disk_changed(rank, changes);
    }

    /// Forgets the selected blocks in `tiers`, and says how many there were.
    pub fn delete(&mut self, selection: &Selection, tiers: &[Tier]) -> usize {
        let deleted = self.shared.cache.delete(selection, tiers);
        // A request may have waited for blocks that will now never arrive.
        (0..self.ranks.len() as u32).for_each(|rank| self.announce(RankId(rank)));
        self.settle();
        deleted
    }

    /// Ends a hold, unless it has ended.
    pub fn let_go(&mut self, hold: HoldId) {
        self.shared.cache.let_go(hold);
        self.settle();
    }

    /// Takes what has happened to requests since the last call.
    pub fn events(&mut self) -> impl Iterator<Item = (RequestId, Event)> + '_ {
        self.shared.events.drain(..)
    }

    /// Takes what it has asked for since the last call.
    pub fn commands(&mut self) -> impl Iterator<Item = Command> + '_ {
        self.shared.cache.transfers().map(Command::Copy).chain(self.shared.commands.drain(..))
    }

    /// A rank's steps that were scheduled and have not completed.
    pub fn steps_in_flight(&self, rank: RankId) -> usize {
        self.ranks[rank.index()].steps_in_flight()
    }

    /// Whether it has no request, hint or transfer in progress.
    pub fn is_idle(&self) -> bool {
        self.placed.is_empty() && self.hints.is_empty() && self.shared.cache.is_still()
    }

    /// The cache, to read its occupancy and counters.
    pub fn cache(&self) -> &Cache {
        &self.shared.cache
    }

    /// The load on one rank.
    pub fn rank_stats(&self, rank: RankId) -> Stats {
        self.ranks[rank.index()].stats(&self.shared.cache)
    }

    /// The load on all ranks. A request counts once on each rank that has a part of it.
    pub fn stats(&self) -> Stats {
        let ranks = || self.ranks.iter().map(|rank| self.rank_stats(rank.id));
        Stats {
            running: ranks().map(|rank| rank.running).sum(),
            waiting: ranks().map(|rank| rank.waiting).sum(),
            blocks: self.shared.cache.total_occupancy(Tier::Device),
            preemptions: ranks().map(|rank| rank.preemptions).sum(),
        }
    }

    /// Checks that every block is free, cached, or held by exactly those that list it, and that
    /// only requests in progress take places in the queue.
    pub fn audit(&self) -> Result<(), String> {
        if self.unfinished > self.placed.len() {
            return Err(format!("{} requests take {} places", self.placed.len(), self.unfinished));
        }
        self.shared.cache.audit(self.ranks.iter().flat_map(Rank::holdings))
    }

    /// Follows up on everything that the last call set in motion.
    pub(crate) fn settle(&mut self) {
        let mut changed = false;
        loop {
            if let Some(landed) = self.shared.cache.next_landed() {
                self.ranks[landed.rank.index()].landed(landed, &mut self.shared);
            } else if let Some(notice) = self.shared.notices.pop_front() {
                self.apply(notice);
            } else if let Some(rank) = self.shared.cache.next_changed() {
                self.ranks[rank.index()].full = false;
                self.wake(rank);
                changed = true;
            } else if std::mem::take(&mut changed) {
                self.advance_hints();
            } else {
                return;
            }
        }
    }

    /// Notes that a rank has a new request or more room.
    pub(crate) fn wake(&mut self, rank: RankId) {
        if self.strategy.prefetch != Prefetch::None && !self.ranks[rank.index()].lost {
            self.ranks[rank.index()].prefetch_queue(&mut self.shared.cache);
        }
        self.announce(rank);
    }

    pub(crate) fn placement(&mut self, id: RequestId) -> &mut Placement {
        self.placed.get_mut(&id).expect("a request is placed until its last part has left")
    }

    pub(crate) fn set_timer(&mut self, at: Duration, timer: Timer) {
        let order = self.tick();
        self.timers.insert((at, order), timer);
    }

    /// A number that is larger than any before it.
    pub(crate) fn tick(&mut self) -> u64 {
        self.ticks += 1;
        self.ticks
    }

    fn announce(&mut self, rank: RankId) {
        if !std::mem::replace(&mut self.ranks[rank.index()].woken, true) {
            self.ready.push_back(rank);
        }
    }
}
