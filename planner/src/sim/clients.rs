//! The clients of a simulation: they send requests when those fall due, and time the answers.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;
use terrace_kvcache::{BlockHash, PerTier};
use terrace_loadgen::block_hashes;
use terrace_loadgen::driver::Driver;
use terrace_loadgen::expected::Frame;
use terrace_loadgen::report::{Failure, FailureKind, HitTokens, Outcome, Report};
use terrace_loadgen::workload::Workload;
use terrace_scheduler::{
    Content, Event, FinishReason, Hint, Limits, Refusal, Request, RequestId, Sampling, Scheduler,
    Stopping,
};
use terrace_timing::cluster::{Cluster, FinishedStep};

use super::Future;
use super::observer::Observer;
use super::settings::Settings;

/// A router is taken to need this long to send a request again after its worker was lost.
const RETRY: Duration = Duration::from_secs(1);

/// A request in flight.
#[derive(Debug)]
struct Flight {
    outcome: Outcome,
    hits: PerTier<usize>,
    /// When it reached the scheduler, began to be computed, and had its prompt computed.
    marks: [Option<Duration>; 3],
    last_token: Option<Duration>,
    /// The hashes of its prompt, if its answer calls a tool.
    tool_call: Option<Arc<Vec<BlockHash>>>,
}

/// The time of all measured requests in the front end, in a queue, computing their prompts and being
/// handed over.
pub(super) type Phases = [Duration; 4];

pub(super) struct Clients<'a> {
    workload: &'a Workload,
    pub(super) driver: Driver<'a>,
    limits: Limits,
    sampling: Arc<Sampling>,
    /// The requests in the front end, by when they leave it.
    entering: BinaryHeap<Reverse<(Duration, usize)>>,
    flights: FxHashMap<usize, Flight>,
    /// Equal gaps come in runs, which are counted at once.
    gaps: (Duration, u64),
    phases: Phases,
    /// Whether answers stay in the cache and are never hit, as they do when a trace is replayed.
    pub(super) caches_answers: bool,
    pub(super) future: Option<Arc<Future>>,
    pub(super) observer: &'a mut dyn Observer,
}

impl<'a> Clients<'a> {
    pub(super) fn new(
        workload: &'a Workload,
        limits: Limits,
        settings: &Settings,
        observer: &'a mut dyn Observer,
    ) -> Self {
        let block_size = NonZeroU32::new(limits.block_size as u32).expect("a block has a token");
        Self {
            workload,
            driver: Driver::new(workload, settings.targets, block_size, Frame::default()),
            limits,
            sampling: Arc::default(),
            entering: BinaryHeap::new(),
            flights: FxHashMap::default(),
            gaps: Default::default(),
            phases: Phases::default(),
            caches_answers: false,
            future: None,
            observer,
        }
    }

    /// When [`act`](Self::act) next has something to do.
    pub(super) fn next_due(&self) -> Option<Duration> {
        let entering = self.entering.peek().map(|&Reverse((at, _))| at);
        self.driver.next_due().into_iter().chain(entering).min()
    }

    /// Sends the hints and requests that are due, and lets in those that have passed the front end.
    pub(super) fn act(&mut self, core: &mut Scheduler, cluster: &Cluster, now: Duration) {
        while let Some(hint) = self.driver.next_hint(now) {
            let hashes = || Arc::new(self.block_hashes(hint.request, false));
            if self.check(hint.request).is_err()
                || core.hint(Hint::Prefetch(hint.ttl), hashes()).is_err()
            {
                self.driver.hint_failed(hint);
            }
        }
        while let Some(outcome) = self.driver.next_request(now) {
            let at = now + cluster.front_end(outcome.trace_input_tokens as usize);
            self.entering.push(Reverse((at, outcome.request)));
            let (hits, marks) = (PerTier::default(), [None; 3]);
            let flight = Flight { outcome, hits, marks, last_token: None, tool_call: None };
            self.flights.insert(flight.outcome.request, flight);
        }
        while let Some(&Reverse((_, index))) = self.entering.peek().filter(|next| next.0.0 <= now) {
            self.entering.pop();
            self.enter(index, core, now);
        }
    }

    /// Takes in what has happened to requests, in `step` if one has just ended.
    pub(super) fn hear(
        &mut self,
        core: &mut Scheduler,
        step: Option<&FinishedStep>,
        now: Duration,
    ) {
        for id in step.iter().flat_map(|step| &step.prefilled) {
            self.flight(id.0 as usize).marks[2] = Some(now);
        }
        let repeats = step.map_or(1, |step| step.repeats);
        let each = step.map_or(Duration::ZERO, |step| step.duration / repeats);
        let first = now - each * (repeats - 1);
        let (mut repeated, mut tool_calls) = (0, Vec::new());
        for (RequestId(id), event) in core.events() {
            let (index, flight) = (id as usize, self.flight(id as usize));
            match event {
                Event::Started { hit_tokens, .. } => {
                    (flight.marks[1], flight.hits) = (Some(now), hit_tokens);
                    self.future.iter().for_each(|it| it.update(|times| times.started(index, now)));
                }
                Event::Token(_) => match flight.last_token.replace(now) {
                    // The tokens of one step reach a client together.
                    Some(last) if flight.outcome.is_warmup || last == now => {}
                    Some(last) => {
                        self.gap(first - last, 1);
                        repeated += u64::from(repeats - 1);
                    }
                    None => {
                        flight.outcome.first_token = Some(now);
                        self.observer.first_token(index);
                    }
                },
                // Only the loss of a worker cancels. An answer that has begun cannot be sent again.
                Event::Finished(FinishReason::Cancelled) if flight.last_token.is_none() => {
                    self.entering.push(Reverse((now + RETRY, index)));
                }
                Event::Finished(FinishReason::Cancelled) => {
                    let cut = Failure::new(FailureKind::Disconnected, "its worker was lost");
                    self.end(index, Some(cut), now);
                }
                Event::Finished(_) => {
                    tool_calls.extend(flight.tool_call.take());
                    self.end(index, None, now);
                }
                Event::PromptLogprobs(_) => {}
            }
        }
        tool_calls.iter().for_each(|hashes| core.awaits_tool(hashes));
        if repeated > 0 {
            self.gap(each, repeated);
        }
    }

    pub(super) fn finish(mut self) -> (Report, Phases) {
        self.gap(Duration::MAX, 0);
        (self.driver.finish(), self.phases)
    }

    fn enter(&mut self, index: usize, core: &mut Scheduler, now: Duration) {
        let added = self.check(index).and_then(|(prompt, output)| {
            let hashes = self.block_hashes(index, self.caches_answers);
            let content = Content::from_block_hashes(prompt, hashes);
            let calls_tool = self.workload.request(index).calls_tool;
            self.flight(index).tool_call = calls_tool.then(|| content.block_hashes().clone());
            core.add(Request {
                id: RequestId(index as u64),
                parent: None,
                content,
                sampling: self.sampling.clone(),
                stopping: Stopping::after(output),
            })
        });
        let is_retry = self.flight(index).marks[0].is_some();
        self.flight(index).marks[0].get_or_insert(now);
        match added {
            Ok(()) if is_retry => {}
            Ok(()) => self.observer.entered(index),
            // A step still computes its other part.
            Err(Refusal::DuplicateId) => self.entering.push(Reverse((now + RETRY, index))),
            Err(refusal) => {
                let status = if matches!(refusal, Refusal::QueueFull { .. }) { 429 } else { 400 };
                let failure = Failure::new(FailureKind::Http(status), &refusal.to_string());
                self.end(index, Some(failure), now);
            }
        }
    }

    fn end(&mut self, index: usize, failure: Option<Failure>, now: Duration) {
        let Flight { mut outcome, hits, marks, .. } =
            self.flights.remove(&index).expect("a request ends once");
        outcome.end = now;
        if failure.is_some() {
            outcome.failure = failure;
        } else {
            outcome.input_tokens = Some(outcome.trace_input_tokens);
            outcome.output_tokens = outcome.trace_output_tokens;
            outcome.cached_tokens = Some(hits.total() as u32);
            let [device, host, remote, disk] = hits.0.map(|tokens| tokens as u64);
            outcome.hit_tokens = Some(HitTokens { device, host, remote, disk });
            let (first, mut last) = (outcome.first_token.unwrap_or(now), outcome.sent);
            let marks = marks.into_iter().chain([None]).filter(|_| !outcome.is_warmup);
            for (sum, mark) in self.phases.iter_mut().zip(marks) {
                let mark = mark.unwrap_or(first).clamp(last, first);
                *sum += mark - std::mem::replace(&mut last, mark);
            }
        }
        self.observer.ended(&outcome);
        self.driver.end(&outcome);
        if let Some(future) = &self.future {
            future.update(|times| {
                times.started(index, now);
                self.driver.just_queued().iter().for_each(|&due| times.expect(due));
            });
        }
    }

    fn gap(&mut self, gap: Duration, count: u64) {
        if gap != self.gaps.0 {
            let (gap, count) = std::mem::replace(&mut self.gaps, (gap, 0));
            if count > 0 {
                self.driver.record_gaps(gap, count);
            }
        }
        self.gaps.1 += count;
    }

    /// The lengths of a request, if the scheduler could take it.
    fn check(&self, index: usize) -> Result<(usize, usize), Refusal> {
        let request = self.workload.request(index);
        let (prompt, output) = (request.input_tokens as usize, request.output_tokens as usize);
        self.limits.check(prompt, output).map(|()| (prompt, output))
    }

    fn block_hashes(&self, index: usize, with_answer: bool) -> Vec<BlockHash> {
        block_hashes::of_request(self.workload, index, self.limits.block_size, with_answer)
    }

    fn flight(&mut self, index: usize) -> &mut Flight {
        self.flights.get_mut(&index).expect("a request is in flight until it ends")
    }
}
