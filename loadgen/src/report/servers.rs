//! What each of several servers was sent.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::outcome::Outcome;

/// One server's part in a run. Tokens cover completed requests.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ServerReport {
    /// Its address, without credentials.
    pub url: String,
    /// The requests that it was sent.
    pub requests: u64,
    /// Those that failed.
    pub failed: u64,
    /// Their prompt tokens.
    pub input_tokens: u64,
    /// Those that it found in its cache, unless it never said.
    pub cached_tokens: Option<u64>,
}

impl ServerReport {
    pub(crate) fn record(&mut self, outcome: &Outcome) {
        self.requests += 1;
        if outcome.failure.is_some() {
            self.failed += 1;
            return;
        }
        self.input_tokens += u64::from(outcome.input_tokens.unwrap_or(outcome.trace_input_tokens));
        if let Some(cached) = outcome.cached_tokens {
            *self.cached_tokens.get_or_insert(0) += u64::from(cached);
        }
    }
}

impl fmt::Display for ServerReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { url, requests, failed, input_tokens, cached_tokens } = self;
        write!(f, "{url}: {requests} requests, {failed} failed")?;
        let percent = |cached: u64| 100.0 * cached as f64 / (*input_tokens).max(1) as f64;
        cached_tokens.map_or(Ok(()), |cached| write!(f, ", {:.1}% cache hits", percent(cached)))
    }
}
