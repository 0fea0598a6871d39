//! Finds the highest rate that meets the latency targets, by doubling and then bisecting.

use std::fmt;

use serde::{Deserialize, Serialize};
use terrace_traces::Invalid;

use crate::report::{Report, Targets};

/// The version of the JSON form of [`Sweep`].
const VERSION: u32 = 1;
/// The search ends when the rate that fails is within this factor of the rate that passes.
const PRECISION: f64 = 1.05;
const MOST_DOUBLINGS: usize = 14;
/// Each halving doubles the length of a run, so a start that is far too high ends the search.
const MOST_HALVINGS: usize = 3;

/// One run of a sweep.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SweepRun {
    /// The requests offered a second.
    pub rate: f64,
    /// Whether enough of them met the targets.
    pub met: bool,
    /// What was measured.
    pub report: Report,
}

impl SweepRun {
    fn unsteady(&self) -> String {
        let advice = "sweep with a longer --warmup or --duration";
        format!("the window at {:.2} requests a second was not steady; {advice}", self.rate)
    }

    /// Says so if the run was one burst, which fits in a server's queue at any rate.
    fn too_short(&self) -> Option<String> {
        let Report { requests, requests_per_s, .. } = self.report;
        let needed = self.report.requests_needed(self.rate)?;
        let too_few = match self.report.window {
            Some(window) => return (!window.steady).then(|| self.unsteady()),
            None => requests < needed,
        };
        too_few.then(|| {
            format!(
                "{requests} requests are too few to show that the server sustains {:.2} a second: \
                 it completed {requests_per_s:.2} a second; sweep with {needed} requests or more",
                self.rate
            )
        })
    }
}

/// A search in progress, or its result.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Sweep {
    /// The version of this structure as JSON.
    pub version: u32,
    /// The highest rate that met the targets.
    pub max_rate_rps: Option<f64>,
    /// The lowest rate that did not.
    pub failed_rate_rps: Option<f64>,
    /// The percentage of requests that must meet the targets.
    pub percentile: f64,
    /// The rate of the first run.
    pub start_rate_rps: f64,
    /// Whether the search was stopped before its end.
    pub interrupted: bool,
    /// The runs, in the order that they were made.
    pub steps: Vec<SweepRun>,
    /// What a reader must know before trusting `max_rate_rps`.
    pub warnings: Vec<String>,
}

impl Sweep {
    /// A search from `start_rate` for the rate at which `percentile` percent meet `targets`.
    pub fn new(start_rate: f64, percentile: f64, targets: &Targets) -> Result<Self, Invalid> {
        if *targets == Targets::default() {
            return Err(Invalid("--sweep needs a target: --ttft-ms, --tpot-ms or --e2e-ms".into()));
        }
        Ok(Self {
            version: VERSION,
            max_rate_rps: None,
            failed_rate_rps: None,
            percentile: Invalid::unless_in("--percentile", percentile, 1.0..=100.0)?,
            start_rate_rps: Invalid::unless_in("--rate", start_rate, 1e-4..=6e4)?,
            interrupted: false,
            steps: Vec::new(),
            warnings: Vec::new(),
        })
    }

    /// The rate to run next, or `None` when the search has ended.
    pub fn next_rate(&self) -> Option<f64> {
        let runs = self.steps.len();
        match (self.max_rate_rps, self.failed_rate_rps) {
            _ if self.interrupted => None,
            (None, None) => Some(self.start_rate_rps),
            (Some(met), None) => (runs <= MOST_DOUBLINGS).then_some(met * 2.0),
            (None, Some(failed)) => (runs <= MOST_HALVINGS).then_some(failed / 2.0),
            (Some(met), Some(failed)) => (failed > met * PRECISION).then_some(met.midpoint(failed)),
        }
    }

    /// Takes the report of a run at `rate`. An interrupted run proves nothing and ends the search.
    pub fn record(&mut self, rate: f64, report: Report) -> &SweepRun {
        self.interrupted = report.interrupted;
        let met = report.meets(self.percentile);
        let step = SweepRun { rate, met, report };
        if met {
            self.max_rate_rps = Some(rate);
            self.warnings = step.too_short().into_iter().collect();
        } else if !self.interrupted {
            self.failed_rate_rps = Some(rate);
        }
        self.steps.push_mut(step)
    }
}

impl fmt::Display for Sweep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "  rate/s  on target  failed  goodput/s  TTFT p90  TPOT p90   lag p99 (ms)")?;
        let mut steps: Vec<&SweepRun> = self.steps.iter().collect();
        steps.sort_by(|one, other| one.rate.total_cmp(&other.rate));
        for SweepRun { rate, met, report } in steps {
            let (share, failed) = (100.0 * report.on_target_share, report.failed);
            write!(f, "{rate:>8.2}{share:>10.1}%{failed:>8}{:>11.2}", report.goodput_rps)?;
            let lag = report.send_lag_ms.map(|lag| lag.p99);
            for ms in [report.ttft_ms.map(|ms| ms.p90), report.tpot_ms.map(|ms| ms.p90), lag] {
                write!(f, "{:>10}", ms.map_or("-".into(), |ms| format!("{ms:.1}")))?;
            }
            let missed = if report.interrupted { "interrupted" } else { "missed" };
            writeln!(f, "  {}", if *met { "met" } else { missed })?;
        }
        if let Some(hints) = self.steps.first().and_then(|step| step.report.hints.as_ref()) {
            writeln!(f, "\nWith hints {} ms ahead; {}.", hints.lead_ms, hints.note)?;
        }
        let goal = format!("{}% of requests meet the targets", self.percentile);
        match (self.max_rate_rps, self.failed_rate_rps) {
            (Some(met), Some(failed)) => {
                write!(f, "\n{goal} at {met:.2} requests a second, and not at {failed:.2}.")
            }
            (Some(met), None) => write!(
                f,
                "\n{goal} at every rate tried, up to {met:.2} a second. Runs of more requests may \
                 find the limit."
            ),
            (None, Some(failed)) => {
                write!(f, "\nAt no rate down to {failed:.2} a second do {goal}.")
            }
            (None, None) => write!(f, "\nNo run was finished."),
        }
    }
}
