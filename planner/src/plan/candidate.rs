//! A deployment that the search simulated, with its result.

use serde::Serialize;

use crate::assess::Assessment;
use crate::flags::Flags;

/// A deployment that was simulated.
#[derive(Clone, Debug, Serialize)]
pub struct PlanCandidate {
    /// The name of its machine.
    pub hardware: String,
    /// The chips that are paid for.
    pub chips: usize,
    /// What they cost.
    pub usd_per_hour: f64,
    /// That for each million tokens of answers, if there were any.
    pub usd_per_million_output_tokens: Option<f64>,
    /// The arguments with which `terrace simulate` gives `report`.
    pub simulate_args: Vec<String>,
    /// What happened.
    pub report: Assessment,
    #[serde(skip)]
    pub(super) flags: Flags,
}

impl PlanCandidate {
    pub(super) fn new(flags: &Flags, report: &Assessment) -> Self {
        let cost = report.cost.as_ref().expect("a machine without a price is not searched");
        Self {
            hardware: report.hardware().into(),
            chips: cost.chips,
            usd_per_hour: cost.usd_per_hour,
            usd_per_million_output_tokens: cost.usd_per_million_output_tokens,
            simulate_args: flags.words(),
            report: report.clone(),
            flags: flags.clone(),
        }
    }

    pub(crate) fn strain(&self) -> f64 {
        self.report.service.whole.strain
    }
}
