//! How far to trust a choice: what it has to spare for more load and for the error of the model.

use serde::Serialize;
use terrace_loadgen::workload::Workload;

use super::candidate::PlanCandidate;
use super::search::{Point, Search};
use crate::PlannerError;
use crate::assess::Assessment;
use crate::flags::{Flags, Reader};
use crate::words::number;

/// The multiples of the load that are tried until one fails, and how often that gap is halved.
const LOADS: [f64; 9] = [1.1, 1.25, 1.5, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0];
const HALVINGS: usize = 2;
/// Past twice the load, no more requests than this are tried.
const MOST_REQUESTS: f64 = 200_000.0;
/// The multiples of a choice's workers that are tried until they survive the error.
const SIZES: [f64; 6] = [1.1, 1.25, 1.5, 1.75, 2.0, 3.0];
/// A load that lasts fewer mean latencies than this has not settled.
const SETTLED: f64 = 5.0;

/// The load at which a choice stops meeting the targets.
#[derive(Clone, Debug, Serialize)]
pub struct Headroom {
    /// The highest multiple of the load at which it met them.
    pub holds_at: f64,
    /// The lowest at which it did not, if one was found.
    pub fails_at: Option<f64>,
    /// The `--scale` that gives `holds_at`.
    pub holds_scale: f64,
    /// The one that gives `fails_at`.
    pub fails_scale: Option<f64>,
}

/// A choice on a machine that is slower than predicted by the calibration's held-out error.
#[derive(Clone, Debug, Serialize)]
pub struct Robustness {
    /// Every step is this much longer.
    pub tpot_error: f64,
    /// TTFT is at least this much longer: its target is tightened by what the steps do not add.
    pub ttft_error: f64,
    /// Whether the choice still meets the targets.
    pub survives: bool,
    /// The choice under those errors.
    pub slowed: PlanCandidate,
    /// If it does not survive: the first larger size that does.
    pub safe: Option<PlanCandidate>,
}

/// What the figures of `best` do not show. `asked` are the flags of the question.
pub(super) fn cautions(best: &PlanCandidate, asked: &Flags, workload: &Workload) -> Vec<String> {
    let chosen: Vec<_> = ["quant", "kv-cache-dtype"]
        .into_iter()
        .filter(|name| best.flags.has(name) && !asked.has(name))
        .collect();
    let narrowed = (!chosen.is_empty()).then(|| {
        let flags = chosen.join(" and --");
        format!("the search lowered the precision; check the quality, or pass --{flags}")
    });
    let e2e_s = best.report.simulation.report.e2e_ms.map_or(0.0, |e2e| e2e.mean / 1e3);
    let last_s = best.report.history.samples.last().map_or(0.0, |last| last.due_s);
    let short = (workload.users().is_none() && !workload.has_window() && last_s < SETTLED * e2e_s).then(|| {
        format!(
            "all requests arrive within {} s and one takes {} s, so a lasting load may need more; \
             plan on more requests",
            number(last_s),
            number(e2e_s)
        )
    });
    narrowed.into_iter().chain(short).collect()
}

/// Adds conversations, as growth does. A faster clock would shorten the run and spare the cache.
pub(super) fn headroom(
    flags: &Flags,
    workload: &Workload,
    reader: &dyn Reader,
) -> Result<Headroom, PlannerError> {
    let given = flags.get("scale").and_then(|text| text.parse().ok()).unwrap_or(1.0);
    let most = (MOST_REQUESTS / workload.usual_requests() as f64).max(2.0);
    let (mut holds_scale, mut fails_scale, mut halvings) = (given, None, 0..HALVINGS);
    let mut larger = LOADS.into_iter().take_while(|&factor| factor <= most);
    while let Some(scale) = match fails_scale {
        None => larger.next().map(|factor| factor * given),
        Some(fails_scale) => halvings.next().map(|_| (holds_scale + fails_scale) / 2.0),
    } {
        let scale: f64 = format!("{scale:.2e}").parse().expect("a number was just written");
        let flags = flags.clone().with("scale", scale);
        // Only its size can be refused, as the same flags have been read at a smaller scale.
        let Ok(workload) = reader.workload(&flags) else { break };
        match passes(&flags, &workload, reader)? {
            Some(_) => holds_scale = scale,
            None => fails_scale = Some(scale),
        }
    }
    let fails_at = fails_scale.map(|scale| scale / given);
    Ok(Headroom { holds_at: holds_scale / given, fails_at, holds_scale, fails_scale })
}

/// `None` if the error of the machine's calibration is not known.
pub(super) fn robustness(
    search: &Search,
    (best, assessment): (Point, &Assessment),
    workload: &Workload,
    reader: &dyn Reader,
) -> Result<Option<Robustness>, PlannerError> {
    let errors = assessment.simulation.trust.held_out;
    let Some(tpot_error) = errors.and_then(|errors| errors.tpot_error) else { return Ok(None) };
    let ttft_error = errors.and_then(|errors| errors.ttft_error).unwrap_or(0.0).max(tpot_error);
    let scenario = &search.space.scenario;
    let slowed = |(family, counts): Point| {
        let slowdown = format!("{:.3}", (scenario.slowdown * (1.0 + tpot_error)).min(100.0));
        let flags = search.space.flags(family, counts).with("slowdown", slowdown);
        let ttft_ms =
            scenario.goal.targets.ttft_ms.map(|ms| ms * (1.0 + tpot_error) / (1.0 + ttft_error));
        ttft_ms
            .into_iter()
            .fold(flags, |flags, ms| flags.with("ttft-ms", (10.0 * ms).ceil() / 10.0))
    };
    let run = reader.scenario(&slowed(best))?.run(workload, &mut ())?;
    reader.progress(Some(&run));
    let (survives, mut safe) = (run.service.meets, None);
    let mut larger: Vec<_> = SIZES.iter().filter_map(|&f| search.resized(best, f)).collect();
    larger.dedup();
    for flags in larger.into_iter().filter(|_| !survives).map(slowed) {
        safe = passes(&flags, workload, reader)?.map(|run| PlanCandidate::new(&flags, &run));
        if safe.is_some() {
            break;
        }
    }
    let slowed = PlanCandidate::new(&slowed(best), &run);
    Ok(Some(Robustness { tpot_error, ttft_error, survives, slowed, safe }))
}

fn passes(
    flags: &Flags,
    workload: &Workload,
    reader: &dyn Reader,
) -> Result<Option<Assessment>, PlannerError> {
    let attempt = reader.scenario(flags)?.attempt(workload, true, &mut ())?;
    reader.progress(attempt.assessment.as_ref());
    Ok(attempt.assessment.filter(|assessment| assessment.service.meets))
}
