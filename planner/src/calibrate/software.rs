//! Fits the factors of serving stacks to end-to-end rows.
//!
//! The log of each factor is a sum over levels, from a whole platform down to one machine running one
//! stack in one month. Every level is drawn towards zero, so a deployment that no row describes gets
//! what its nearest relatives share, and no more.

use std::collections::BTreeMap;

use terrace_timing::profile::{Adjustment, Traits};
use terrace_timing::{Part, Parts, Profile};

use super::digits::rounded;
use super::response::{Metric, Response};
use super::solve::{Observation, fill, solve};
use crate::validate::{Case, Row};

const PARTS: usize = Part::ALL.len();
/// The usual errors, as logs. The same set-up on another day moves about this much.
const TPOT_SCALE: f64 = 0.04;
const TTFT_SCALE: f64 = 0.15;
const THROUGHPUT_SCALE: f64 = 0.08;
/// A first token that may have been late for an unstated reason counts less and less beyond this.
const LATE: f64 = 0.3;

/// The machines that share an effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Scope {
    Platform,
    Generation,
    Machine,
}

impl Scope {
    fn of(self, profile: &Profile) -> &str {
        match self {
            Self::Platform => &profile.platform,
            Self::Generation => &profile.generation,
            Self::Machine => &profile.name,
        }
    }
}

/// Each level: its scope, the traits that it tells apart, and how far its factors usually are from 1
/// (as a log) for the parts on the device and for those on the host.
const LEVELS: [(Scope, &[&str], [f64; 2]); 13] = [
    (Scope::Platform, &[], [0.4, 1.0]),
    (Scope::Platform, &["stack"], [0.15, 0.7]),
    (Scope::Platform, &["pools"], [0.05, 1.0]),
    (Scope::Platform, &["stack", "pools"], [0.1, 0.7]),
    (Scope::Platform, &["layout"], [0.35, 0.6]),
    (Scope::Platform, &["stack", "layout", "pools"], [0.2, 0.45]),
    (Scope::Platform, &["stack", "family"], [0.2, 0.45]),
    (Scope::Platform, &["stack", "family", "pools", "month"], [0.15, 0.3]),
    (Scope::Generation, &[], [0.2, 0.2]),
    (Scope::Generation, &["weights"], [0.2, 0.15]),
    (Scope::Generation, &["stack", "family", "weights"], [0.2, 0.3]),
    (Scope::Machine, &["stack", "family", "weights", "pools"], [0.1, 0.3]),
    (Scope::Machine, &["stack", "family", "weights", "pools", "layout", "month"], [0.15, 0.3]),
];

/// How far a level may move the factor on a part. What all families of models share moves little, and
/// least where a table measures the part well: one model's rows cannot tell such parts apart, and
/// another model would inherit the mix-up. The rows stop at 8,192 tokens, so attention over prompts,
/// whose square grows far beyond them, always stays near its table.
fn spread(part: Part, level: usize) -> f64 {
    let (_, traits, [device, host]) = LEVELS[level];
    let (own, shared) = match part {
        _ if part >= Part::Host => return host,
        Part::PrefillAttention => (0.3, 0.12),
        Part::Weights | Part::Products | Part::CollectiveBytes => (1.0, 0.25),
        Part::Pointwise | Part::ExpertProducts => (1.5, 0.55),
        _ => (1.0, 0.4),
    };
    device * if traits.contains(&"family") { own } else { shared }
}

/// A level, the machines that it applies to, and the traits.
type Effect = (usize, String, Traits);

fn effects(profile: &Profile, traits: &Traits) -> impl Iterator<Item = Effect> {
    LEVELS.iter().enumerate().filter_map(move |(level, (scope, keys, _))| {
        let kept = |key, value: &Option<String>| value.clone().filter(|_| keys.contains(&key));
        let when = Traits {
            stack: kept("stack", &traits.stack),
            family: kept("family", &traits.family),
            weights: kept("weights", &traits.weights),
            pools: kept("pools", &traits.pools),
            layout: kept("layout", &traits.layout),
            month: kept("month", &traits.month),
        };
        // Without a month, the effect would apply to every month.
        let applies = when.month.is_some() || !keys.contains(&"month");
        applies.then(|| (level, scope.of(profile).to_owned(), when))
    })
}

/// One set-up with its rows. The factors of its case are those that the fit starts from.
pub(super) struct Run<'a> {
    pub(super) case: Case<'a>,
    pub(super) rows: Vec<&'a Row>,
    pub(super) response: Response,
}

struct Measurement<'a> {
    run: &'a Run<'a>,
    terms: Vec<(usize, usize)>,
    metric: Metric,
    log: f64,
    scale_and_weight: (f64, f64),
}

/// The factors of a case's first and last pool, when the fit adds these logs to them.
fn scaled(case: &Case, slots: &[f64]) -> [Parts; 2] {
    let pools = &case.deployment.pools;
    let of = |pool: usize| {
        let mut factors = pools[pool].factors;
        Part::ALL
            .iter()
            .zip(&slots[pool * PARTS..])
            .for_each(|(&part, log)| factors[part] *= log.exp());
        factors
    };
    let first = of(0);
    [first, if pools.len() > 1 { of(1) } else { first }]
}

impl Observation for Measurement<'_> {
    fn terms(&self) -> &[(usize, usize)] {
        &self.terms
    }

    fn error(&self, slots: &[f64]) -> f64 {
        let estimate = self.run.response.estimate(self.metric, &scaled(&self.run.case, slots));
        let error = estimate.map_or(0.0, |estimate| estimate.ln() - self.log);
        // Behind two pools, limits that no row states can make a first token late, but never early.
        let may_be_late = self.metric.is_ttft() && self.run.case.deployment.pools.len() > 1;
        if may_be_late && error < 0.0 { -LATE * (-error / LATE).ln_1p() } else { error }
    }

    fn scale_and_weight(&self) -> (f64, f64) {
        self.scale_and_weight
    }
}

/// The fitted effects.
#[derive(Debug, Default)]
pub(super) struct Fit {
    /// Where each effect's logs start.
    starts: BTreeMap<Effect, usize>,
    logs: Vec<f64>,
}

impl Fit {
    pub(super) fn new(runs: &[&Run]) -> Self {
        let (mut fit, mut spreads) = (Self::default(), Vec::new());
        for run in runs {
            let deployment = &run.case.deployment;
            for effect in
                deployment.pools.iter().flat_map(|pool| effects(deployment.profile, &pool.traits))
            {
                let level = effect.0;
                fit.starts.entry(effect).or_insert_with(|| {
                    spreads.extend(Part::ALL.map(|part| spread(part, level)));
                    spreads.len() - PARTS
                });
            }
        }
        let measurements: Vec<_> = runs.iter().flat_map(|run| fit.measurements(run)).collect();
        fit.logs = solve(&measurements, 2 * PARTS, &spreads);
        fit
    }

    /// `case` with the fitted factors on top of its own.
    pub(super) fn apply<'a>(&self, case: &Case<'a>) -> Case<'a> {
        let (mut slots, mut case) = ([0.0; 2 * PARTS], case.clone());
        fill(&mut slots, &self.terms(&case), &self.logs);
        let factors = scaled(&case, &slots);
        case.deployment
            .pools
            .iter_mut()
            .zip(factors)
            .for_each(|(pool, factors)| pool.factors = factors);
        case
    }

    /// The adjustments of `profile` with the fitted effects merged in.
    pub(super) fn adjustments(&self, profile: &Profile) -> Vec<Adjustment> {
        let mut merged = BTreeMap::<Traits, BTreeMap<Part, f64>>::new();
        let mut multiply = |when: &Traits, part, factor| {
            *merged.entry(when.clone()).or_default().entry(part).or_insert(1.0) *= factor;
        };
        for Adjustment { when, times } in &profile.software {
            times.iter().for_each(|(&part, &factor)| multiply(when, part, factor));
        }
        for ((level, machines, when), &start) in &self.starts {
            if LEVELS[*level].0.of(profile) == machines {
                Part::ALL
                    .iter()
                    .zip(&self.logs[start..])
                    .for_each(|(&part, log)| multiply(when, part, log.exp()));
            }
        }
        let adjustments = merged.into_iter().map(|(when, times)| {
            let telling = times.into_iter().filter(|(_, factor)| (factor - 1.0).abs() >= 0.01);
            Adjustment {
                when,
                times: telling.map(|(part, factor)| (part, rounded(factor.min(1e3)))).collect(),
            }
        });
        adjustments.filter(|adjustment| !adjustment.times.is_empty()).collect()
    }

    fn terms(&self, case: &Case) -> Vec<(usize, usize)> {
        let mut terms = Vec::new();
        for (index, pool) in case.deployment.pools.iter().enumerate() {
            for effect in effects(case.deployment.profile, &pool.traits) {
                let start = self.starts.get(&effect).into_iter();
                terms.extend(start.flat_map(|start| {
                    (0..PARTS).map(move |part| (index * PARTS + part, start + part))
                }));
            }
        }
        terms
    }

    /// Repeats of a run count as one measurement, their median.
    fn measurements<'a>(&self, run: &'a Run) -> Vec<Measurement<'a>> {
        let median = |metric: Metric| {
            let mut values: Vec<_> =
                run.rows.iter().filter_map(|row| metric.of(&row.measured)).collect();
            values.sort_by(f64::total_cmp);
            Some((metric, values.get(values.len() / 2)?.ln()))
        };
        let weight = match run.rows.iter().map(|row| row.grade.as_str()).min() {
            Some("A") => 1.0,
            Some("B") => 0.6,
            _ => 0.3,
        };
        let pace = [Metric::TpotMean, Metric::TpotMedian]
            .into_iter()
            .find_map(median)
            .map(|m| (m, TPOT_SCALE));
        let pace = pace.or(median(Metric::Throughput).map(|measured| (measured, THROUGHPUT_SCALE)));
        let first = [Metric::TtftMean, Metric::TtftMedian]
            .into_iter()
            .filter_map(median)
            .map(|m| (m, TTFT_SCALE));
        let measurement = |((metric, log), scale)| Measurement {
            run,
            terms: self.terms(&run.case),
            metric,
            log,
            scale_and_weight: (scale, weight),
        };
        pace.into_iter().chain(first).map(measurement).collect()
    }
}
