//! How a simulated run's figures would change with the factors, without running it again.
//!
//! In a closed loop on one pool the order of the steps hardly depends on how long they take, so each
//! figure is a weighted sum of step times. With two pools it also matters which of them is the
//! bottleneck, which a second run with slower prefill shows. The fit moves on this estimate and
//! simulates again; no error that it reports comes from here.

use std::collections::BTreeMap;

use terrace_timing::{Part, Parts, StepModel};

use crate::sim::{FinishedStep, Observer};
use crate::validate::{Case, Figures};

/// How much slower the prefill pool is in the second run.
const PROBE: f64 = 1.15;

/// A figure that can be fitted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Metric {
    TtftMean,
    TtftMedian,
    TpotMean,
    TpotMedian,
    Throughput,
}

impl Metric {
    pub(super) const ALL: [Self; 5] =
        [Self::TtftMean, Self::TtftMedian, Self::TpotMean, Self::TpotMedian, Self::Throughput];

    pub(super) fn is_ttft(self) -> bool {
        matches!(self, Self::TtftMean | Self::TtftMedian)
    }

    pub(super) fn of(self, figures: &Figures) -> Option<f64> {
        match self {
            Self::TtftMean => figures.ttft_ms,
            Self::TtftMedian => figures.ttft_p50_ms,
            Self::TpotMean => figures.tpot_ms,
            Self::TpotMedian => figures.tpot_p50_ms,
            Self::Throughput => figures.out_tok_s_chip,
        }
    }
}

/// Ways to weigh a step: by the requests that it keeps waiting, by those of them that came after the
/// opening burst, by the requests that it decodes, or all alike.
#[derive(Clone, Copy)]
enum By {
    Waiting,
    WaitingLater,
    Decoding,
    Time,
}

/// Steps of one pool with about as many prompt tokens.
#[derive(Clone, Copy, Debug, Default)]
struct Class {
    /// Summed while recording, and then those of a mean step.
    parts: Parts,
    /// For each way to weigh, in seconds at first and then as shares of all classes.
    weights: [f64; 4],
    /// Summed while recording, and then those of a mean step.
    seconds: f64,
    steps: f64,
}

/// Sorts the steps of a run into classes.
#[derive(Default)]
struct Recorder {
    classes: BTreeMap<(usize, u32), Class>,
    users: usize,
    last_pool: usize,
    waiting: [f64; 2],
}

impl Recorder {
    fn count(&mut self, request: usize, change: f64) {
        self.waiting[0] += change;
        self.waiting[1] += change * f64::from(request >= self.users);
    }
}

impl Observer for Recorder {
    fn entered(&mut self, request: usize) {
        self.count(request, 1.0);
    }

    fn first_token(&mut self, request: usize) {
        self.count(request, -1.0);
    }

    fn step(&mut self, step: &FinishedStep) {
        let size = (step.prefill_tokens + 1).ilog2() / 2;
        let class = self.classes.entry((step.pool, size)).or_default();
        let seconds = step.duration.as_secs_f64();
        let [waiting, later] = self.waiting.map(|waiting| waiting * f64::from(step.pool == 0));
        let decoding = step.decoding as f64 * f64::from(step.pool == self.last_pool);
        // The opening burst counts a little, for a run that has nothing else.
        let weights = [waiting, later + 1e-6 * waiting, decoding, 1.0];
        class.weights.iter_mut().zip(weights).for_each(|(sum, weight)| *sum += weight * seconds);
        class.parts += step.parts * f64::from(step.repeats);
        class.steps += f64::from(step.repeats);
    }
}

/// A run, and how it responds.
#[derive(Clone, Debug)]
pub(super) struct Response {
    figures: Figures,
    /// Each class with the pool that it ran in.
    classes: Vec<(usize, Class)>,
    /// For each metric, the power of the prefill pool's slowdown by which it grows.
    elasticity: Option<[f64; 5]>,
    prompt: f64,
    /// The class of the steps that only decode.
    pace: Option<usize>,
    front_end: f64,
}

impl Response {
    pub(super) fn measure(case: &Case) -> Result<Self, String> {
        let pools = &case.deployment.pools;
        let mut recorder = Recorder {
            users: case.sample().users,
            last_pool: pools.len() - 1,
            ..Recorder::default()
        };
        let figures = case.run(&mut recorder)?;
        let pace = recorder.classes.keys().position(|&key| key == (pools.len() - 1, 0));
        let mut classes: Vec<_> =
            recorder.classes.into_iter().map(|((pool, _), class)| (pool, class)).collect();
        let totals =
            [0, 1, 2, 3].map(|by| classes.iter().map(|(_, class)| class.weights[by]).sum::<f64>());
        for (pool, class) in &mut classes {
            class.parts = class.parts * class.steps.recip();
            class.seconds = class.parts.seconds(&pools[*pool].factors);
            class
                .weights
                .iter_mut()
                .zip(totals)
                .for_each(|(weight, total)| *weight /= total.max(1e-30));
        }
        let prompt = case.mean_prompt();
        let mut response =
            Self { figures, classes, elasticity: None, prompt, pace, front_end: 0.0 };
        response.front_end =
            response.front_end(&[pools[0].factors, pools[pools.len() - 1].factors]);
        if pools.len() > 1 {
            response.elasticity = Some(response.probe(case)?);
        }
        Ok(response)
    }

    fn probe(&self, case: &Case) -> Result<[f64; 5], String> {
        let mut slower = case.clone();
        let factors = &mut slower.deployment.pools[0].factors;
        Part::ALL
            .iter()
            .filter(|&&part| part < Part::Request)
            .for_each(|&part| factors[part] *= PROBE);
        let probed = slower.run(&mut ())?;
        Ok(Metric::ALL.map(|metric| {
            let (outside, range) = match metric {
                Metric::TtftMean | Metric::TtftMedian => (self.front_end, (0.0, 5.0)),
                _ => (0.0, (-1.0, 0.0)),
            };
            let ratio = metric.of(&probed).zip(metric.of(&self.figures));
            let ratio = ratio
                .map_or(1.0, |(new, old)| (new - outside).max(1e-3) / (old - outside).max(1e-3));
            (ratio.ln() / PROBE.ln()).clamp(range.0, range.1)
        }))
    }

    /// The estimate of `metric` under the factors of the first pool and of the last.
    pub(super) fn estimate(&self, metric: Metric, factors: &[Parts; 2]) -> Option<f64> {
        let simulated = metric.of(&self.figures)?;
        let slowdown = |by: By| {
            let classes = self.classes.iter().filter(|(_, class)| class.weights[by as usize] > 0.0);
            let shares = classes.map(|(pool, class)| {
                class.weights[by as usize] * class.parts.seconds(&factors[*pool]) / class.seconds
            });
            Some(shares.sum::<f64>()).filter(|&sum| sum > 0.0).unwrap_or(1.0)
        };
        let waiting = if metric == Metric::TtftMean { By::Waiting } else { By::WaitingLater };
        let power = if metric == Metric::Throughput { -1.0 } else { 1.0 };
        let change = match (self.elasticity.map(|all| all[metric as usize]), metric) {
            // Slowing both pools alike slows everything alike, so the two powers have a known sum.
            (Some(own), _) => {
                slowdown(waiting).powf(own) * slowdown(By::Decoding).powf(power - own)
            }
            (None, Metric::TtftMean | Metric::TtftMedian) => slowdown(waiting),
            (None, Metric::TpotMean | Metric::TpotMedian) => slowdown(By::Decoding),
            (None, Metric::Throughput) => slowdown(By::Time).recip(),
        };
        Some(match metric {
            Metric::TtftMean | Metric::TtftMedian => {
                self.front_end(factors)
                    + (simulated - self.front_end).max(0.05 * simulated) * change
            }
            _ => simulated * change,
        })
    }

    /// The milliseconds that a request spends outside the scheduler.
    fn front_end(&self, factors: &[Parts; 2]) -> f64 {
        let pace = self.pace.map_or(0.0, |class| self.classes[class].1.parts.seconds(&factors[1]));
        1e3 * StepModel::front_end_parts(self.prompt, pace).seconds(&factors[1])
    }
}
