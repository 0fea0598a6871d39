//! How a trace is offered: on its own clock, at a rate, or by a fixed number of users.

use std::time::Duration;

use terrace_traces::{Arrivals, Edits, Invalid, Trace};

use crate::workload::Workload;

/// The longest warm-up, and the longest window: 30 days.
const LONGEST_S: f64 = 30.0 * 86_400.0;
/// The most users of a looping trace, each of whom has a conversation from the start.
const MOST_USERS: usize = 1 << 20;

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
    /// Leave this many seconds at the start out of every figure.
    pub warmup_s: Option<f64>,
    /// Before those seconds, have each user send this many requests without pauses.
    pub warmup_requests: Option<u32>,
    /// Measure for this many seconds, and loop the trace as long as that takes.
    pub duration_s: Option<f64>,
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
    /// Seeds the arrivals at `rate`, `scale`, `assume_reuse`, and where users start.
    pub seed: u64,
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
        let users = concurrency.filter(|_| speed.is_none() && rate.is_none());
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
        let trace = edits.apply(trace.without_zero_lengths())?;
        let conversations = trace.requests().iter().filter(|r| r.follows.is_none()).count();
        let starts = |rate| {
            let mean_turns = trace.requests().len() as f64 / conversations as f64;
            let arrivals = Arrivals::new(rate, burstiness.unwrap_or(1.0), seed)?;
            Ok((rate, arrivals.of_conversations(mean_turns)))
        };
        let seconds = |flag, seconds, least| {
            Invalid::unless_in(flag, seconds, least..=LONGEST_S).map(Duration::from_secs_f64)
        };
        let mut workload = Workload {
            rate: rate.map(starts).transpose()?,
            trace,
            warmup_requests: self.warmup_requests.unwrap_or(0),
            warmup: self.warmup_s.map(|s| seconds("--warmup", s, 0.0)).transpose()?,
            duration: self.duration_s.map(|s| seconds("--duration", s, 0.001)).transpose()?,
            seed,
            users,
            // A user's sub-agents run side by side.
            max_in_flight: concurrency.filter(|_| users.is_none()).unwrap_or(usize::MAX),
            max_think: max_think.transpose()?.unwrap_or(Duration::MAX),
            hint_lead: hint_lead_ms.transpose()?.map(|ms| Duration::from_micros((ms * 1e3) as u64)),
            warnings: warning.into_iter().chain(assumed).collect(),
        };
        check_window(&mut workload, conversations)?;
        if workload.hint_lead.is_some() && workload.users.is_some() {
            let cause = "under --concurrency alone a request is sent as soon as another ends";
            let mut thinks = workload.trace.requests().iter().filter_map(|r| workload.think(r));
            if thinks.all(|think| think.is_zero()) {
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

/// Checks that the load can fill its window, and warns if it will be lower than was asked for.
fn check_window(workload: &mut Workload, conversations: usize) -> Result<(), Invalid> {
    let refuse = |reason: &str| Err(Invalid(reason.into()));
    match (workload.users, workload.duration) {
        (Some(users), Some(_)) => {
            Invalid::unless_in("--concurrency", users, 1..=MOST_USERS).map(drop)
        }
        _ if workload.warmup_requests > 0 => refuse(
            "--warmup-requests needs --duration, and --concurrency without --rate or --speed",
        ),
        (None, Some(_)) if workload.requests_per_s().is_none() => refuse(
            "all requests of the trace arrive at once, so --duration cannot loop its clock; pass \
             --rate R or --concurrency N",
        ),
        (None, Some(duration)) if workload.rate.is_some() => {
            let (ramp, window) = (ramp(workload), workload.window_after(Duration::ZERO));
            if ramp > window.start + duration / 10 {
                let seconds = ramp.as_secs_f64().ceil();
                workload.warnings.push(format!(
                    "conversations are long, so requests come near --rate only after {seconds} s; \
                     pass --warmup {seconds}, or cut the pauses with --max-think"
                ));
            }
            Ok(())
        }
        (Some(users), None) if users > conversations => {
            if conversations < workload.trace.requests().len() {
                workload.warnings.push(format!(
                    "the trace has {conversations} conversations and is played once; pass \
                     --duration to keep {users} going"
                ));
            }
            Ok(())
        }
        _ => Ok(()),
    }
}

/// The time that nine in ten requests spend in the pauses of their conversation before they are due.
/// Conversations that start at a rate take at least so long to send nine tenths of it.
fn ramp(workload: &Workload) -> Duration {
    let requests = workload.trace.requests();
    let mut paused: Vec<Duration> = Vec::with_capacity(requests.len());
    for request in requests {
        paused.push(request.follows.map_or(Duration::ZERO, |follows| {
            let gap = (request.arrival - requests[follows.request].arrival).min(workload.max_think);
            paused[follows.request].saturating_add(workload.think(request).unwrap_or(gap))
        }));
    }
    *paused.select_nth_unstable(requests.len() * 9 / 10).1
}
