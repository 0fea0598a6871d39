//! The report of a run, real or simulated. A [`Tally`] makes it from [`Outcome`]s.
//!
//! The latencies follow vLLM's definitions. Token counts and latencies cover completed requests.

mod display;
mod hints;
mod latency;
mod outcome;
mod rows;
mod servers;
mod steadiness;
mod tally;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use hints::HintReport;
pub use latency::Latency;
pub use outcome::{Failure, FailureKind, Outcome, Targets};
pub use rows::{RowFormat, Rows};
pub use servers::ServerReport;
pub(crate) use tally::LATE;
pub use tally::Tally;

pub use self::outcome::HitTokens;

/// The version of the report and of the rows. Keys may be added without changing it.
pub const VERSION: u32 = 1;

/// How the warning starts that says why a window was not steady.
pub const UNSTEADY: &str = "the window was not steady";

/// A run shows a steady state only if requests arrive for this many times their mean latency.
const STEADY_LATENCIES: f64 = 10.0;

/// What a run measured. A latency with no samples is `None`.
///
/// With a window, counts and latencies are those of the requests that were sent in it, and rates are
/// those of the work that was done in it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    /// The [`VERSION`] that wrote it.
    pub version: u32,
    /// The requests that were sent: `completed` plus `failed`.
    pub requests: u64,
    /// Those whose answer came whole.
    pub completed: u64,
    /// Those whose answer did not.
    pub failed: u64,
    /// Whether the run was stopped before its end.
    pub interrupted: bool,
    /// The requests that were therefore never sent or, with a duration, were overdue at its end.
    pub unsent: u64,
    /// The length of the window, or without one the time from the start to the last end of a request.
    pub duration_s: f64,
    /// The part of the run that the figures cover, if not all of it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub window: Option<WindowReport>,
    /// What each server was sent, if there were several.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub servers: Vec<ServerReport>,
    /// The answers that called a tool, if the trace's own text was sent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool_call_answers: Option<u64>,
    /// Prompt tokens as the server counted them, or else as the trace has them.
    pub input_tokens: u64,
    /// Answer tokens.
    pub output_tokens: u64,
    /// Prompt tokens that the server found in its cache, unless it never said.
    pub cached_tokens: Option<u64>,
    /// Prompt tokens that the trace predicts to be found in a cache without limit.
    pub expected_cached_tokens: u64,
    /// The cached tokens by where they were found, if that is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hit_tokens: Option<HitTokens>,
    /// What the server was told ahead of the requests, if anything.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hints: Option<HintReport>,
    /// How far the server's count of prompt tokens was from the trace's.
    pub prompt_drift: Drift,
    /// The requests a second that were asked for, if a rate was.
    #[serde(skip)]
    pub offered_per_s: Option<f64>,
    /// Completed requests a second.
    pub requests_per_s: f64,
    /// Prompt tokens a second.
    pub input_tokens_per_s: f64,
    /// Answer tokens a second.
    pub output_tokens_per_s: f64,
    /// The latency targets.
    pub targets: Targets,
    /// Requests a second that completed within every target.
    pub goodput_rps: f64,
    /// The share of `requests` that did so with their wait in the client counted too. Requests that
    /// were overdue at the end of the window count against it.
    pub on_target_share: f64,
    /// From sending to the first chunk with content, reasoning or a tool call.
    pub ttft_ms: Option<Latency>,
    /// For each request, the time from the first token to the end over its tokens after the first.
    pub tpot_ms: Option<Latency>,
    /// Each gap between chunks.
    pub itl_ms: Option<Latency>,
    /// From sending to the end.
    pub e2e_ms: Option<Latency>,
    /// How long after it was due each request was sent, failed ones included.
    pub send_lag_ms: Option<Latency>,
    /// The failed requests by [`FailureKind`].
    pub errors: BTreeMap<String, u64>,
    /// The first message of each kind.
    pub error_examples: BTreeMap<String, String>,
    /// What a reader must know before trusting the figures.
    pub warnings: Vec<String>,
}

impl Report {
    /// Whether the run ended, the server kept up, and `percentile` percent of requests were on target.
    pub fn meets(&self, percentile: f64) -> bool {
        !self.interrupted
            && !self.queue_grows()
            && self.on_target_share + 1e-12 >= percentile / 100.0
    }

    /// Whether the window showed requests to come faster than the server answered them.
    pub fn queue_grows(&self) -> bool {
        self.window.is_some_and(|window| window.queue_grows)
    }

    /// How many requests it takes at `rate` to be more than one burst, which fits in a server's
    /// queue at any rate. `None` if none completed.
    pub(crate) fn requests_needed(&self, rate: f64) -> Option<u64> {
        let latency_s = (self.send_lag_ms.unwrap_or_default().mean + self.e2e_ms?.mean) / 1e3;
        Some((STEADY_LATENCIES * rate * latency_s).ceil() as u64)
    }
}

impl AsRef<Self> for Report {
    fn as_ref(&self) -> &Self {
        self
    }
}

/// The measured part of a run.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct WindowReport {
    /// When it opened, counted from the start of the run, or when the run ended if that came first.
    pub from_s: f64,
    /// The requests that were sent before that.
    pub warmup_requests: u64,
    /// Whether its figures held still. If not, a warning says what moved.
    pub steady: bool,
    /// Whether requests came faster than the server answered them.
    pub queue_grows: bool,
}

/// Differences between the server's count of prompt tokens and the trace's.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Drift {
    /// The requests for which they differ.
    pub requests: u64,
    /// The server's total less the trace's.
    pub tokens: i64,
    /// The largest difference in one request.
    pub largest: u32,
}
