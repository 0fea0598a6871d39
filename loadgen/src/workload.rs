//! A trace with a load applied: its requests, when its conversations start, and what is measured.

use std::time::Duration;

use terrace_traces::{Arrivals, Request, Trace};

use crate::window::Window;

/// A trace with a [`Load`](crate::load::Load) applied, ready for a
/// [`Driver`](crate::driver::Driver).
///
/// With a duration the trace is played in passes, which share no block with each other. Requests
/// are known by their *number*, which counts on through the passes: in the first it is the position
/// in the trace.
#[derive(Debug, Clone)]
pub struct Workload {
    pub(crate) trace: Trace,
    /// How many conversations run side by side, or `None` if they start on the clock.
    pub(crate) users: Option<usize>,
    pub(crate) max_in_flight: usize,
    pub(crate) max_think: Duration,
    pub(crate) hint_lead: Option<Duration>,
    /// The requests a second that were asked for, and the starts of conversations that give them.
    pub(crate) rate: Option<(f64, Arrivals)>,
    /// The requests that each user sends before the `warmup` begins.
    pub(crate) warmup_requests: u32,
    pub(crate) warmup: Option<Duration>,
    pub(crate) duration: Option<Duration>,
    pub(crate) seed: u64,
    pub(crate) warnings: Vec<String>,
}

/// A request and its time.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Due {
    /// When it should be sent. Any time after that is spent waiting in the client.
    pub at: Duration,
    /// Its number.
    pub request: usize,
}

impl Workload {
    /// The requests of one pass, with the lengths and times that they are offered with.
    pub fn trace(&self) -> &Trace {
        &self.trace
    }

    /// The request with this number.
    pub fn request(&self, number: usize) -> &Request {
        &self.trace.requests()[self.position(number)]
    }

    /// Its position in the trace.
    pub fn position(&self, number: usize) -> usize {
        number % self.trace.requests().len()
    }

    /// Its pass, from zero.
    pub fn pass(&self, number: usize) -> usize {
        number / self.trace.requests().len()
    }

    /// How many conversations run side by side, or `None` if they start on the clock.
    pub fn users(&self) -> Option<usize> {
        self.users
    }

    /// The pause before `request`, if it is a later turn whose pause the trace knows.
    pub fn think(&self, request: &Request) -> Option<Duration> {
        Some(request.follows?.think?.min(self.max_think))
    }

    /// How long the measured window lasts, if the trace loops.
    pub fn duration(&self) -> Option<Duration> {
        self.duration
    }

    /// Whether only a part of the run is measured.
    pub fn has_window(&self) -> bool {
        self.warmup.is_some() || self.duration.is_some()
    }

    /// The measured window, if the users' warm-up requests have ended at `warm`.
    pub fn window_after(&self, warm: Duration) -> Window {
        Window::new(warm.saturating_add(self.warmup.unwrap_or_default()), self.duration)
    }

    /// The mean rate of requests, if conversations start on the clock and not all at once.
    pub fn requests_per_s(&self) -> Option<f64> {
        let own = self.trace.requests().len() as f64 / self.period().as_secs_f64();
        let rate = self.rate.as_ref().map_or(own, |(rate, _)| *rate);
        (self.users.is_none() && rate.is_finite()).then_some(rate)
    }

    /// About how many requests a run sends. A user is taken to send one a second.
    pub fn usual_requests(&self) -> usize {
        let per_s = self.requests_per_s().unwrap_or(self.users.unwrap_or(1) as f64);
        let end = self.duration.map(|_| self.window_after(Duration::ZERO).end);
        end.map_or(self.trace.requests().len(), |end| (per_s * end.as_secs_f64()).ceil() as usize)
    }

    /// A count of requests that no run exceeds, however fast its server, if there is one.
    pub fn most_requests(&self) -> Option<usize> {
        let requests = self.trace.requests();
        match (self.duration, self.users) {
            (None, _) => Some(requests.len()),
            (Some(_), Some(_)) => None,
            (Some(_), None) => {
                let mut sizes = vec![1; requests.len()];
                for (at, request) in requests.iter().enumerate().rev() {
                    request.follows.iter().for_each(|before| sizes[before.request] += sizes[at]);
                }
                let end = self.window_after(Duration::ZERO).end;
                let started = self.starts().take_while(|start| start.at < end);
                Some(started.map(|start| sizes[self.position(start.request)]).sum())
            }
        }
    }

    /// The same, with no prompt sharing anything with another.
    pub fn without_prefixes(self) -> Self {
        Self { trace: self.trace.without_prefixes(), ..self }
    }

    /// What had to be changed in the trace. These belong in the report.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// The first turn of each conversation, pass after pass. Users take no note of the times.
    pub(crate) fn starts(&self) -> Starts<'_> {
        let arrivals = self.rate.as_ref().filter(|_| self.duration.is_some());
        Starts { workload: self, next: 0, arrivals: arrivals.map(|(_, arrivals)| arrivals.clone()) }
    }

    /// The number of the first turn of a conversation that is `number` or comes after it.
    pub(crate) fn start_from(&self, number: usize) -> Option<usize> {
        let end = self.duration.map_or(self.trace.requests().len(), |_| usize::MAX);
        (number..end).find(|&number| self.request(number).follows.is_none())
    }

    /// How long a pass takes on the trace's clock: until its last request, and a mean gap more.
    pub(crate) fn period(&self) -> Duration {
        let gaps = (self.trace.requests().len() - 1).max(1);
        self.trace.duration() + self.trace.duration().div_f64(gaps as f64)
    }
}

/// See [`Workload::starts`].
#[derive(Debug, Clone)]
pub(crate) struct Starts<'a> {
    workload: &'a Workload,
    /// Where the search for the next one goes on.
    pub(crate) next: usize,
    /// At a rate, later passes have arrival times of their own.
    arrivals: Option<Arrivals>,
}

impl Iterator for Starts<'_> {
    type Item = Due;

    fn next(&mut self) -> Option<Due> {
        let workload = self.workload;
        let request = workload.start_from(self.next)?;
        self.next = request + 1;
        let on_clock = || {
            let passes = u32::try_from(workload.pass(request)).unwrap_or(u32::MAX);
            let before = workload.period().saturating_mul(passes);
            before.saturating_add(workload.request(request).arrival)
        };
        Some(Due { at: self.arrivals.as_mut().map_or_else(on_clock, Arrivals::draw), request })
    }
}
