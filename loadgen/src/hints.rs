//! Decides when the server is told of a prompt that is to come. Time is an argument, never read.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use crate::report::HintReport;
use crate::window::Window;
use crate::workload::{Due, Starts, Workload};

/// Hands out hints as they fall due, and counts those for requests in the window.
///
/// A hint is due one lead before its request. If the request's time becomes known later than that,
/// the hint is due at once, and if it becomes known only as the request is due, there is none.
#[derive(Debug, Clone)]
pub(crate) struct Hints<'a> {
    workload: &'a Workload,
    lead: Duration,
    /// The conversations that start on the clock, whose times are known from the start. The queue
    /// has one of them at a time.
    starts: Option<Starts<'a>>,
    /// When each hint is due, and its request.
    queue: BinaryHeap<Reverse<(Duration, Due)>>,
    window: Window,
    pub(crate) report: HintReport,
}

impl<'a> Hints<'a> {
    /// The hints of `workload` at time zero, if it has a lead. Users begin with `queued`.
    pub(crate) fn new(
        workload: &'a Workload,
        window: Window,
        queued: impl Iterator<Item = Due>,
    ) -> Option<Self> {
        let lead = workload.hint_lead?;
        let starts = workload.users.is_none().then(|| workload.starts());
        let (queue, report) = (BinaryHeap::new(), HintReport::new(lead));
        let mut hints = Self { workload, lead, starts, queue, window, report };
        hints.expect_start();
        queued
            .filter(|_| workload.users.is_some())
            .for_each(|due| hints.expect(due, Duration::ZERO));
        Some(hints)
    }

    /// How long a hint asks for its blocks to be held: the lead, and a margin for a late request.
    pub(crate) fn ttl(&self) -> Duration {
        self.lead + self.lead / 4 + Duration::from_millis(100)
    }

    /// Drops the hints for requests that will not be sent.
    pub(crate) fn set_window(&mut self, window: Window) {
        self.window = window;
        self.queue.retain(|Reverse((_, due))| due.at < window.end);
    }

    /// Notes a request whose time became known at `now`.
    pub(crate) fn expect(&mut self, due: Due, now: Duration) {
        if due.at <= now {
            self.report.without_notice += u64::from(self.window.contains(due.at));
        } else if due.at < self.window.end {
            self.queue.push(Reverse((due.at.saturating_sub(self.lead).max(now), due)));
        }
    }

    /// When [`poll`](Self::poll) will next return a request.
    pub(crate) fn next_due(&self) -> Option<Duration> {
        self.queue.peek().map(|&Reverse((at, _))| at)
    }

    /// A request whose hint is due at `now`, if any, and whether the report counts it.
    pub(crate) fn poll(&mut self, now: Duration) -> Option<(usize, bool)> {
        self.next_due().filter(|&at| at <= now)?;
        let Reverse((at, due)) = self.queue.pop()?;
        let is_measured = self.window.contains(due.at);
        self.report.sent += u64::from(is_measured);
        self.report.short_notice += u64::from(is_measured && due.at - at < self.lead);
        if self.workload.request(due.request).follows.is_none() {
            self.expect_start();
        }
        Some((due.request, is_measured))
    }

    fn expect_start(&mut self) {
        while let Some(start) = self.starts.as_mut().and_then(Iterator::next) {
            self.expect(start, Duration::ZERO);
            if !start.at.is_zero() {
                break;
            }
        }
    }
}
