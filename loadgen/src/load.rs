//! How a trace is offered: on its own clock, at a rate, or by a fixed number of users.

use std::time::Duration;

use terrace_traces::{Edits, Invalid, Trace};

/// The settings that replay and simulation share. The default follows the trace's clock.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Load {
    /// Follow the trace's clock, this many times as fast.
    pub speed: Option<f64>,
    /// Ignore the trace's clock and offer this many requests a second.
    pub rate: Option<f64>,
    /// The gamma shape of the gaps at `rate`; 1, a Poisson process, if not given.
    pub burstiness: Option<f64>,
    /// Alone: this many users, each of whom starts a conversation on finishing one. With `speed` or
    /// `rate`: a cap on the requests in flight.
    pub concurrency: Option<usize>,
    /// Send each turn at its own time, without waiting for the answer before it.
    pub ignore_turns: bool,
    /// Cut the pauses between turns to this many seconds.
    pub max_think_s: Option<f64>,
    /// Cut answers to this many tokens.
    pub max_output: Option<u32>,
    /// Shrink the trace to fit a context of this many tokens.
    pub shrink_to: Option<u32>,
    /// Tell the server of each prompt this many milliseconds before its request is due.
    pub hint_lead_ms: Option<f64>,
    /// Multiply the traffic: the conversations, and with them `rate` and `concurrency`.
    pub scale: Option<f64>,
    /// Give a trace that has only lengths this share of prompt tokens that repeat.
    pub assume_reuse: Option<f64>,
    /// Seeds the arrivals at `rate`, `scale` and `assume_reuse`.
    pub seed: u64,
}

/// A trace with a [`Load`] applied, ready for a [`Schedule`](crate::schedule::Schedule).
#[derive(Debug, Clone)]
pub struct Workload {
    trace: Trace,
    /// How many conversations run side by side, or `None` if they start on the clock.
    pub(crate) users: Option<usize>,
    pub(crate) max_in_flight: usize,
    pub(crate) max_think: Duration,
    hint_lead: Option<Duration>,
    warnings: Vec<String>,
}

impl Load {
    /// Applies the settings to `trace`.
    pub fn workload(&self, trace: Trace) -> Result<Workload, Invalid> {
        let refuse = |reason: &str| Err(Invalid(reason.into()));
        if self.speed.is_some() && self.rate.is_some() {
            return refuse("--rate replaces the clock that --speed scales; give one of them");
        }
        if self.burstiness.is_some() && self.rate.is_none() {
            return refuse("--burstiness shapes the gaps of --rate, which is not given");
        }
        if !trace.is_timed() && self.rate.is_none() && self.concurrency.is_none() {
            return refuse(
                "these requests have no arrival times; pass --rate R or --concurrency N",
            );
        }
        if self.concurrency == Some(0) {
            return refuse("--concurrency must be at least 1");
        }
        let max_think = self.max_think_s.map(|most| Invalid::unless_seconds("--max-think", most));

        let hint_lead_ms =
            self.hint_lead_ms.map(|ms| Invalid::unless_in("--hint-lead-ms", ms, 1.0..=600_000.0));

        let requests = trace.requests().iter();
        let empty = requests.filter(|r| r.input_tokens == 0 || r.output_tokens == 0).count();
        let warning = (empty > 0).then(|| {
            format!(
                "{empty} requests have no prompt or no answer and get one token of it; `terrace \
                 trace convert --drop-empty` removes them"
            )
        });
        let trace = if self.ignore_turns { trace.without_turns() } else { trace };
        let Self { speed, burstiness, max_output, shrink_to, scale, seed, .. } = *self;
        let (trace, assumed) = match self.assume_reuse {
            Some(share) => trace.assume_reuse(share, seed).map(|(t, share)| (t, Some(share)))?,
            None => (trace, None),
        };
        let assumed = assumed.map(|share| {
            format!(
                "assumed, not measured: {:.0}% of prompt tokens repeat the start of a recent prompt",
                100.0 * share
            )
        });
        let growth = scale.unwrap_or(1.0);
        let rate = self.rate.map(|rate| rate * growth);
        let concurrency = self.concurrency.map(|n| (n as f64 * growth).ceil() as usize);
        let edits = Edits {
            scale,
            speed,
            rate,
            burstiness,
            max_output,
            shrink_to,
            seed,
            ..Edits::default()
        };
        let mut workload = Workload {
            trace: edits.apply(trace.without_zero_lengths())?,
            users: concurrency.filter(|_| speed.is_none() && rate.is_none()),
            max_in_flight: concurrency.unwrap_or(usize::MAX),
            max_think: max_think.transpose()?.unwrap_or(Duration::MAX),
            hint_lead: hint_lead_ms.transpose()?.map(|ms| Duration::from_micros((ms * 1e3) as u64)),
            warnings: warning.into_iter().chain(assumed).collect(),
        };
        if workload.hint_lead.is_some() && workload.users.is_some() {
            let cause = "under --concurrency alone a request is sent as soon as another ends";
            let mut thinks = workload.trace.requests().iter().filter_map(|r| r.follows?.think);
            if thinks.all(|think| think.min(workload.max_think).is_zero()) {
                return Err(Invalid(format!(
                    "--hint-lead-ms needs send times that are known ahead, and {cause}; add --rate \
                     or --speed, or use a trace with think times"
                )));
            }
            workload.warnings.push(format!("{cause}, so only turns with a think time get a hint"));
        }
        Ok(workload)
    }
}

impl Workload {
    /// The requests, with the lengths and times that they are offered with.
    pub fn trace(&self) -> &Trace {
        &self.trace
    }

    /// How many conversations run side by side, or `None` if they start on the clock.
    pub fn users(&self) -> Option<usize> {
        self.users
    }

    /// The same, with no prompt sharing anything with another.
    pub fn without_prefixes(self) -> Self {
        Self { trace: self.trace.without_prefixes(), ..self }
    }

    /// How long before each request its hint is due, if there are hints.
    pub fn hint_lead(&self) -> Option<Duration> {
        self.hint_lead
    }

    /// What had to be changed in the trace. These belong in the report.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }
}
