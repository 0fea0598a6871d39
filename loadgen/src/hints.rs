//! Decides when the server is told of a prompt that is to come. Time is an argument, never read.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use crate::load::Workload;
use crate::report::HintReport;
use crate::schedule::Due;

/// Hands out hints as they fall due.
///
/// A hint is due one lead before its request. If the request's time becomes known later than that,
/// the hint is due at once, and if it becomes known only as the request is due, there is none.
#[derive(Debug, Clone)]
pub struct Hints {
    lead: Duration,
    /// When each hint is due, its request, and whether that is less than one lead before it.
    queue: BinaryHeap<Reverse<(Duration, usize, bool)>>,
    report: HintReport,
}

impl Hints {
    /// The hints of `workload` at time zero, if it has a lead.
    pub fn new(workload: &Workload) -> Option<Self> {
        let lead = workload.hint_lead()?;
        let mut hints = Self { lead, queue: BinaryHeap::new(), report: HintReport::new(lead) };
        let requests = workload.trace().requests().iter().enumerate();
        for (request, first) in requests.filter(|(_, request)| request.follows.is_none()) {
            // A user starts a conversation without notice.
            let at = if workload.users.is_some() { Duration::ZERO } else { first.arrival };
            hints.expect(Due { at, request }, Duration::ZERO);
        }
        Some(hints)
    }

    /// How long a hint asks for its blocks to be held: the lead, and a margin for a late request.
    pub fn ttl(&self) -> Duration {
        self.lead + self.lead / 4 + Duration::from_millis(100)
    }

    /// Notes a turn whose time became known at `now`, as
    /// [`Schedule::finished_with`](crate::schedule::Schedule::finished_with) tells.
    pub fn expect(&mut self, Due { at, request }: Due, now: Duration) {
        if at <= now {
            self.report.without_notice += 1;
        } else {
            let hint_at = at.saturating_sub(self.lead).max(now);
            self.queue.push(Reverse((hint_at, request, at - now < self.lead)));
        }
    }

    /// When [`poll`](Self::poll) will next return a request.
    pub fn next_due(&self) -> Option<Duration> {
        self.queue.peek().map(|&Reverse((at, ..))| at)
    }

    /// The position in the trace of a request whose hint is due at `now`, if any.
    pub fn poll(&mut self, now: Duration) -> Option<usize> {
        self.next_due().filter(|&at| at <= now)?;
        let Reverse((_, request, is_short)) = self.queue.pop()?;
        self.report.sent += 1;
        self.report.short_notice += u64::from(is_short);
        Some(request)
    }

    /// The counts of what was handed out. Failures are the caller's to add.
    pub fn finish(self) -> HintReport {
        self.report
    }
}
