//! What a run told the server ahead of its requests.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::outcome::millis;

const FOREKNOWLEDGE: &str =
    "hints are the client's foreknowledge of each prompt, which a real client may not have";

/// The hints of a run.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct HintReport {
    /// How long before its request a hint was to go.
    pub lead_ms: f64,
    /// The hints that were sent.
    pub sent: u64,
    /// Those that the server refused or did not answer.
    pub failed: u64,
    /// Those with less than the lead, because the request's time was not known sooner.
    pub short_notice: u64,
    /// The requests with no hint, because they were due as soon as their time was known.
    pub without_notice: u64,
    /// What a reader must know before comparing this run with another.
    pub note: String,
}

impl HintReport {
    pub(crate) fn new(lead: Duration) -> Self {
        Self { lead_ms: millis(lead), note: FOREKNOWLEDGE.into(), ..Self::default() }
    }
}

impl fmt::Display for HintReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { lead_ms, sent, failed, short_notice, without_notice, note } = self;
        write!(
            f,
            "Hints       {sent} sent {lead_ms} ms ahead ({short_notice} with less notice), {failed} \
             failed; {without_notice} requests had none\n            {note}"
        )
    }
}
