//! Admission, the token budget and preemption.
//!
//! Requests run in the order in which they were admitted. When blocks run out the youngest gives
//! its own up, so the oldest always advances and every request ends.

use std::collections::{HashSet, VecDeque};

use terrace_kvcache::{BlockPool, Occupancy};

use crate::sequence::Sequence;
use crate::{Batch, ChunkOutput, Event, FinishReason, Limits, Refusal, Request, RequestId};

/// With more, a chunk could depend on a token that is not drawn by the step just before it.
const MAX_IN_FLIGHT: usize = 2;

/// A snapshot of a scheduler's load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

/// Decides what each step computes.
#[derive(Debug)]
pub struct Scheduler {
    limits: Limits,
    pool: BlockPool,
    /// The ids in `waiting` and `running`.
    ids: HashSet<RequestId>,
    waiting: VecDeque<Sequence>,
    /// Oldest first. The chunks of a step are in the same order.
    running: Vec<Sequence>,
    /// The request and length of each chunk of each step in flight.
    in_flight: VecDeque<Vec<(RequestId, usize)>>,
    events: Vec<(RequestId, Event)>,
    preemptions: u64,
}

impl Scheduler {
    /// An idle scheduler with an empty cache.
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            pool: BlockPool::new(limits.device_blocks),
            ids: HashSet::new(),
            waiting: VecDeque::new(),
            running: Vec::new(),
            in_flight: VecDeque::new(),
            events: Vec::new(),
            preemptions: 0,
        }
    }

    /// Queues a request.
    pub fn add(&mut self, request: Request) -> Result<(), Refusal> {
        self.limits.check(request.content.known(), request.stopping.max_tokens)?;
        let running = self.running.iter().filter(|seq| !seq.ended).count();
        if running + self.waiting.len() >= self.limits.max_requests() {
            return Err(Refusal::QueueFull { limit: self.limits.max_queued });
        }
        if !self.ids.insert(request.id) {
            return Err(Refusal::DuplicateId);
        }
        self.waiting.push_back(Sequence::new(request));
        Ok(())
    }

    /// Ends a request, if it has not ended yet. Its blocks return once no step writes to them.
    pub fn cancel(&mut self, id: RequestId) {
        if let Some(seq) = self.running.iter_mut().find(|seq| seq.id == id && !seq.ended) {
            seq.ended = true;
            self.retire();
        } else if let Some(index) = self.waiting.iter().position(|seq| seq.id == id) {
            self.waiting.remove(index);
            self.ids.remove(&id);
        } else {
            return;
        }
        self.events.push((id, Event::Finished(FinishReason::Cancelled)));
    }

    /// The next step, or `None` if nothing can run before a step completes or a request arrives.
    pub fn schedule(&mut self) -> Option<Batch> {
        if self.in_flight.len() == MAX_IN_FLIGHT {
            return None;
        }
        let mut batch = Batch::default();
        let mut budget = self.limits.max_num_batched_tokens;
        let preemptions = self.preemptions;
        let (mut next, mut passed_over) = (0, 0);
        while budget > 0 {
            // Right after a preemption, a newcomer would only be the next victim.
            let may_admit = self.preemptions == preemptions;
            if next == self.running.len() && !(may_admit && self.admit(&mut passed_over)) {
                break;
            }
            let len = self.running[next].remaining().min(budget);
            if !self.make_room(next, len) {
                break;
            }
            if len > 0 {
                batch.chunks.push(self.running[next].take(len));
                budget -= len;
            }
            next += 1;
        }
        if batch.chunks.is_empty() {
            return None;
        }
        self.in_flight.push_back(batch.chunks.iter().map(|c| (c.request, c.len)).collect());
        Some(batch)
    }

    /// Applies the outputs of the oldest step in flight, one for each of its chunks.
    pub fn complete(&mut self, outputs: Vec<ChunkOutput>) {
        let step = self.in_flight.pop_front().expect("a step is in flight");
        assert_eq!(step.len(), outputs.len(), "each chunk has one output");
        let mut running = self.running.iter_mut();
        for ((id, len), output) in step.into_iter().zip(outputs) {
            let seq = running.find(|seq| seq.id == id).expect("a request in flight keeps running");
            seq.advance(len, self.limits.block_size, &mut self.pool);
            if seq.ended {
                continue;
            }
            if !output.scored.is_empty() {
                self.events.push((id, Event::Scored(output.scored)));
            }
            if let Some(pick) = output.drawn {
                let finish = seq.push(pick.token);
                seq.ended = finish.is_some();
                self.events.push((id, Event::Token(pick)));
                self.events.extend(finish.map(|reason| (id, Event::Finished(reason))));
            }
        }
        self.retire();
    }

    /// Takes what has happened to requests since the last call.
    pub fn events(&mut self) -> impl Iterator<Item = (RequestId, Event)> + '_ {
        self.events.drain(..)
    }

    /// The steps that were scheduled and have not completed.
    pub fn steps_in_flight(&self) -> usize {
        self.in_flight.len()
    }

    /// Whether it has no request at all.
    pub fn is_idle(&self) -> bool {
        self.ids.is_empty()
    }

    /// The current load.
    pub fn stats(&self) -> Stats {
        Stats {
            running: self.running.len(),
            waiting: self.waiting.len(),
            blocks: self.pool.occupancy(),
            preemptions: self.preemptions,
        }
    }

    /// Checks that every block is free, cached or held by exactly the requests that list it.
    pub fn audit(&self) -> Result<(), String> {
        let sequences = self.running.iter().chain(&self.waiting);
        self.pool.audit(sequences.flat_map(|seq| seq.blocks().iter().copied()))
    }

    /// Starts the first waiting request after the `passed_over` ones, if all its known tokens fit.
    fn admit(&mut self, passed_over: &mut usize) -> bool {
        let block_size = self.limits.block_size;
        while self.running.len() + *passed_over < self.limits.max_num_seqs {
            let Some(seq) = self.waiting.get(*passed_over) else { break };
            let names = seq.reusable(block_size);
            let prefix: Vec<_> = self.pool.matching(names).collect();
            let hits = prefix.len();
            // Requests that arrive together compute their common prefix once: the later ones keep
            // their seats and wait for it.
            let underway =
                |name| self.running.iter().any(|s| s.is_computing(hits, name, block_size));
            if names.get(hits).is_some_and(underway) {
                *passed_over += 1;
                continue;
            }
            let total = seq.known().div_ceil(block_size);
            let Some(blocks) = self.pool.acquire(prefix, total) else { break };
            let mut seq = self.waiting.remove(*passed_over).expect("it was just read");
            let cached_tokens = hits * block_size;
            seq.start(blocks, cached_tokens);
            if !std::mem::replace(&mut seq.started, true) {
                self.events.push((seq.id, Event::Started { cached_tokens }));
            }
            self.running.push(seq);
            return true;
        }
        false
    }

    /// Finds blocks for `len` more positions of `running[index]`, preempting younger requests.
    ///
    /// It fails if the request is itself the youngest, or the victim is in flight. Scheduling then
    /// stops at this request, so that the victim will have landed by the next step.
    fn make_room(&mut self, index: usize, len: usize) -> bool {
        while !self.running[index].has_room(len, self.limits.block_size) {
            if let Some(block) = self.pool.allocate() {
                self.running[index].grow(block);
                continue;
            }
            let has_younger = index + 1 < self.running.len();
            let victim = self.running.pop_if(|seq| has_younger && !seq.in_flight());
            let Some(mut victim) = victim else { return false };
            victim.release(&mut self.pool);
            self.waiting.push_front(victim);
            self.preemptions += 1;
        }
        true
    }

    /// Drops the requests that have ended and landed.
    fn retire(&mut self) {
        for mut seq in self.running.extract_if(.., |seq| seq.ended && !seq.in_flight()) {
            seq.release(&mut self.pool);
            self.ids.remove(&seq.id);
        }
    }
}
