//! Runs one load under several strategies, and ranks them.

mod display;
mod variants;

use std::cmp::Ordering;
use std::sync::Arc;

use rayon::prelude::*;
use serde::Serialize;

use variants::Ladder;
pub use variants::{Variant, Vary, combinations};

use crate::PlannerError;
use crate::assess::Assessment;
use crate::cost::{Flip, Terms};
use crate::flags::{Flags, Reader};

const VERSION: u32 = 1;

/// One strategy.
#[derive(Clone, Debug, Serialize)]
pub struct Run {
    /// What sets it apart.
    pub name: String,
    /// Its place, from 1. A bound has none.
    pub rank: Option<usize>,
    /// The arguments with which `terrace simulate` gives `report`.
    pub simulate_args: Vec<String>,
    /// What happened.
    pub report: Assessment,
    #[serde(skip)]
    pub(crate) flags: Flags,
}

/// Strategies side by side.
#[derive(Clone, Debug, Serialize)]
pub struct Comparison {
    /// The version of this report.
    pub version: u32,
    /// The strategies, the best first.
    pub runs: Vec<Run>,
    /// The best with an oracle for eviction, and with an infinite cache.
    pub bounds: Vec<Run>,
    /// If several machines meet the targets, the prices at which another would be the cheapest.
    pub flips: Vec<Flip>,
    /// What was chosen for the user, or left out.
    pub notes: Vec<String>,
    /// For the default set: what each step gained over the one before.
    pub findings: Vec<String>,
    #[serde(skip)]
    pub(crate) terms: Arc<Terms>,
}

/// Compares `variants`.
pub fn compare(variants: Vec<Variant>, reader: &dyn Reader) -> Result<Comparison, PlannerError> {
    rank(run_all(variants, reader)?, reader)
}

/// Compares the tiers, prefetch and the handoffs, on the chips that `base` describes.
pub fn compare_default(base: &Flags, reader: &dyn Reader) -> Result<Comparison, PlannerError> {
    let Ladder { one_pool, splits, mut notes } =
        Ladder::new(base, &reader.workload(base)?, reader)?;
    let handing = |flags: Flags, mode| (format!("split, {mode}"), flags.with("kv-transfer", mode));
    let (steps, ratios) = (one_pool.len(), splits.len());
    let pulls = splits.into_iter().map(|flags| handing(flags, "pull"));
    let mut runs = run_all(one_pool.into_iter().chain(pulls).collect(), reader)?;
    if let Some(pull) = runs.split_off(steps).into_iter().min_by(order) {
        let tried =
            if ratios > 1 { format!(", the best of {ratios} ratios") } else { String::new() };
        notes.push(format!("split pools have every tier, and are {}{tried}", pull.report.layout()));
        let others = ["push", "layerwise"].map(|mode| handing(pull.flags.clone(), mode));
        runs.push(pull);
        runs.extend(run_all(others.into(), reader)?);
    }
    let findings = runs.windows(2).map(|pair| display::finding(&pair[0], &pair[1])).collect();
    Ok(Comparison { notes, findings, ..rank(runs, reader)? })
}

/// Checks every variant before it runs any.
fn run_all(variants: Vec<Variant>, reader: &dyn Reader) -> Result<Vec<Run>, PlannerError> {
    let named = |name: &str, error| PlannerError::Invalid(format!("{name}: {error}"));
    for (name, flags) in &variants {
        let check = || reader.scenario(flags)?.deployment().and(reader.workload(flags)).map(drop);
        check().map_err(|error| named(name, error))?;
    }
    let run = |(name, flags): Variant| {
        let report = reader.scenario(&flags)?.run(&reader.workload(&flags)?, &mut ());
        let report = report.map_err(|error| named(&name, error))?;
        reader.progress(Some(&report));
        Ok(Run { name, rank: None, simulate_args: flags.words(), report, flags })
    };
    variants.into_par_iter().with_max_len(1).map(run).collect()
}

fn rank(mut runs: Vec<Run>, reader: &dyn Reader) -> Result<Comparison, PlannerError> {
    runs.sort_by(order);
    (1..).zip(&mut runs).for_each(|(rank, run)| run.rank = Some(rank));
    let best =
        runs.first().ok_or_else(|| PlannerError::Invalid("there is nothing to compare".into()))?;
    let scenario = reader.scenario(&best.flags)?;
    let load = (&reader.workload(&best.flags)?, best.report.as_ref());
    let bounds = variants::bounds(&best.flags, &scenario, load);
    let mut machines = Vec::new();
    for report in runs.iter().map(|run| &run.report).filter(|report| report.service.meets) {
        if machines.iter().all(|&(name, _)| name != report.hardware()) {
            machines.extend(report.cost.iter().map(|cost| (report.hardware(), cost)));
        }
    }
    Ok(Comparison {
        version: VERSION,
        bounds: run_all(bounds.into(), reader)?,
        flips: scenario.terms.flips(machines.into_iter()),
        notes: Vec::new(),
        findings: Vec::new(),
        terms: scenario.terms,
        runs,
    })
}

/// Those that meet the targets come first, the cheapest of them first. Then the share of requests on
/// target decides, in whole percent so that a stray request does not, and then the mean TTFT.
fn order(one: &Run, other: &Run) -> Ordering {
    let key = |Run { report, .. }: &Run| {
        let ttft = report.simulation.report.ttft_ms.map_or(f64::INFINITY, |ttft| ttft.mean);
        let percent = (100.0 * report.service.whole.on_target_share).round();
        let cost = if report.service.meets { report.usd_per_hour() } else { 0.0 };
        (!report.service.meets, [cost, -percent, ttft])
    };
    key(one).partial_cmp(&key(other)).expect("no figure is NaN")
}
