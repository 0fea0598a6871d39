//! The steps of one rank: starting and ending them.
//!
//! Requests run in the order in which they were admitted. When blocks run out the youngest gives
//! its own up, so the oldest always advances and every request ends.

mod admission;
mod budget;
mod compute_time;
mod drafts;
mod fast_forward;
mod handoff;
mod kept;
mod late_masks;
mod pace;
mod resume;
mod room;
mod siblings;
mod speed;

use std::collections::VecDeque;
use std::time::Duration;

use terrace_kvcache::{BlockId, Cache, HoldId, JobId, Occupancy, RankId, Tier};

use self::compute_time::PromptShare;
use self::drafts::Drafted;
use self::kept::Kept;
pub(crate) use self::kept::LEASE_GRACE;
use self::late_masks::LateMasks;
pub use self::late_masks::MAX_MASK_WAIT;
use self::room::Shortage;
use self::speed::{Speed, StepWork};
use crate::kv_transfer::KvTransfer;
use crate::request_blocks::DevicePool;
use crate::sequence::Sequence;
use crate::speculation::Drafter;
use crate::{
    Batch, ChunkOutput, Command, DraftStats, Event, Limits, RankConfig, RequestId, Role,
    SampledToken, Strategy,
};

/// With more, a chunk could depend on a token that is not sampled by the step just before it.
const MAX_IN_FLIGHT: usize = 2;

/// A snapshot of the load on one rank, or on all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    /// Requests that hold blocks.
    pub running: usize,
    /// Requests in the queue.
    pub waiting: usize,
    /// The device pool.
    pub blocks: Occupancy,
    /// Preemptions so far.
    pub preemptions: u64,
}

/// What the ranks share, and where they leave their news.
#[derive(Debug)]
pub(crate) struct Shared {
    pub(crate) cache: Cache,
    pub(crate) now: Duration,
    pub(crate) layers: usize,
    pub(crate) events: Vec<(RequestId, Event)>,
    pub(crate) commands: Vec<Command>,
    pub(crate) notices: VecDeque<Notice>,
    pub(crate) drafts: DraftStats,
}

impl Shared {
    fn pool<'a>(&'a mut self, rank: RankId, limits: &'a Limits) -> DevicePool<'a> {
        DevicePool { rank, limits, cache: &mut self.cache }
    }

    /// Gives a request a new token, and tells its client.
    #[inline]
    fn push_token(&mut self, seq: &mut Sequence, sampled: SampledToken) {
        let finish = seq.push(sampled.token);
        seq.ended = finish.is_some();
        seq.ask_for_mask(self.now);
        if seq.kv_transfer.answers() {
            self.events.push((seq.id, Event::Token(sampled)));
            if let Some(reason) = finish {
                self.events.push((seq.id, Event::Finished(reason)));
                self.notices.push_back(Notice::Answered);
            }
        }
    }
}

/// News for the scheduler itself.
#[derive(Debug)]
pub(crate) enum Notice {
    /// A decode rank has made room for blocks that this job is to be fed.
    Reserved(RequestId, JobId),
    /// A request has had its last token.
    Answered,
    /// A lease has ended early, for a request that needed its room.
    Reclaimed(RequestId),
    /// A sequence has left its rank. A prefill request's blocks are kept under the hold.
    Left(RankId, Box<Sequence>, Option<HoldId>),
}

#[derive(Debug)]
struct StepInFlight {
    scheduled: Duration,
    /// The request of each chunk, and its length without a draft.
    chunks: Vec<(RequestId, usize)>,
    /// What it computes, unless it has drafts.
    work: Option<StepWork>,
    drafted: Drafted,
}

#[derive(Debug)]
pub(crate) struct Rank {
    pub(crate) id: RankId,
    pub(crate) role: Role,
    pub(crate) limits: Limits,
    /// As in [`Strategy`](crate::Strategy).
    max_step: Option<Duration>,
    strict_order: bool,
    speed: Speed,
    prompt_share: PromptShare,
    drafter: Option<Box<Drafter>>,
    /// Absent unless its driver takes them.
    late_masks: Option<Box<LateMasks>>,
    /// Where among the running requests the last one that got a mask was.
    last_masked: usize,
    /// The requests that it has been given so far.
    arrivals: u64,
    waiting: VecDeque<Sequence>,
    /// Oldest first. The chunks of a step are in the same order.
    running: Vec<Sequence>,
    /// Oldest first.
    kept: VecDeque<Kept>,
    in_flight: VecDeque<StepInFlight>,
    /// The list of a finished step, kept for its memory.
    spare_chunks: Vec<(RequestId, usize)>,
    last_completed: Duration,
    preemptions: u64,
    /// No waiting request could start for lack of room, and neither room nor a request has come since.
    pub(crate) full: bool,
    /// The prompt tokens of all its requests, and those of them that it has yet to compute.
    pub(crate) context: usize,
    pub(crate) backlog: usize,
    /// The logical time at which it last got a request.
    pub(crate) last_chosen: u64,
    /// A decaying sum of the prompts that it got.
    pub(crate) recent_tokens: usize,
    /// Whether the driver has yet to hear that it may have work.
    pub(crate) woken: bool,
    /// Its devices are gone, and no others have taken their place yet.
    pub(crate) lost: bool,
}

impl Rank {
    pub(crate) fn new(id: RankId, config: &RankConfig, strategy: &Strategy) -> Self {
        let Strategy { max_step, strict_order, .. } = *strategy;
        let speculation = strategy.speculation.filter(|_| config.role != Role::Prefill);
        Self {
            id,
            role: config.role,
            limits: config.limits,
            max_step,
            strict_order,
            speed: Speed::new(),
            prompt_share: PromptShare::default(),
            drafter: speculation.map(|settings| Box::new(Drafter::new(settings, max_step))),
            late_masks: None,
            last_masked: 0,
            arrivals: 0,
            waiting: VecDeque::new(),
            running: Vec::new(),
            kept: VecDeque::new(),
            in_flight: VecDeque::new(),
            spare_chunks: Vec::new(),
            last_completed: Duration::ZERO,
            preemptions: 0,
            full: false,
            context: 0,
            backlog: 0,
            last_chosen: 0,
            recent_tokens: 0,
            woken: false,
            lost: false,
        }
    }

    pub(crate) fn requests(&self) -> usize {
        self.running.len() + self.waiting.len()
    }

    pub(crate) fn steps_in_flight(&self) -> usize {
        self.in_flight.len()
    }

    pub(crate) fn stats(&self, cache: &Cache) -> Stats {
        Stats {
            running: self.running.len(),
            waiting: self.waiting.len(),
            blocks: cache.occupancy(self.id, Tier::Device),
            preemptions: self.preemptions,
        }
    }

    pub(crate) fn holdings(&self) -> impl Iterator<Item = (RankId, &[BlockId])> {
        let sequences = self.running.iter().chain(&self.waiting);
        sequences.flat_map(|seq| seq.blocks.holdings()).map(|blocks| (self.id, blocks))
    }

    pub(crate) fn add(&mut self, mut seq: Sequence, shared: &mut Shared) {
        self.update_compute_time(&mut shared.cache, shared.now);
        shared.cache.turn_waits(self.id, seq.turn, seq.reusable(&self.limits));
        self.arrivals += 1;
        seq.arrival = self.arrivals;
        self.full &= self.waiting.len() > admission::MAX_PASSED;
        self.context += seq.prompt_len();
        self.backlog += seq.backlog;
        self.waiting.push_back(seq);
    }

    /// A request that runs or waits here.
    pub(crate) fn sequence(&mut self, id: RequestId) -> Option<&mut Sequence> {
        self.running.iter_mut().chain(&mut self.waiting).find(|seq| seq.id == id)
    }

    /// Ends a request, and says whether it had not ended. Its blocks return once no step writes them.
    pub(crate) fn cancel(&mut self, id: RequestId, shared: &mut Shared) -> bool {
        if let Some(seq) = self.running.iter_mut().find(|seq| seq.id == id && !seq.ended) {
            (seq.ended, seq.cancelled) = (true, true);
            self.retire(shared);
        } else if let Some(index) = self.waiting.iter().position(|seq| seq.id == id) {
            let mut seq = self.waiting.remove(index).expect("it was just found");
            seq.cancelled = true;
            self.dismiss(seq, shared);
        } else {
            return false;
        }
        true
    }

    pub(crate) fn schedule(&mut self, admits: bool, shared: &mut Shared) -> Option<Batch> {
        if self.in_flight.len() == MAX_IN_FLIGHT
            || self.lost
            || self.awaits_masks()
            || self.waits_for_drafts()
        {
            return None;
        }
        self.trim_siblings(shared);
        let mut shortage = Shortage::default();
        let mut batch = match self.max_step {
            Some(max_step) => self.fill_by_time(max_step, admits, &mut shortage, shared),
            None => self.fill_by_tokens(admits, &mut shortage, shared),
        };
        self.relieve(&shortage, shared);
        if batch.chunks.is_empty() {
            return None;
        }
        let mut chunks = std::mem::take(&mut self.spare_chunks);
        chunks.extend(batch.chunks.iter().map(|chunk| (chunk.request, chunk.len)));
        self.note_late_chunks(&batch);
        let drafted = self.add_drafts(&mut batch, shared);
        let work = drafted.load.is_none().then(|| StepWork::of(&batch));
        self.in_flight.push_back(StepInFlight { scheduled: shared.now, chunks, work, drafted });
        Some(batch)
    }

    /// Sends what the oldest step has computed in its first `done` layers to those who wait for it.
    pub(crate) fn layers_done(&mut self, done: usize, shared: &mut Shared) {
        let Some(step) = self.in_flight.front() else { return };
        let mut running = self.running.iter();
        for &(id, len) in &step.chunks {
            let seq = running.find(|seq| seq.id == id).expect("a request in flight keeps running");
            seq.feed(len, [done, shared.layers], &mut shared.pool(self.id, &self.limits));
        }
    }

    pub(crate) fn complete(&mut self, mut outputs: Vec<ChunkOutput>, shared: &mut Shared) {
        let mut step = self.in_flight.pop_front().expect("a step is in flight");
        assert_eq!(step.chunks.len(), outputs.len(), "each chunk has one output");
        let tokens: usize = step.chunks.iter().map(|&(_, len)| len).sum();
        let took = shared.now.saturating_sub(step.scheduled.max(self.last_completed));
        if let Some(work) = step.work {
            self.speed.note(work, took);
        }
        let has_prompt = tokens > step.chunks.len() && step.work.is_some();
        if has_prompt {
            shared.cache.note_compute(self.id, took);
            self.prompt_share.note(took, shared.now);
        }
        self.last_completed = shared.now;
        self.drop_unmasked(&mut outputs, took);

        let (mut running, mut any_ended, mut accepted) = (self.running.iter_mut(), false, 0);
        for ((id, len), output) in step.chunks.drain(..).zip(outputs) {
            let seq = running.find(|seq| seq.id == id).expect("a request in flight keeps running");
            if let Some(drafter) = self.drafter.as_mut().filter(|_| seq.draft_len() > 0) {
                accepted += drafts::push_accepted(seq, output, drafter, shared);
                self.full &= !seq.end_draft(&mut shared.pool(self.id, &self.limits));
                any_ended |= seq.ended;
                continue;
            }
            self.full &= !seq.advance(len, &mut shared.pool(self.id, &self.limits));
            seq.feed(0, [shared.layers; 2], &mut shared.pool(self.id, &self.limits));
            if !seq.ended && !output.prompt_logprobs.is_empty() {
                shared.events.push((id, Event::PromptLogprobs(output.prompt_logprobs)));
            }
            if let Some(sampled) = output.sampled.filter(|_| !seq.ended) {
                if seq.known() == seq.prompt_len() {
                    self.backlog -= std::mem::take(&mut seq.backlog);
                    shared.cache.turn_ran(self.id, seq.turn);
                    seq.write_through(&mut shared.pool(self.id, &self.limits));
                }
                shared.push_token(seq, sampled);
            }
            seq.ended |= seq.is_done_feeding(&self.limits);
            any_ended |= seq.ended;
        }
        if let Some(drafter) = &mut self.drafter {
            drafter.note_step(step.drafted.load.as_ref(), [tokens, accepted], took);
        }
        self.spare_chunks = step.chunks;
        self.preempt_unmasked(shared);
        if has_prompt {
            self.update_compute_time(&mut shared.cache, shared.now);
        }
        if any_ended {
            self.retire(shared);
        }
    }

    /// Takes the blocks of `running[index]` back, and puts it at the front of the queue.
    fn requeue(&mut self, index: usize, shared: &mut Shared) {
        let mut seq = self.running.remove(index);
        seq.release(&mut shared.pool(self.id, &self.limits));
        shared.cache.turn_waits(self.id, seq.turn, seq.reusable(&self.limits));
        seq.paused = false;
        self.waiting.push_front(seq);
        self.full = false;
    }

    /// Drops the requests that have ended and landed.
    fn retire(&mut self, shared: &mut Shared) {
        let done = self.running.extract_if(.., |seq| seq.ended && !seq.in_flight());
        done.collect::<Vec<_>>().into_iter().for_each(|seq| self.dismiss(seq, shared));
    }

    fn dismiss(&mut self, mut seq: Sequence, shared: &mut Shared) {
        let hands_over =
            matches!(seq.kv_transfer, KvTransfer::Keep | KvTransfer::Lease) && !seq.cancelled;
        let kept = hands_over.then(|| seq.handoff_blocks(0, &shared.pool(self.id, &self.limits)));
        let hold = kept.map(|blocks| shared.cache.hold(self.id, Tier::Device, blocks));
        if let Some(hold) = hold {
            let safe_until =
                (seq.kv_transfer == KvTransfer::Lease).then(|| shared.now + LEASE_GRACE);
            let kept = Kept { request: seq.id, arrival: seq.arrival, hold, safe_until };
            self.keep(kept, &shared.cache);
        }
        seq.kv_transfer.finish(shared);
        seq.release(&mut shared.pool(self.id, &self.limits));
        self.context -= seq.prompt_len();
        self.backlog -= seq.backlog;
        self.full = false;
        shared.notices.push_back(Notice::Left(self.id, Box::new(seq), hold));
    }
}
