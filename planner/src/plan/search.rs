//! Finds the cheapest deployment on one machine, in few simulations.
//!
//! Once a deployment passes, another family is worth one question: does it pass with the most
//! workers that cost less? Mostly it does not, and that run stops early. As soon as the simulations
//! that are left suffice for every cheaper deployment that analysis allows, all of those are run,
//! and the answer is that of brute force. The number of threads changes nothing.

use std::collections::{BTreeMap, BTreeSet};

use rayon::prelude::*;
use terrace_loadgen::workload::Workload;

use super::space::{Counts, DECODE, Family, PREFILL, SEQS, Space, TIERS};
use crate::PlannerError;
use crate::assess::{Assessment, Attempt};
use crate::flags::{Flags, Reader};

/// Each family that was tried makes the guesses of its kind count as this much dearer.
const DOUBT: f64 = 1.12;
/// A run that missed is worth varying if it got through this share of the requests.
const NEARLY: f64 = 0.5;
/// A variation is passed over if it is guessed to need this many times the devices.
const HOPELESS: f64 = 1.4;
/// A pool that fails grows by this much.
const GROWTH: f64 = 1.4;
/// A pool is sized to within one worker, or one in this many.
const RESOLUTION: usize = 40;
/// The runs of a sweep that start together.
const BATCH: usize = 8;
/// The sizes, as multiples of the best, that show what more or less money buys.
const NEARBY: [f64; 4] = [0.75, 1.25, 1.5, 2.0];

pub(super) type Point = (Family, Counts);

/// What came of simulating a point. It has no attempt if it could not run.
#[derive(Debug)]
pub(super) struct Trial {
    pub(super) flags: Flags,
    attempt: Result<Attempt, String>,
}

impl Trial {
    /// Its report, if it ran to its end.
    pub(super) fn assessment(&self) -> Option<&Assessment> {
        self.attempt.as_ref().ok()?.assessment.as_ref()
    }

    pub(super) fn passed(&self) -> bool {
        self.assessment().is_some_and(|assessment| assessment.service.meets)
    }

    /// The pool that should grow.
    fn blamed(&self, counts: Counts) -> usize {
        let for_prompts = |a: &Attempt| a.misses[0] >= a.misses[1] && !a.decode_queues;
        usize::from(counts[0] == 0 || !self.attempt.as_ref().is_ok_and(for_prompts))
    }
}

pub(super) struct Search<'a> {
    pub(super) space: Space,
    workload: &'a Workload,
    reader: &'a dyn Reader,
    pub(super) trials: BTreeMap<Point, Trial>,
    /// The families that analysis allows.
    pub(super) open: Vec<Family>,
    visited: BTreeSet<Family>,
    /// Whether every cheaper deployment was simulated or ruled out.
    pub(super) exhaustive: bool,
}

impl<'a> Search<'a> {
    /// Starts no further family once about `budget` simulations have run.
    pub(super) fn run(
        space: Space,
        workload: &'a Workload,
        reader: &'a dyn Reader,
        budget: usize,
    ) -> Result<Self, PlannerError> {
        let open = space.families().filter(|&f| space.floor(f).is_some_and(|floor| floor <= 1.0));
        let (open, trials, visited) = (open.collect(), BTreeMap::new(), BTreeSet::new());
        let mut search = Self { space, workload, reader, trials, open, visited, exhaustive: false };
        loop {
            let left = budget.saturating_sub(search.trials.len());
            let cheaper: Vec<_> = search.untried().take(left + 1).collect();
            if cheaper.len() <= left {
                search.sweep(cheaper)?;
                break;
            }
            let families = search.next_families();
            if left == 0 || families.is_empty() {
                break;
            }
            let trials = families.par_iter().map(|&family| search.descend(family));
            let trials: Vec<_> = trials.collect::<Result<_, _>>()?;
            search.trials.extend(trials.into_iter().flatten());
        }
        let has_time = search.trials.len() < budget;
        let points = match search.best() {
            Some((best, _)) => search.nearby(best, has_time),
            None => search.near_misses(),
        };
        search.run_all(&points, false)?;
        Ok(search)
    }

    /// The cheapest that passed; of equals, the one with most to spare.
    pub(super) fn best(&self) -> Option<(Point, &Assessment)> {
        let passed = self.trials.iter().filter(|(_, trial)| trial.passed());
        let passed = passed.filter_map(|(&point, trial)| Some((point, trial.assessment()?)));
        let key =
            |assessment: &Assessment| [assessment.usd_per_hour(), assessment.service.whole.strain];
        passed.min_by(|a, b| key(a.1).partial_cmp(&key(b.1)).expect("neither is NaN"))
    }

    /// Why no deployment could even be run, if that is known.
    pub(super) fn refusal(&self) -> Option<&String> {
        let errors = self.trials.values().filter_map(|trial| trial.attempt.as_ref().err());
        errors.chain(&self.space.refusal).next()
    }

    /// `counts` grown or shrunk by `factor`, as far as the flags allow.
    pub(super) fn resized(&self, (family, counts): Point, factor: f64) -> Option<Point> {
        let (ranges, round) =
            (self.space.ranges(family), if factor > 1.0 { f64::ceil } else { f64::floor });
        let resized = [0, 1].map(|pool| {
            let count = round(counts[pool] as f64 * factor) as usize;
            count.clamp(*ranges[pool].start(), *ranges[pool].end())
        });
        self.space.usd(family, resized).filter(|_| resized != counts).map(|_| (family, resized))
    }

    fn ceiling(&self) -> f64 {
        self.best().map_or(f64::INFINITY, |(_, best)| best.usd_per_hour())
    }

    fn is_below(&self, family: Family, counts: Counts, ceiling: f64) -> bool {
        self.space.usd(family, counts).is_some_and(|usd| usd < ceiling)
    }

    /// The points that could still be the answer.
    fn untried(&self) -> impl Iterator<Item = Point> {
        let ceiling = self.ceiling();
        let points = self.open.iter().flat_map(move |&family| {
            let [prefill, decode] = self.space.ranges(family);
            let (fewest, fits) =
                (*decode.start(), move |c: Counts| self.is_below(family, c, ceiling));
            let prefill = prefill.take_while(move |&p| fits([p, fewest]));
            let rows = prefill.map(move |p| decode.clone().map(move |d| [p, d]));
            rows.flat_map(move |row| row.take_while(move |&c| fits(c))).map(move |c| (family, c))
        });
        points.filter(|at| self.space.is_possible(at.0, at.1) && !self.trials.contains_key(at))
    }

    fn sweep(&mut self, mut points: Vec<Point>) -> Result<(), PlannerError> {
        let usd = |&(family, counts): &Point| self.space.usd(family, counts).unwrap_or(f64::MAX);
        points.sort_by(|one, other| usd(one).total_cmp(&usd(other)));
        for batch in points.chunks(BATCH) {
            if !self.is_below(batch[0].0, batch[0].1, self.ceiling()) {
                break;
            }
            self.run_all(batch, true)?;
        }
        self.exhaustive = true;
        Ok(())
    }

    /// Two families: the layouts that look best of those not tried, and a variation.
    fn next_families(&mut self) -> Vec<Family> {
        let mut families = Vec::new();
        for wants_neighbour in [false, true] {
            let neighbour = || self.promising().find_map(|family| self.neighbour(family));
            let next = wants_neighbour.then(neighbour).flatten().or_else(|| self.new_layout());
            let next = next.or_else(neighbour);
            self.visited.extend(next);
            families.extend(next);
        }
        families
    }

    fn new_layout(&self) -> Option<Family> {
        let tried: BTreeSet<_> = self.visited.iter().map(|f| (f[PREFILL], f[DECODE])).collect();
        let score = |family: Family| {
            let alike =
                self.visited.iter().filter(|&&f| self.space.kind(f) == self.space.kind(family));
            let layouts: BTreeSet<_> = alike.map(|f| (f[PREFILL], f[DECODE])).collect();
            self.space.guessed_devices(family) * DOUBT.powi(layouts.len() as i32)
        };
        let fresh =
            self.open.iter().filter(|f| f[TIERS] == 0 && !tried.contains(&(f[PREFILL], f[DECODE])));
        least(fresh.copied(), score)
    }

    /// The trials that ran and the share of the requests that each got through, the largest first.
    fn by_progress(&self) -> Vec<(Point, f64)> {
        let attempts = self.trials.iter();
        let mut attempts: Vec<_> =
            attempts.filter_map(|(&at, t)| Some((at, t.attempt.as_ref().ok()?.progress))).collect();
        attempts.sort_by(|one, other| other.1.total_cmp(&one.1));
        attempts
    }

    /// The family of the best, and then those that nearly passed for less.
    fn promising(&self) -> impl Iterator<Item = Family> {
        let ceiling = self.ceiling();
        let near = self.by_progress().into_iter().take_while(|&(_, progress)| progress >= NEARLY);
        let near = near.map(|(at, _)| at).filter(move |at| self.is_below(at.0, at.1, ceiling));
        self.best().map(|(at, _)| at).into_iter().chain(near).map(|(family, _)| family)
    }

    /// The guess for a family, corrected by how far off that for the best was, if they are alike.
    fn wanted(&self, family: Family) -> [f64; 2] {
        let guess = self.space.guess(family);
        let alike = self.best().filter(|(at, _)| self.space.kind(at.0) == self.space.kind(family));
        alike.map_or(guess, |((best, counts), _)| {
            let own = self.space.guess(best);
            [0, 1].map(|pool| guess[pool] * counts[pool] as f64 / own[pool].max(1.0))
        })
    }

    /// The most promising family that differs from `best` in one choice.
    fn neighbour(&self, best: Family) -> Option<Family> {
        let is_near =
            |f: &Family| f.iter().zip(best).filter(|(own, other)| *own != other).count() == 1;
        let near = self.open.iter().copied().filter(|f| is_near(f) && !self.visited.contains(f));
        let guess = |family| self.space.guessed_devices(family);
        least(near.filter(|&family| guess(family) < HOPELESS * guess(best)), guess)
    }

    /// Looks for a size of `family` that passes and is cheaper than the best, and then shrinks it.
    fn descend(&self, family: Family) -> Result<Vec<(Point, Trial)>, PlannerError> {
        let (ceiling, mut trials) = (self.ceiling(), Vec::new());
        let mut fewest = self.space.ranges(family).map(|range| *range.start());
        let (mut wanted, mut passing) = (self.wanted(family), None);
        // `None` if it passes, or else the pool to blame.
        let mut fails = |counts: Counts| -> Result<Option<usize>, PlannerError> {
            if !self.space.is_possible(family, counts) {
                return Ok(Some(usize::from(counts[0] == 0)));
            }
            let trial = self.trial((family, counts), true)?;
            let blamed = (!trial.passed()).then(|| trial.blamed(counts));
            trials.push(((family, counts), trial));
            Ok(blamed)
        };
        for _ in 0..if ceiling.is_finite() { 3 } else { 7 } {
            let Some(counts) = self.fill(family, fewest, wanted, ceiling) else { break };
            let Some(pool) = fails(counts)? else {
                passing = Some(counts);
                break;
            };
            (fewest[pool], wanted[pool]) = (counts[pool] + 1, counts[pool] as f64 * GROWTH);
        }
        let Some(mut counts) = passing else { return Ok(trials) };
        for pool in [0, 1] {
            let mut step = counts[pool].div_ceil(10);
            while counts[pool] - fewest[pool] > counts[pool] / RESOLUTION {
                let mut fewer = counts;
                fewer[pool] -= step.min((counts[pool] - fewest[pool]).div_ceil(2));
                match fails(fewer)? {
                    None => (counts, step) = (fewer, 2 * step),
                    Some(_) => fewest[pool] = fewer[pool] + 1,
                }
            }
        }
        Ok(trials)
    }

    /// Pools in the ratio of `wanted`: as large as stays below a ceiling, or else as `wanted` is.
    fn fill(
        &self,
        family: Family,
        fewest: Counts,
        wanted: [f64; 2],
        ceiling: f64,
    ) -> Option<Counts> {
        let ranges = self.space.ranges(family);
        let fits = |counts: &Counts| {
            [0, 1].iter().all(|&pool| ranges[pool].contains(&counts[pool]))
                && self.is_below(family, *counts, ceiling)
        };
        let grown = |counts: &Counts| {
            let lack = |pool: usize| wanted[pool] / counts[pool].max(1) as f64;
            let pools = if lack(0) > lack(1) { [0, 1] } else { [1, 0] };
            let pools = pools.into_iter().filter(|&pool| ceiling.is_finite() || lack(pool) > 1.0);
            pools.map(|pool| [counts[0] + 1 - pool, counts[1] + pool]).find(fits)
        };
        std::iter::successors(Some(fewest).filter(fits), grown).last()
    }

    /// Other sizes of the best, and if there is time, one more worker in either pool.
    fn nearby(&self, best: Point, has_time: bool) -> Vec<Point> {
        let ((family, [prefill, decode]), ranges) = (best, self.space.ranges(best.0));
        let next = [[prefill + 1, decode], [prefill, decode + 1]].into_iter().filter(|&counts| {
            let is_allowed = [0, 1].iter().all(|&pool| ranges[pool].contains(&counts[pool]));
            has_time && is_allowed && self.space.usd(family, counts).is_some()
        });
        let sizes = NEARBY.iter().filter_map(|&factor| self.resized(best, factor));
        sizes.chain(next.map(|counts| (family, counts))).collect()
    }

    /// The runs that got farthest, and the family that is quickest when idle, with workers to spare.
    fn near_misses(&self) -> Vec<Point> {
        let plain =
            self.space.families().filter(|&f| f[SEQS] == 0 && self.space.floor(f).is_some());
        let quickest = least(plain, |family| self.space.floor(family).unwrap_or(f64::MAX));
        let roomy = quickest.and_then(|family| {
            let fewest = self.space.ranges(family).map(|range| *range.start());
            let most = self.workload.usual_requests().min(64) as f64;
            let wanted = self.space.guess(family).map(|count| (2.0 * count).min(most));
            Some((family, self.fill(family, fewest, wanted, f64::INFINITY)?))
        });
        self.by_progress().into_iter().map(|(at, _)| at).take(2).chain(roomy).collect()
    }

    fn run_all(&mut self, points: &[Point], may_give_up: bool) -> Result<(), PlannerError> {
        let is_new = |at: &&Point| self.trials.get(at).and_then(Trial::assessment).is_none();
        let points: BTreeSet<_> = points.iter().filter(is_new).copied().collect();
        let trials = points.into_par_iter().map(|at| Ok((at, self.trial(at, may_give_up)?)));
        let trials: Vec<_> = trials.collect::<Result<_, PlannerError>>()?;
        self.trials.extend(trials);
        Ok(())
    }

    fn trial(&self, (family, counts): Point, may_give_up: bool) -> Result<Trial, PlannerError> {
        let flags = self.space.flags(family, counts);
        let attempt =
            match self.reader.scenario(&flags)?.attempt(self.workload, may_give_up, &mut ()) {
                Err(error @ (PlannerError::Timing(_) | PlannerError::Failures(_))) => {
                    Err(error.to_string())
                }
                attempt => Ok(attempt?),
            };
        let trial = Trial { flags, attempt };
        self.reader.progress(trial.assessment());
        Ok(trial)
    }
}

/// The first of the families with the lowest score.
fn least(families: impl Iterator<Item = Family>, score: impl Fn(Family) -> f64) -> Option<Family> {
    let scored = families.map(|family| (score(family), family));
    scored.min_by(|one, other| one.0.total_cmp(&other.0)).map(|(_, family)| family)
}
