//! Searches for the cheapest deployment that meets a goal.
//!
//! Analysis orders the candidates and rules some out. Every figure of the answer is simulated.

mod candidate;
mod checks;
mod display;
pub(crate) mod estimate;
mod question;
mod search;
pub(crate) mod space;

use std::sync::Arc;

use rayon::prelude::*;
use serde::Serialize;
use terrace_loadgen::workload::Workload;

pub use checks::{Headroom, Robustness};
use estimate::Demand;
use search::Search;
use space::Space;

pub use self::candidate::PlanCandidate;
pub use self::question::{Pooling, Question};
use crate::PlannerError;
use crate::assess::Goal;
use crate::cost::{Flip, Terms};
use crate::flags::{Flags, Reader};

const VERSION: u32 = 1;
/// By default each machine's search simulates about this many requests, in no fewer runs and no
/// more than these. Guesses are close for requests of one length, which therefore need less.
const EFFORT: usize = 1_500_000;
const UNIFORM_EFFORT: usize = 300_000;
const SIMULATIONS: (usize, usize) = (16, 600);

/// The search on one machine.
#[derive(Clone, Debug, Serialize)]
pub struct Machine {
    /// Its name.
    pub hardware: String,
    /// Its cheapest deployment that meets the goal.
    pub best: Option<PlanCandidate>,
    /// If it has none, the one that came nearest.
    pub nearest_miss: Option<PlanCandidate>,
    /// If it has neither, why nothing could run.
    pub refusal: Option<String>,
    /// The combinations of layouts, formats, batch limits and tiers.
    pub combinations: usize,
    /// Those that do not fit, or miss a target even when idle.
    pub ruled_out: usize,
    /// The deployments that were simulated.
    pub simulated: usize,
    /// Whether every cheaper deployment was simulated or ruled out.
    pub exhaustive: bool,
    /// Those that were simulated to their end.
    #[serde(skip)]
    pub(crate) finished: Vec<PlanCandidate>,
}

/// The answer.
#[derive(Clone, Debug, Serialize)]
pub struct Plan {
    /// The version of this report.
    pub version: u32,
    /// The cheapest deployment that was found to meet the goal.
    pub best: Option<PlanCandidate>,
    /// Those that meet it and that no cheaper one beats in strain, from `best` on.
    pub frontier: Vec<PlanCandidate>,
    /// If there is no `best`, the deployment with the least strain.
    pub nearest_miss: Option<PlanCandidate>,
    /// The load at which `best` gives way.
    pub headroom: Option<Headroom>,
    /// Whether `best` survives the model's error, if that is known.
    pub robustness: Option<Robustness>,
    /// Each machine by itself.
    pub machines: Vec<Machine>,
    /// The prices at which another machine would win.
    pub flips: Vec<Flip>,
    /// What to know before acting on `best`.
    pub cautions: Vec<String>,
    #[serde(skip)]
    pub(crate) goal: Goal,
    #[serde(skip)]
    pub(crate) terms: Arc<Terms>,
}

/// Answers `question` for `workload`, which is what its flags describe.
pub fn plan(
    question: &Question,
    workload: &Workload,
    reader: &dyn Reader,
) -> Result<Plan, PlannerError> {
    let invalid = |cause: &str| PlannerError::Invalid(cause.into());
    let flags = with_block_size(question.flags.clone(), workload);
    let list = flags.get("hardware").ok_or_else(|| invalid("pass --hardware, as gb300,tpuv7"))?;
    let on = |hardware: &str| flags.clone().with("hardware", hardware.trim());
    let bases: Vec<_> = list.split(',').map(on).collect();
    let first = reader.scenario(&bases[0].clone().without(&Flags::SPLIT))?;
    if !first.goal.is_set() {
        return Err(invalid("a plan needs a target: pass --ttft-ms, --tpot-ms or both"));
    }
    let demand = Demand::new(workload, first.goal);
    let spaces = bases.into_iter().map(|base| Space::new(base, question, &demand, reader));
    let spaces: Vec<_> = spaces.collect::<Result<_, _>>()?;
    let names: Vec<_> = spaces.iter().map(|space| &space.scenario.profile.name).collect();
    if let Some(at) = (1..names.len()).find(|&at| names[..at].contains(&names[at])) {
        return Err(invalid(&format!("--hardware has two profiles named {}", names[at])));
    }
    let effort = if demand.is_uniform { UNIFORM_EFFORT } else { EFFORT };
    let usual = (effort / workload.usual_requests()).clamp(SIMULATIONS.0, SIMULATIONS.1);
    let budget = question.simulations.unwrap_or(usual);
    let searches = spaces.into_par_iter().map(|space| Search::run(space, workload, reader, budget));
    let searches: Vec<_> = searches.collect::<Result<_, _>>()?;

    let machines: Vec<_> = searches.iter().map(|search| Machine::new(search, question)).collect();
    if let [first, ..] = &machines[..]
        && let Some(refusal) = first.refusal.as_ref()
        && machines.iter().all(|machine| machine.refusal.is_some())
    {
        return Err(invalid(&format!("nothing can run on {}: {refusal}", first.hardware)));
    }
    let bests = searches.iter().filter_map(|search| Some((search, search.best()?)));
    let winner = bests.min_by(|a, b| a.1.1.usd_per_hour().total_cmp(&b.1.1.usd_per_hour()));
    let best =
        winner.map(|(search, (at, report))| PlanCandidate::new(&search.trials[&at].flags, report));
    let (headroom, robustness) = rayon::join(
        || best.as_ref().map(|best| checks::headroom(&best.flags, workload, reader)),
        || winner.map(|(search, best)| checks::robustness(search, best, workload, reader)),
    );
    let misses = machines.iter().filter(|_| best.is_none()).flat_map(|m| &m.nearest_miss);
    let costs = machines.iter().flat_map(|machine| &machine.best);
    Ok(Plan {
        version: VERSION,
        frontier: frontier(best.iter().chain(machines.iter().flat_map(|m| &m.finished))),
        nearest_miss: nearest(misses),
        headroom: headroom.transpose()?,
        robustness: robustness.transpose()?.flatten(),
        flips: first
            .terms
            .flips(costs.filter_map(|c| Some((&*c.hardware, c.report.cost.as_ref()?)))),
        cautions: best.iter().flat_map(|best| checks::cautions(best, &flags, workload)).collect(),
        goal: first.goal,
        terms: first.terms,
        best,
        machines,
    })
}

impl Machine {
    fn new(search: &Search, question: &Question) -> Self {
        let trials = search.trials.values();
        let finished: Vec<_> = trials
            .filter_map(|trial| Some(PlanCandidate::new(&trial.flags, trial.assessment()?)))
            .collect();
        let best =
            search.best().map(|(at, report)| PlanCandidate::new(&search.trials[&at].flags, report));
        let combinations = search.space.families().count();
        let refusal = || {
            let cause = search.refusal().map_or(String::new(), |cause| format!("; {cause}"));
            format!("no layout was found that runs on {} chips or fewer{cause}", question.max_chips)
        };
        Self {
            hardware: search.space.scenario.profile.name.clone(),
            nearest_miss: nearest(finished.iter().filter(|_| best.is_none())),
            refusal: finished.is_empty().then(refusal),
            combinations,
            ruled_out: combinations - search.open.len(),
            simulated: search.trials.len(),
            exhaustive: search.exhaustive,
            best,
            finished,
        }
    }
}

fn nearest<'a>(misses: impl Iterator<Item = &'a PlanCandidate>) -> Option<PlanCandidate> {
    misses.min_by(|one, other| one.strain().total_cmp(&other.strain())).cloned()
}

/// Of those that meet the goal, each that has less strain than all that cost no more.
pub(crate) fn frontier<'a>(choices: impl Iterator<Item = &'a PlanCandidate>) -> Vec<PlanCandidate> {
    let mut met: Vec<_> = choices.filter(|choice| choice.report.service.meets).collect();
    met.sort_by(|a, b| {
        a.usd_per_hour.total_cmp(&b.usd_per_hour).then(a.strain().total_cmp(&b.strain()))
    });
    met.dedup_by(|later, kept| later.strain() >= kept.strain());
    met.into_iter().cloned().collect()
}

/// A simulation's time goes with its number of blocks, and long prompts lose little by large ones.
fn with_block_size(flags: Flags, workload: &Workload) -> Flags {
    let (trace, requests) = (workload.trace(), workload.trace().requests());
    let mean =
        requests.iter().map(|r| u64::from(r.input_tokens)).sum::<u64>() / requests.len() as u64;
    let size = (mean / 32).min(trace.block_size().map_or(u64::MAX, u64::from)).clamp(16, 256);
    if flags.has("block-size") { flags } else { flags.with("block-size", 1 << size.ilog2()) }
}
