//! Decides when each request of a workload is sent. Time is an argument, never read.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::RangeInclusive;
use std::time::Duration;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rustc_hash::FxHashMap;

use crate::report::LATE;
use crate::turns::Turns;
use crate::window::Window;
use crate::workload::{Due, Starts, Workload};

/// How far through its requests a user's first conversation starts, as in InferenceX's AgentX.
const PARTWAY: RangeInclusive<f64> = 0.25..=0.75;
/// After this many failures in a row, users of a looping trace pause before each request. They
/// would otherwise spin for the whole duration on a server that is gone.
const FAILURES_BEFORE_PAUSE: usize = 16;
const FAILURE_PAUSE: Duration = Duration::from_secs(1);
/// Conversations that never began are counted up to this many, and beyond that told from their rate.
const MOST_COUNTED: usize = 1 << 20;

/// A conversation that has begun, or is next to.
#[derive(Debug, Clone, Copy)]
struct Conversation {
    /// When its first turn was due.
    began: Duration,
    /// Its requests that are queued or in flight.
    open: usize,
    /// The warm-up requests that its user has yet to finish.
    warmups_left: u32,
}

/// Hands out requests as they fall due, and takes note of those that end.
///
/// A turn is due when the answer before it has ended, well or not, and its think time has passed.
/// Where the trace knows no think time, it is due at that end or at its own arrival time,
/// whichever is later.
#[derive(Debug, Clone)]
pub(crate) struct Schedule<'a> {
    workload: &'a Workload,
    pub(crate) turns: Turns,
    starts: Starts<'a>,
    queue: BinaryHeap<Reverse<Due>>,
    /// By the number of their first turn.
    conversations: FxHashMap<usize, Conversation>,
    /// How many of those each pass has.
    passes: FxHashMap<usize, usize>,
    /// The users who have warm-up requests left.
    cold_users: usize,
    window: Window,
    in_flight: usize,
    failures_in_a_row: usize,
    /// The requests that were overdue when the window closed, and so were never sent.
    pub(crate) overdue: u64,
}

impl<'a> Schedule<'a> {
    /// A schedule at time zero.
    pub(crate) fn new(workload: &'a Workload) -> Self {
        let cold_users = workload.users.filter(|_| workload.warmup_requests > 0).unwrap_or(0);
        let mut schedule = Self {
            workload,
            turns: Turns::new(workload.trace()),
            starts: workload.starts(),
            queue: BinaryHeap::new(),
            conversations: FxHashMap::default(),
            passes: FxHashMap::default(),
            cold_users,
            window: workload.window_after(if cold_users > 0 {
                Duration::MAX
            } else {
                Duration::ZERO
            }),
            in_flight: 0,
            failures_in_a_row: 0,
            overdue: 0,
        };
        match (workload.users, workload.duration) {
            (Some(users), Some(_)) => schedule.start_partway(users),
            (users, _) => {
                for _ in 0..users.unwrap_or(1).min(workload.trace().requests().len()) {
                    schedule.queue_conversation(Duration::ZERO, 0);
                }
            }
        }
        schedule
    }

    /// The measured window, as far as it is known.
    pub(crate) fn window(&self) -> Window {
        self.window
    }

    /// The requests whose time is known and that have not been handed out.
    pub(crate) fn queued(&self) -> impl Iterator<Item = Due> {
        self.queue.iter().map(|&Reverse(due)| due)
    }

    /// The number from which on no conversation has been queued.
    pub(crate) fn next_start(&self) -> usize {
        self.starts.next
    }

    /// When [`poll`](Self::poll) will next return a request, or `None` if one must end first.
    pub(crate) fn next_due(&self) -> Option<Duration> {
        self.next_queued().filter(|_| self.in_flight < self.workload.max_in_flight)
    }

    /// A request that is due at `now`, if any. It counts as in flight until it is
    /// [`finished`](Self::finished).
    pub(crate) fn poll(&mut self, now: Duration) -> Option<Due> {
        if now >= self.window.end {
            self.drop_queue();
        }
        self.next_due().filter(|&at| at <= now)?;
        let Reverse(due) = self.queue.pop()?;
        self.in_flight += 1;
        if self.workload.users.is_none() && self.workload.request(due.request).follows.is_none() {
            self.queue_conversation(now, 0);
        }
        Some(due)
    }

    /// Notes that `request` ended at `now`, and tells `on_due` of each request that waited for that.
    /// Returns the request's pass if that has now ended too.
    pub(crate) fn finished(
        &mut self,
        request: usize,
        (now, failed): (Duration, bool),
        mut on_due: impl FnMut(Due),
    ) -> Option<usize> {
        let workload = self.workload;
        self.in_flight -= 1;
        self.failures_in_a_row = if failed { self.failures_in_a_row + 1 } else { 0 };
        let could_spin = workload.users.is_some() && workload.duration.is_some();
        let pauses = could_spin && self.failures_in_a_row >= FAILURES_BEFORE_PAUSE;
        let earliest = if pauses { now + FAILURE_PAUSE } else { now };

        let first = self.turns.first_of(request);
        let mut conversation = self.conversations.remove(&first).expect("its request was open");
        self.cold_users -= usize::from(conversation.warmups_left == 1);
        // A run that was stopped has an end already.
        if conversation.warmups_left == 1
            && self.cold_users == 0
            && self.window.end == Duration::MAX
        {
            self.window = workload.window_after(now);
        }
        conversation.warmups_left = conversation.warmups_left.saturating_sub(1);
        conversation.open -= 1;
        for turn in self.turns.after(request) {
            let pause = self.pause_before(turn, (first, &conversation), now);
            let due = Due { at: earliest.max(now + pause), request: turn };
            conversation.open += 1;
            self.queue.push(Reverse(due));
            on_due(due);
        }
        if conversation.open > 0 {
            self.conversations.insert(first, conversation);
            return None;
        }
        if workload.users.is_some() {
            self.queue_conversation(earliest, conversation.warmups_left)
                .into_iter()
                .for_each(on_due);
        }
        // The next conversation is queued by now, so a pass with none left has had its last.
        let pass = workload.pass(request);
        let left = self.passes.get_mut(&pass).expect("the conversation was counted");
        *left -= 1;
        (*left == 0).then(|| self.passes.remove(&pass)).map(|_| pass)
    }

    /// Hands out nothing more, and closes the window at `now`.
    pub(crate) fn stop(&mut self, now: Duration) {
        self.window.end = self.window.end.min(now);
        self.drop_queue();
    }

    /// Starts the count of failures in a row anew.
    pub(crate) fn forget_failures(&mut self) {
        self.failures_in_a_row = 0;
    }

    /// The requests that were handed out and have not ended.
    pub(crate) fn in_flight(&self) -> usize {
        self.in_flight
    }

    /// Whether a request is due at `now` and only the cap on requests in flight holds it back.
    pub(crate) fn is_held_back(&self, now: Duration) -> bool {
        self.next_due().is_none() && self.next_queued().is_some_and(|at| at <= now)
    }

    /// Whether every request that is to be sent has ended.
    pub(crate) fn is_done(&self) -> bool {
        self.in_flight == 0 && self.next_queued().is_none()
    }

    /// Empties the queue of a window that has closed, and counts what a looping clock had made due.
    fn drop_queue(&mut self) {
        let (workload, Window { start, end }) = (self.workload, self.window);
        let counts = workload.users.is_none() && workload.duration.is_some() && start < end;
        // A request that fell due at the last moment was not kept waiting.
        let end = end.saturating_sub(LATE);
        for Reverse(due) in self.queue.drain().filter(|Reverse(due)| counts && due.at < end) {
            self.overdue += 1;
            // Only the next conversation is queued, and the others wait behind it.
            if workload.request(due.request).follows.is_none() {
                let waiting = self.starts.by_ref().take_while(|start| start.at < end);
                let (count, last) =
                    waiting.take(MOST_COUNTED).fold((0, due.at), |(n, _), next| (n + 1, next.at));
                let whole =
                    (end - due.at).div_duration_f64((last - due.at).max(Duration::from_nanos(1)));
                self.overdue += if count < MOST_COUNTED {
                    count as u64
                } else {
                    (count as f64 * whole).min(1e18) as u64
                };
            }
        }
    }

    fn next_queued(&self) -> Option<Duration> {
        self.queue.peek().map(|Reverse(next)| next.at).filter(|&at| at < self.window.end)
    }

    /// How long after `now`, when the answer before it ended, `turn` is due.
    fn pause_before(
        &self,
        turn: usize,
        (first, conversation): (usize, &Conversation),
        now: Duration,
    ) -> Duration {
        let (workload, turn) = (self.workload, self.workload.request(turn));
        let arrival = conversation.began + (turn.arrival - workload.request(first).arrival);
        let until_arrival = workload.users.map_or(arrival.saturating_sub(now), |_| Duration::ZERO);
        let think = turn.follows.and_then(|follows| follows.think).unwrap_or(until_arrival);
        if conversation.warmups_left > 0 { Duration::ZERO } else { think.min(workload.max_think) }
    }

    /// Queues the next conversation, for a user who is free `now` or else for its arrival time.
    fn queue_conversation(&mut self, now: Duration, warmups_left: u32) -> Option<Due> {
        let Due { at, request } = self.starts.next()?;
        let due = Due { at: if self.workload.users.is_some() { now } else { at }, request };
        self.begin(request, Conversation { began: due.at, open: 1, warmups_left });
        self.queue.push(Reverse(due));
        Some(due)
    }

    /// Gives each user a conversation whose earlier requests count as answered. Each of its agents
    /// goes on with its next request, as long after the first to do so as in the trace.
    fn start_partway(&mut self, users: usize) {
        let workload = self.workload;
        let warmups_left = workload.warmup_requests;
        let longest_wait = if warmups_left > 0 { Duration::ZERO } else { workload.max_think };
        let mut rng = ChaCha8Rng::seed_from_u64(workload.seed);
        for _ in 0..users {
            let first = self.starts.next().expect("the trace loops").request;
            let all = self.turns.conversation(first);
            let (past, coming) =
                all.split_at((rng.random_range(PARTWAY) * all.len() as f64) as usize);
            let resumed = past.iter().flat_map(|&request| self.turns.after(request));
            let mut next: Vec<usize> = resumed.filter(|&turn| turn >= coming[0]).collect();
            next.extend(past.is_empty().then_some(first));
            self.begin(
                first,
                Conversation { began: Duration::ZERO, open: next.len(), warmups_left },
            );
            let zero = workload.request(coming[0]).arrival;
            self.queue.extend(next.into_iter().map(|request| {
                let at = (workload.request(request).arrival - zero).min(longest_wait);
                Reverse(Due { at, request })
            }));
        }
    }

    fn begin(&mut self, first: usize, conversation: Conversation) {
        self.conversations.insert(first, conversation);
        *self.passes.entry(self.workload.pass(first)).or_default() += 1;
    }
}
