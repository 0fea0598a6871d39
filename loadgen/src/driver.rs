//! Takes a workload through one run: what to send when, and the report of what came back.
//!
//! A replay and a simulation both run on this, so they send the same load and measure the same
//! window. Time is an argument, never read.

use std::num::NonZeroU32;
use std::time::Duration;

use crate::expected::{ExpectedHits, Frame};
use crate::hints::Hints;
use crate::report::{Outcome, Report, Tally, Targets};
use crate::schedule::Schedule;
use crate::timetable::Timetable;
use crate::window::Window;
use crate::workload::{Due, Workload};

/// A hint to send now.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct DueHint {
    /// The number of the request whose prompt it names.
    pub request: usize,
    /// How long it asks for the blocks to be held.
    pub ttl: Duration,
    is_measured: bool,
}

/// A run in progress.
#[derive(Debug, Clone)]
pub struct Driver<'a> {
    workload: &'a Workload,
    pub(crate) schedule: Schedule<'a>,
    hints: Option<Hints<'a>>,
    expected: ExpectedHits,
    pub(crate) tally: Tally,
    sent: usize,
    just_queued: Vec<Due>,
    /// Whether the cap on requests in flight held one back in the window.
    was_capped: bool,
    is_interrupted: bool,
}

impl<'a> Driver<'a> {
    /// A run at time zero, for a server with cache blocks of `block_size` that puts `frame` around
    /// each prompt.
    pub fn new(
        workload: &'a Workload,
        targets: Targets,
        block_size: NonZeroU32,
        frame: Frame,
    ) -> Self {
        let (schedule, mut tally) = (Schedule::new(workload), Tally::new(targets));
        if workload.has_window() {
            tally.set_window(schedule.window());
        }
        Self {
            workload,
            hints: Hints::new(workload, schedule.window(), schedule.queued()),
            schedule,
            expected: ExpectedHits::new(workload.trace(), block_size, frame),
            tally,
            sent: 0,
            just_queued: Vec::new(),
            was_capped: false,
            is_interrupted: false,
        }
    }

    /// The measured window, as far as it is known.
    pub fn window(&self) -> Window {
        self.schedule.window()
    }

    /// The expected times of all requests, for a run at time zero.
    pub fn timetable(&self) -> Timetable {
        Timetable::new(self.workload, &self.schedule)
    }

    /// The requests whose times became known at the last [`end`](Self::end).
    pub fn just_queued(&self) -> &[Due] {
        &self.just_queued
    }

    /// The requests that were sent and have not ended.
    pub fn in_flight(&self) -> usize {
        self.schedule.in_flight()
    }

    /// Whether there is nothing more to send or to wait for.
    pub fn is_done(&self) -> bool {
        self.schedule.is_done() && self.hints.as_ref().and_then(Hints::next_due).is_none()
    }

    /// When a request or a hint is next due, or `None` if a request must end first.
    pub fn next_due(&self) -> Option<Duration> {
        let hint = self.hints.as_ref().and_then(Hints::next_due);
        self.schedule.next_due().into_iter().chain(hint).min()
    }

    /// A request to send `now`, if one is due, as an outcome to fill in and pass to [`Self::end`].
    pub fn next_request(&mut self, now: Duration) -> Option<Outcome> {
        let due = self.schedule.poll(now)?;
        let (request, pass) = (self.workload.request(due.request), self.workload.pass(due.request));
        self.sent += 1;
        // Users cannot pile up. On a clock, what was due since this one waits in the client.
        if let Some(per_s) = self.workload.requests_per_s() {
            let waiting = per_s * now.saturating_sub(due.at).as_secs_f64();
            self.tally.record_backlog(now, self.in_flight() as f64 + waiting);
        }
        Some(Outcome {
            request: due.request,
            due: due.at,
            sent: now,
            is_warmup: now < self.window().start,
            trace_input_tokens: request.input_tokens,
            trace_output_tokens: request.output_tokens,
            expected_cached_tokens: self.expected.send(pass, request),
            ..Outcome::default()
        })
    }

    /// A hint to send `now`, if one is due.
    pub fn next_hint(&mut self, now: Duration) -> Option<DueHint> {
        let hints = self.hints.as_mut()?;
        let (request, is_measured) = hints.poll(now)?;
        Some(DueHint { request, ttl: hints.ttl(), is_measured })
    }

    /// Notes that the server refused `hint` or did not answer it.
    pub fn hint_failed(&mut self, hint: DueHint) {
        self.hints.iter_mut().for_each(|hints| hints.report.failed += u64::from(hint.is_measured));
    }

    /// Counts `count` gaps of one length between the chunks of measured answers.
    pub fn record_gaps(&mut self, gap: Duration, count: u64) {
        self.tally.record_gaps(gap, count);
    }

    /// Takes a request that has ended. Returns its pass if that has now ended too.
    pub fn end(&mut self, outcome: &Outcome) -> Option<usize> {
        let (now, window) = (outcome.end, self.window());
        self.was_capped |= window.contains(now) && self.schedule.is_held_back(now);
        self.tally.record(outcome);
        self.just_queued.clear();
        let ended_pass =
            self.schedule.finished(outcome.request, (now, outcome.failure.is_some()), |due| {
                self.hints.iter_mut().for_each(|hints| hints.expect(due, now));
                self.just_queued.push(due);
            });
        if self.window() != window {
            self.move_window();
        }
        ended_pass.inspect(|&pass| self.expected.forget(pass))
    }

    /// Sends nothing more, and closes the window `now`.
    pub fn interrupt(&mut self, now: Duration) {
        self.is_interrupted = true;
        self.schedule.stop(now);
        self.move_window();
    }

    /// The report. Its warnings are those about the run; the workload has its own.
    pub fn finish(self) -> Report {
        let mut report = self.tally.with_overdue(self.schedule.overdue).finish();
        if self.was_capped {
            let cap = self.workload.max_in_flight;
            report
                .warnings
                .push(format!("requests waited in the client for the cap of {cap} in flight"));
        }
        let all = self.workload.duration.map_or(self.workload.trace().requests().len(), |_| 0);
        Report {
            interrupted: self.is_interrupted,
            unsent: report.unsent + all.saturating_sub(self.sent) as u64,
            offered_per_s: self.workload.rate.as_ref().map(|(rate, _)| *rate),
            hints: self.hints.map(|hints| hints.report),
            ..report
        }
    }

    fn move_window(&mut self) {
        let window = self.window();
        self.hints.iter_mut().for_each(|hints| hints.set_window(window));
        if self.workload.has_window() {
            self.tally.set_window(window);
        }
    }
}
