//! Decides when each request of a workload is sent. Time is an argument, never read.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use crate::load::Workload;

/// A request to send now.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Due {
    /// When it should have been sent. Any time since then was spent waiting in the client.
    pub at: Duration,
    /// Its position in the trace.
    pub request: usize,
}

/// Hands out requests as they fall due, and takes note of those that end.
///
/// A turn is due when the answer before it has ended, well or not, and its think time has passed.
/// Where the trace knows no think time, it is due at that end or at its own arrival time,
/// whichever is later.
#[derive(Debug, Clone)]
pub struct Schedule<'a> {
    workload: &'a Workload,
    queue: BinaryHeap<Reverse<Due>>,
    /// Where the search for the next conversation goes on.
    next_start: usize,
    /// Each request and a turn that follows it, sorted.
    turns: Vec<(usize, usize)>,
    /// With a fixed number of users: the first request of each request's conversation.
    first_of: Vec<usize>,
    /// With a fixed number of users: the requests left in the conversation that each one starts.
    left: Vec<usize>,
    in_flight: usize,
}

impl<'a> Schedule<'a> {
    /// A schedule at time zero.
    pub fn new(workload: &'a Workload) -> Self {
        let requests = workload.trace().requests();
        let before = |request: usize| requests[request].follows.map(|follows| follows.request);
        let mut turns: Vec<_> =
            (0..requests.len()).filter_map(|turn| Some((before(turn)?, turn))).collect();
        turns.sort_unstable();
        let (mut first_of, mut left) = (Vec::new(), Vec::new());
        if workload.users.is_some() {
            left.resize(requests.len(), 0);
            for request in 0..requests.len() {
                let first = before(request).map_or(request, |before| first_of[before]);
                first_of.push(first);
                left[first] += 1;
            }
        }
        let queue = BinaryHeap::new();
        let mut schedule =
            Self { workload, queue, next_start: 0, turns, first_of, left, in_flight: 0 };
        for _ in 0..workload.users.unwrap_or(1).min(requests.len()) {
            schedule.queue_conversation(Duration::ZERO);
        }
        schedule
    }

    /// When [`poll`](Self::poll) will next return a request, or `None` if one must end first.
    pub fn next_due(&self) -> Option<Duration> {
        let Reverse(next) = self.queue.peek()?;
        (self.in_flight < self.workload.max_in_flight).then_some(next.at)
    }

    /// A request that is due at `now`, if any. It counts as in flight until it is
    /// [`finished`](Self::finished).
    pub fn poll(&mut self, now: Duration) -> Option<Due> {
        self.next_due().filter(|&at| at <= now)?;
        let Reverse(due) = self.queue.pop()?;
        self.in_flight += 1;
        let is_first_turn = self.workload.trace().requests()[due.request].follows.is_none();
        if is_first_turn && self.workload.users.is_none() {
            self.queue_conversation(now);
        }
        Some(due)
    }

    /// Notes that `request`, which was in flight, ended at `now`.
    pub fn finished(&mut self, request: usize, now: Duration) {
        self.finished_with(request, now, |_| {});
    }

    /// As [`finished`](Self::finished), and tells `on_turn` when each turn that follows is due.
    pub fn finished_with(&mut self, request: usize, now: Duration, mut on_turn: impl FnMut(Due)) {
        self.in_flight -= 1;
        let Workload { users, max_think, .. } = *self.workload;
        let first_turn = self.turns.partition_point(|&(before, _)| before < request);
        for &(_, turn) in
            self.turns[first_turn..].iter().take_while(|(before, _)| *before == request)
        {
            let next = &self.workload.trace().requests()[turn];
            let until_arrival = users.map_or(next.arrival.saturating_sub(now), |_| Duration::ZERO);
            let think = next.follows.and_then(|follows| follows.think).unwrap_or(until_arrival);
            let due = Due { at: now + think.min(max_think), request: turn };
            self.queue.push(Reverse(due));
            on_turn(due);
        }
        if let Some(&first) = self.first_of.get(request) {
            self.left[first] -= 1;
            if self.left[first] == 0 {
                self.queue_conversation(now);
            }
        }
    }

    /// The requests that were handed out and have not ended.
    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    /// Whether a request is due at `now` and only the cap on requests in flight holds it back.
    pub fn is_held_back(&self, now: Duration) -> bool {
        self.next_due().is_none() && self.queue.peek().is_some_and(|Reverse(next)| next.at <= now)
    }

    /// Whether every request has ended.
    pub fn is_done(&self) -> bool {
        self.in_flight == 0 && self.queue.is_empty()
    }

    /// Queues the next conversation, for a user who is free `now` or else for its arrival time.
    fn queue_conversation(&mut self, now: Duration) {
        let requests = self.workload.trace().requests();
        let next = (self.next_start..requests.len()).find(|&at| requests[at].follows.is_none());
        self.next_start = next.map_or(requests.len(), |request| request + 1);
        if let Some(request) = next {
            let at = if self.workload.users.is_some() { now } else { requests[request].arrival };
            self.queue.push(Reverse(Due { at, request }));
        }
    }
}
