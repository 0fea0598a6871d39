//! Sends each request when it is due, and gathers what became of it.
//!
//! The clock is kept by a thread of its own: tokio's timers tick once a millisecond, which alone
//! would make requests up to that late.

use std::num::NonZeroU32;
use std::sync::mpsc::{Receiver, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use reqwest::Response;
use terrace_scheduler::Routing;
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::bodies::Bodies;
use super::hinter::Hinter;
use super::progress::Progress;
use super::router::Router;
use crate::client::{Answer, Client};
use crate::driver::{Driver, DueHint};
use crate::expected::Frame;
use crate::report::{Failure, FailureKind, Outcome, Report, Targets};

/// How long a connection may take to end its body after the answer, before it is given up.
const LINGER: Duration = Duration::from_secs(1);

pub(super) enum Event {
    /// A server has sent the first token of a request. Only a choice of servers needs to know.
    FirstToken { server: usize, request: usize },
    /// A request has ended, with these gaps between its chunks.
    Ended(Box<Outcome>, Vec<Duration>),
    /// A hint has ended, with this failure if any.
    Hinted(DueHint, Option<Failure>),
    /// The run is to stop, and to wait for its requests to be given up.
    Stop,
    /// Nobody waits for the run any more.
    Dropped,
}

/// What has happened in a run, for whoever follows it.
#[derive(Default)]
pub(super) struct News {
    pub(super) progress: Progress,
    /// When the clock began.
    pub(super) began: Option<Instant>,
    /// The requests that have ended since these were last taken.
    pub(super) outcomes: Vec<Outcome>,
    pub(super) first_hint_failure: Option<Failure>,
}

/// What the clock's thread and the tasks of the requests share.
pub(super) struct Dispatcher {
    pub(super) clients: Arc<[Client]>,
    pub(super) routing: Routing,
    pub(super) hinter: Arc<Hinter>,
    pub(super) bodies: Arc<Bodies>,
    pub(super) timeout: Duration,
    pub(super) runtime: Handle,
    pub(super) events: Sender<Event>,
    pub(super) news: Mutex<News>,
    /// Set once the requests in flight are to be given up.
    pub(super) stopped: watch::Sender<bool>,
}

impl Dispatcher {
    /// Runs the workload on this thread's clock.
    pub(super) fn run(
        self: &Arc<Self>,
        events: &Receiver<Event>,
        (targets, block_size, frame): (Targets, NonZeroU32, Frame),
    ) -> Report {
        let workload = &self.bodies.workload;
        let mut driver = Driver::new(workload, targets, block_size, frame);
        if self.bodies.texts.is_some() {
            driver.tally.expect_text();
        }
        let names = self.clients.iter().map(Client::name).collect();
        let mut router = Router::new(workload, self.routing, names, block_size);
        let mut queued: Vec<_> = driver.schedule.queued().collect();
        queued.sort_unstable();
        self.bodies.prepare(queued.iter().map(|due| due.request), driver.schedule.next_start());
        std::thread::scope(|scope| {
            scope.spawn(|| self.bodies.keep_filled());
            self.keep_time(events, &mut driver, &mut router);
            self.bodies.close();
        });
        Report { servers: router.finish(), ..driver.finish() }
    }

    pub(super) fn news(&self) -> MutexGuard<'_, News> {
        self.news.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn keep_time(
        self: &Arc<Self>,
        events: &Receiver<Event>,
        driver: &mut Driver,
        router: &mut Router,
    ) {
        let (mut open_hints, mut is_stopped) = (0_usize, false);
        let mut next_event = events.try_recv().ok();
        let start = Instant::now();
        self.news().began = Some(start);
        loop {
            match next_event {
                Some(Event::FirstToken { server, request }) => router.first_token(server, request),
                Some(Event::Ended(outcome, gaps)) => {
                    if outcome.failure.is_none() && !outcome.is_warmup {
                        gaps.into_iter().for_each(|gap| driver.record_gaps(gap, 1));
                    }
                    if router.can_avoid(&outcome) {
                        driver.schedule.forget_failures();
                    }
                    router.end(&outcome, driver.end(&outcome));
                    let mut news = self.news();
                    news.progress.ended += 1;
                    news.progress.failed += u64::from(outcome.failure.is_some());
                    news.outcomes.push(*outcome);
                }
                Some(Event::Hinted(hint, failure)) => {
                    open_hints -= 1;
                    if let Some(failure) = failure {
                        driver.hint_failed(hint);
                        self.news().first_hint_failure.get_or_insert(failure);
                    }
                }
                Some(Event::Stop) => {
                    is_stopped = true;
                    driver.interrupt(start.elapsed());
                    self.stopped.send_replace(true);
                }
                Some(Event::Dropped) => {
                    self.stopped.send_replace(true);
                    return;
                }
                None => {}
            }
            while let Some(mut outcome) = driver.next_request(start.elapsed()) {
                let number = outcome.request;
                outcome.server = router.route(number, outcome.sent);
                self.runtime.spawn(Arc::clone(self).send(outcome, self.bodies.take(number), start));
                self.bodies.want(driver.schedule.turns.after(number));
            }
            // One at a time, so that a burst of hints does not come before a request.
            if !is_stopped && let Some(hint) = driver.next_hint(start.elapsed()) {
                self.runtime.spawn(Arc::clone(self).hint(router.richest(hint.request), hint));
                open_hints += 1;
            }
            let mut news = self.news();
            news.progress.in_flight = driver.in_flight() as u64;
            news.progress.window = driver.window();
            drop(news);
            if driver.is_done() && open_hints == 0 || is_stopped && driver.in_flight() == 0 {
                return;
            }
            next_event = match driver.next_due().filter(|_| !is_stopped) {
                Some(due) => events.recv_timeout(due.saturating_sub(start.elapsed())).ok(),
                None => events.recv().ok(),
            };
        }
    }

    async fn hint(self: Arc<Self>, server: usize, hint: DueHint) {
        let mut stopped = self.stopped.subscribe();
        tokio::select! {
            result = self.hinter.send(Arc::clone(&self.bodies), server, hint) => {
                self.events.send(Event::Hinted(hint, result.err().map(|f| self.reportable(f)))).ok();
            }
            _ = stopped.wait_for(|&stopped| stopped) => {}
        }
    }

    async fn send(self: Arc<Self>, due: Outcome, body: Option<Vec<u8>>, start: Instant) {
        let body = match body {
            Some(body) => body,
            None => {
                let (this, number) = (Arc::clone(&self), due.request);
                let built = tokio::task::spawn_blocking(move || this.bodies.build(number));
                let Ok(body) = built.await else { return };
                body
            }
        };
        let mut answer = Answer::new();
        let sent = start.elapsed();
        let result = self.exchange((due.server, due.request), body, &mut answer).await;
        let outcome = Outcome {
            sent,
            first_token: answer.first_token().map(|first| first - start),
            end: answer.end.filter(|_| result.is_ok()).unwrap_or_else(Instant::now) - start,
            input_tokens: answer.prompt_tokens(),
            output_tokens: answer.output_tokens(),
            cached_tokens: answer.cached_tokens(),
            hit_tokens: answer.hit_tokens(),
            calls_tool: answer.calls_tool,
            expected_cached_tokens: result.as_ref().map_or(0, |_| self.expected(&due, &answer)),
            failure: result.as_ref().err().map(|failure| self.reportable(failure.clone())),
            ..due
        };
        // Nobody listens once the run has been dropped.
        self.events.send(Event::Ended(Box::new(outcome), answer.gaps)).ok();
        if let Ok(mut response) = result {
            // A connection is used again only if its body was read to the end.
            let drain = async { while let Ok(Some(_)) = response.chunk().await {} };
            tokio::time::timeout(LINGER, drain).await.ok();
        }
    }

    /// What may be told of `failure`. A trace's own text must reach no report.
    fn reportable(&self, failure: Failure) -> Failure {
        if self.bodies.texts.is_some() { failure.without_quotes() } else { failure }
    }

    /// The expected hits in the server's tokens. It counts real text in its own way.
    fn expected(&self, due: &Outcome, answer: &Answer) -> u32 {
        let counted = answer.prompt_tokens().filter(|_| self.bodies.texts.is_some());
        let tokens = u64::from(counted.unwrap_or(due.trace_input_tokens));
        (u64::from(due.expected_cached_tokens) * tokens / u64::from(due.trace_input_tokens)) as u32
    }

    async fn exchange(
        &self,
        (server, request): (usize, usize),
        body: Vec<u8>,
        answer: &mut Answer,
    ) -> Result<Response, Failure> {
        let (mut stopped, calls_tool) =
            (self.stopped.subscribe(), self.bodies.workload.request(request).calls_tool);
        let on_first_token = || {
            if self.clients.len() > 1 {
                self.events.send(Event::FirstToken { server, request }).ok();
            }
        };
        tokio::select! {
            biased;
            result = self.clients[server].generate((body, calls_tool), answer, on_first_token) => result,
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
