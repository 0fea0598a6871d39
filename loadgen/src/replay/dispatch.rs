//! Sends each request when it is due, and gathers what became of it.
//!
//! The clock is kept by a thread of its own: tokio's timers tick once a millisecond, which alone
//! would make requests up to that late.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};
use std::time::{Duration, Instant};

use reqwest::Response;
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::bodies::Bodies;
use super::hinter::Hinter;
use super::progress::Progress;
use crate::client::{Answer, Client};
use crate::hints::Hints;
use crate::report::{Failure, FailureKind, HintReport, Outcome, Tally};
use crate::schedule::{Due, Schedule};

/// How long a connection may take to end its body after the answer, before it is given up.
const LINGER: Duration = Duration::from_secs(1);

pub(super) enum Event {
    /// A request has ended, with these gaps between its chunks.
    Ended(Box<Outcome>, Vec<Duration>),
    /// A hint has ended, with this failure if any.
    Hinted(Option<Failure>),
    /// The run is to stop, and to wait for its requests to be given up.
    Stop,
    /// Nobody waits for the run any more.
    Dropped,
}

/// What the clock's thread and the tasks of the requests share.
pub(super) struct Dispatcher {
    pub(super) client: Arc<Client>,
    pub(super) hinter: Arc<Hinter>,
    pub(super) bodies: Arc<Bodies>,
    pub(super) timeout: Duration,
    pub(super) runtime: Handle,
    pub(super) events: Sender<Event>,
    pub(super) progress: watch::Sender<Progress>,
    /// The first failure of each kind so far.
    pub(super) failures: watch::Sender<Vec<Failure>>,
    /// The first hint that failed.
    pub(super) hint_failure: watch::Sender<Option<Failure>>,
    /// Set once the requests in flight are to be given up.
    pub(super) stopped: watch::Sender<bool>,
}

/// What a run leaves behind.
#[derive(Default)]
pub(super) struct Gathered {
    pub(super) outcomes: Vec<Outcome>,
    pub(super) interrupted: bool,
    /// Whether the cap on requests in flight ever held one back.
    pub(super) was_capped: bool,
    pub(super) hints: Option<HintReport>,
    pub(super) first_hint_failure: Option<Failure>,
}

impl Dispatcher {
    /// Runs the workload on this thread's clock. The gaps between chunks go to `tally`.
    pub(super) fn run(self: &Arc<Self>, events: &Receiver<Event>, tally: &mut Tally) -> Gathered {
        self.bodies.fill();
        std::thread::scope(|scope| {
            scope.spawn(|| self.bodies.keep_filled());
            let gathered = self.keep_time(events, tally);
            self.bodies.close();
            gathered
        })
    }

    fn keep_time(self: &Arc<Self>, events: &Receiver<Event>, tally: &mut Tally) -> Gathered {
        let workload = &self.bodies.workload;
        let mut schedule = Schedule::new(workload);
        let outcomes = Vec::with_capacity(workload.trace().requests().len());
        let mut run = Gathered { outcomes, ..Gathered::default() };
        let mut hints = Hints::new(workload);
        let (mut open_hints, mut failed_hints) = (0_usize, 0);
        let mut next_event = events.try_recv().ok();
        let start = Instant::now();
        loop {
            match next_event {
                Some(Event::Ended(outcome, gaps)) => {
                    run.was_capped |= schedule.is_held_back(outcome.end);
                    schedule.finished_with(outcome.request, outcome.end, |turn| {
                        hints.iter_mut().for_each(|hints| hints.expect(turn, outcome.end));
                    });
                    let failed = outcome.failure.is_some();
                    gaps.into_iter().filter(|_| !failed).for_each(|gap| tally.record_gaps(gap, 1));
                    self.progress.send_modify(|progress| progress.end(failed));
                    outcome.failure.iter().for_each(|failure| self.note_if_new(failure));
                    run.outcomes.push(*outcome);
                }
                Some(Event::Hinted(failure)) => {
                    open_hints -= 1;
                    failed_hints += u64::from(failure.is_some());
                    if failure.is_some() && run.first_hint_failure.is_none() {
                        self.hint_failure.send_replace(failure.clone());
                        run.first_hint_failure = failure;
                    }
                }
                Some(Event::Stop) => {
                    run.interrupted = true;
                    self.stopped.send_replace(true);
                }
                Some(Event::Dropped) => {
                    self.stopped.send_replace(true);
                    return run;
                }
                None => {}
            }
            while !run.interrupted
                && let Some(due) = schedule.poll(start.elapsed())
            {
                let body = self.bodies.take(due.request);
                self.runtime.spawn(Arc::clone(self).send(due, body, start));
                self.progress.send_modify(|progress| progress.in_flight += 1);
            }
            // One at a time, so that a burst of hints does not come before a request.
            if !run.interrupted
                && let Some(hints) = &mut hints
                && let Some(request) = hints.poll(start.elapsed())
            {
                self.runtime.spawn(Arc::clone(self).hint(request, hints.ttl()));
                open_hints += 1;
            }
            let next_hint = hints.as_ref().and_then(Hints::next_due);
            let is_done = schedule.is_done() && next_hint.is_none() && open_hints == 0;
            if is_done || run.interrupted && schedule.in_flight() == 0 {
                run.hints =
                    hints.map(|hints| HintReport { failed: failed_hints, ..hints.finish() });
                return run;
            }
            let next_due = schedule.next_due().into_iter().chain(next_hint).min();
            next_event = match next_due.filter(|_| !run.interrupted) {
                Some(due) => events.recv_timeout(due.saturating_sub(start.elapsed())).ok(),
                None => events.recv().ok(),
            };
        }
    }

    fn note_if_new(&self, failure: &Failure) {
        let is_new = self.failures.borrow().iter().all(|known| known.kind != failure.kind);
        if is_new {
            self.failures.send_modify(|failures| failures.push(failure.clone()));
        }
    }

    async fn hint(self: Arc<Self>, request: usize, ttl: Duration) {
        let mut stopped = self.stopped.subscribe();
        tokio::select! {
            result = self.hinter.send(Arc::clone(&self.bodies), request, ttl) => {
                self.events.send(Event::Hinted(result.err())).ok();
            }
            _ = stopped.wait_for(|&stopped| stopped) => {}
        }
    }

    async fn send(self: Arc<Self>, due: Due, body: Option<Vec<u8>>, start: Instant) {
        let body = match body {
            Some(body) => body,
            None => {
                let this = Arc::clone(&self);
                let built = tokio::task::spawn_blocking(move || this.bodies.build(due.request));
                let Ok(body) = built.await else { return };
                body
            }
        };
        let mut answer = Answer::new();
        let sent = start.elapsed();
        let result = self.exchange(body, &mut answer).await;
        let request = &self.bodies.workload.trace().requests()[due.request];
        let outcome = Outcome {
            request: due.request,
            due: due.at,
            sent,
            first_token: answer.first_token().map(|first| first - start),
            end: answer.end.filter(|_| result.is_ok()).unwrap_or_else(Instant::now) - start,
            trace_input_tokens: request.input_tokens,
            trace_output_tokens: request.output_tokens,
            input_tokens: answer.prompt_tokens(),
            output_tokens: answer.output_tokens(),
            cached_tokens: answer.cached_tokens(),
            hit_tokens: answer.hit_tokens(),
            expected_cached_tokens: 0,
            failure: result.as_ref().err().cloned(),
        };
        // Nobody listens once the run has been dropped.
        self.events.send(Event::Ended(Box::new(outcome), answer.gaps)).ok();
        if let Ok(mut response) = result {
            // A connection is used again only if its body was read to the end.
            let drain = async { while let Ok(Some(_)) = response.chunk().await {} };
            tokio::time::timeout(LINGER, drain).await.ok();
        }
    }

    async fn exchange(&self, body: Vec<u8>, answer: &mut Answer) -> Result<Response, Failure> {
        let mut stopped = self.stopped.subscribe();
        tokio::select! {
            biased;
            result = self.client.generate(body, answer) => result,
            () = tokio::time::sleep(self.timeout) => {
                let message = format!("no whole answer within {:?} (--timeout)", self.timeout);
                Err(Failure::new(FailureKind::Timeout, &message))
            }
            _ = stopped.wait_for(|&stopped| stopped) => {
                Err(Failure::new(FailureKind::Interrupted, "the run was stopped"))
            }
        }
    }
}
