//! When each request of a run will be sent, as far as that can be told while it runs.
//!
//! A turn's time is exact once the answer before it has ended, and until then rests on a guess of how
//! long answers take.

use std::time::Duration;

use crate::schedule::Schedule;
use crate::turns::Turns;
use crate::workload::{Due, Workload};

/// The guess, for each token of an answer.
const TOKEN_TIME: Duration = Duration::from_millis(20);
/// A conversation that waits for a free user comes after this, and a second after the one before it.
const UNSCHEDULED: Duration = Duration::from_secs(100_000_000);

/// The expected times of the requests that have yet to start.
#[derive(Debug, Clone)]
pub struct Timetable {
    turns: Turns,
    /// By position in the trace: how long after the start of the turn before it a turn is due.
    gaps: Vec<Duration>,
    /// By number. Those that have started, or that are never sent, have none.
    times: Vec<Option<Duration>>,
    has_users: bool,
}

impl Timetable {
    /// For a schedule at time zero.
    pub(crate) fn new(workload: &Workload, schedule: &Schedule) -> Self {
        let requests = workload.trace().requests();
        let gaps = requests.iter().map(|turn| {
            turn.follows.map_or(Duration::ZERO, |follows| {
                let before = &requests[follows.request];
                let paused = workload.think(turn).map(|it| it + TOKEN_TIME * before.output_tokens);
                paused.unwrap_or(turn.arrival - before.arrival)
            })
        });
        let (turns, has_users) = (schedule.turns.clone(), workload.users.is_some());
        let mut table = Self { turns, gaps: gaps.collect(), times: Vec::new(), has_users };
        if has_users {
            // Users may start partway through their conversations.
            let begun = schedule.next_start();
            table.reach(begun.saturating_sub(1));
            for (number, time) in table.times.iter_mut().enumerate() {
                *time = time.filter(|_| table.turns.first_of(number) >= begun);
            }
            schedule.queued().for_each(|due| table.expect(due));
        } else {
            let starts = workload.starts().take_while(|start| start.at < schedule.window().end);
            starts.for_each(|start| table.expect(start));
        }
        table
    }

    /// When a request is expected. One that waits in a server has the time at which it was sent.
    pub fn time(&self, request: usize) -> Option<Duration> {
        *self.times.get(request)?
    }

    /// Notes when a request is due, and so about when the turns after it are.
    pub fn expect(&mut self, due: Due) {
        self.reach(due.request);
        let mut next = vec![due];
        while let Some(Due { at, request }) = next.pop() {
            self.times[request] = Some(at);
            let due = |turn| Due { at: at + self.gaps[turn % self.gaps.len()], request: turn };
            next.extend(self.turns.after(request).map(due));
        }
    }

    /// Notes that a server has begun to compute a request, or has refused it.
    pub fn started(&mut self, request: usize, now: Duration) {
        if self.time(request).is_some() {
            self.expect(Due { at: now, request });
            self.times[request] = None;
        }
    }

    /// Makes room for the whole pass of a request.
    fn reach(&mut self, request: usize) {
        let numbers = self.times.len()..(request + 1).next_multiple_of(self.gaps.len());
        let time =
            |number| self.has_users.then(|| UNSCHEDULED + Duration::from_secs(number as u64));
        self.times.extend(numbers.map(time));
    }
}
