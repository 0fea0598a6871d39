//! Simulates a row's closed loop, with shortcuts where it has millions of tokens.

use rand::{Rng, SeedableRng};
use terrace_loadgen::load::Load;
use terrace_loadgen::report::Outcome;
use terrace_traces::Trace;

use super::case::MAX_DRIFT;
use super::{Case, Effort, Figures};
use crate::PlannerError;
use crate::sim::{FinishedStep, Observer, Settings, Shortcuts, simulate};

/// Beyond this many requests fewer waves are run, and those in the middle stand for the rest.
const FULL_RUN: usize = 640;
/// Mirroring leaves at least this many users, so that the load on a rank stays smooth.
const FEWEST_MIRRORED: usize = 256;
/// Split pools stride once a run has more output tokens than this,
const EXACT_TOKENS: usize = 1 << 18;
/// by at most this share of an answer.
const STRIDE_SHARE: usize = 64;

/// The part of a real run that is simulated.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sample {
    pub(crate) users: usize,
    /// The requests that are simulated, and those of these users in the real run.
    requests: (usize, usize),
    /// The waves that feel the opening burst. A prefill pool is still busy with it in the second.
    opening: usize,
    shortcuts: Shortcuts,
}

impl Sample {
    /// How many real requests a simulated one stands for. Those of the opening, and those of the last
    /// wave, which drains, stand only for themselves.
    fn weight(&self, request: usize) -> f64 {
        let ((run, real), first) = (self.requests, self.opening * self.users);
        let ends = first + self.users;
        let in_middle = run > ends && (first..run - self.users).contains(&request);
        if in_middle { (real - ends) as f64 / (run - ends) as f64 } else { 1.0 }
    }
}

/// Keeps the outcomes, and passes the rest on.
struct Outcomes<'a>(Vec<Outcome>, &'a mut dyn Observer);

impl Observer for Outcomes<'_> {
    fn entered(&mut self, request: usize) {
        self.1.entered(request);
    }

    fn first_token(&mut self, request: usize) {
        self.1.first_token(request);
    }

    fn ended(&mut self, outcome: &Outcome) {
        self.0.push(outcome.clone());
    }

    fn step(&mut self, step: &FinishedStep) {
        self.1.step(step);
    }
}

impl Case<'_> {
    pub(crate) fn sample(&self) -> Sample {
        let pools = &self.deployment.pools;
        let mut shortcuts = Shortcuts::default();
        if self.effort == Effort::Quick {
            let divides = |&n: &usize| {
                pools.iter().all(|pool| (pool.workers.len() * pool.layout.dp).is_multiple_of(n))
            };
            // The ranks of one pool wait for each other's prompts, which mirrors of them would not.
            let most = if pools.len() > 1 || self.requests == self.users {
                self.users / FEWEST_MIRRORED
            } else {
                1
            };
            shortcuts.mirror = (1..=most).rfind(divides).unwrap_or(1);
        }
        let (users, real) =
            (self.users / shortcuts.mirror, (self.requests / shortcuts.mirror).max(1));
        let (mut run, opening) = (real, pools.len());
        if self.effort == Effort::Quick {
            run = real.min(users * (FULL_RUN / users).max(opening + 2));
            let stride =
                (run * self.nominal.1 / EXACT_TOKENS * 4).min(self.nominal.1 / STRIDE_SHARE);
            shortcuts.stride = if pools.len() > 1 { stride.max(1) as u32 } else { 1 };
        }
        Sample { users, requests: (run, real), opening, shortcuts }
    }

    pub(crate) fn run(&self, observer: &mut dyn Observer) -> Result<Figures, String> {
        let sample = self.sample();
        let mut outcomes = Outcomes(Vec::new(), observer);
        let mut run = || -> Result<_, PlannerError> {
            let load = Load { concurrency: Some(sample.users), ..Load::default() };
            let workload = load.workload(Trace::from_lengths(self.lengths(&sample))?)?;
            let settings = Settings { shortcuts: sample.shortcuts, ..Settings::default() };
            simulate(&self.deployment, &workload, &settings, &mut outcomes)
        };
        let report = run().map_err(|error| error.to_string())?.report;
        match report.error_examples.into_values().next() {
            Some(refusal) => Err(refusal),
            None => Ok(self.figures(&sample, &outcomes.0, report.duration_s)),
        }
    }

    /// The length of each prompt and answer.
    fn lengths(&self, sample: &Sample) -> Vec<(u32, u32)> {
        let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(0);
        let (middle, half) = ((1.0 + self.shortest) / 2.0, (1.0 - self.shortest) / 2.0);
        let mut draw = |nominal: usize, spread: f64| {
            (nominal as f64 * (middle + spread * half * random.random_range(-1.0..=1.0)))
                .round()
                .max(1.0)
        };
        // Users drift apart with each wave, so the first makes up for the waves that are left out.
        let left_out = (sample.requests.1 - sample.requests.0) as f64 / sample.users as f64;
        let drift = (1.0 + left_out / 2.0).sqrt().min(MAX_DRIFT);
        let block = self.deployment.options.block_size as f64;
        let least_left = self.deployment.pools[0].groups.least_computed() as f64;
        let request = |index: usize| {
            let mut prompt = draw(self.nominal.0, 1.0);
            // These stacks hand over a whole prompt, where this scheduler recomputes its last block.
            if self.deployment.pools.len() > 1 && prompt > block {
                prompt = ((prompt - least_left) / block).round() * block + least_left;
            }
            (
                prompt as u32,
                draw(self.nominal.1, if index < sample.users { drift } else { 1.0 }) as u32,
            )
        };
        (0..sample.requests.0).map(request).collect()
    }

    fn figures(&self, sample: &Sample, outcomes: &[Outcome], duration_s: f64) -> Figures {
        let weight = |outcome: &Outcome| sample.weight(outcome.request);
        let statistics = |time: fn(&Outcome) -> Option<std::time::Duration>| {
            let times = outcomes
                .iter()
                .filter_map(|one| Some((1e3 * time(one)?.as_secs_f64(), weight(one))));
            mean_and_median(times.collect())
        };
        let tpot = statistics(Outcome::tpot);
        // A stride keeps a handed-over request waiting for half of it, and a real stack does not.
        let waited =
            tpot.map_or(0.0, |(mean, _)| mean * f64::from(sample.shortcuts.stride - 1) / 2.0);
        let ttft = statistics(Outcome::ttft)
            .map(|both| <[f64; 2]>::from(both).map(|ms| (ms - waited).max(ms / 2.0)));
        let tokens: f64 =
            outcomes.iter().map(|one| weight(one) * f64::from(one.output_tokens)).sum();
        let unsimulated: f64 =
            outcomes.iter().map(|one| (weight(one) - 1.0) * one.e2e().as_secs_f64()).sum();
        let chips = self.deployment.chips() as f64 / sample.shortcuts.mirror as f64;
        Figures {
            ttft_ms: ttft.map(|[mean, _]| mean),
            ttft_p50_ms: ttft.map(|[_, median]| median),
            tpot_ms: tpot.map(|(mean, _)| mean),
            tpot_p50_ms: tpot.map(|(_, median)| median),
            out_tok_s_chip: Some(tokens / (duration_s + unsimulated / sample.users as f64) / chips),
        }
    }
}

/// Of values with their weights.
fn mean_and_median(mut values: Vec<(f64, f64)>) -> Option<(f64, f64)> {
    values.sort_by(|a, b| a.0.total_cmp(&b.0));
    let total: f64 = values.iter().map(|(_, weight)| weight).sum();
    let mut below = 0.0;
    let &(median, _) = values.iter().find(|(_, weight)| {
        below += weight;
        below >= total / 2.0
    })?;
    Some((values.iter().map(|(value, weight)| value * weight).sum::<f64>() / total, median))
}
