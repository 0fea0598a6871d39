//! Learns how long a rank's steps take, from the steps that it has run.
//!
//! Work is counted in *token times*: what one prompt token with no context takes. A step has a fixed
//! cost, which is mostly reading the weights, a cost for each token, and a cost for each key that a
//! token attends to. A Kalman filter tracks the logarithms of those costs, so none turns negative,
//! and a step corrects the costs that it says the most about.

use std::array::from_fn;
use std::ops::Range;
use std::time::Duration;

use terrace_kvcache::ComputeTime;

use crate::Batch;

/// A cost in token times: the first guess, the variance of its logarithm, and its bounds.
struct Prior(f64, f64, Range<f64>);

/// For a step, for a key that a prompt's token attends to, and for one that a decode attends to.
const PRIORS: [Prior; 3] = [
    Prior(10.0, 0.25, 1.0..512.0),
    Prior(1.0 / 4096.0, 1.0, 1e-6..0.1),
    Prior(1.0 / 4096.0, 1.0, 1e-6..0.1),
];
/// The variance of the logarithm of a step's time, when nothing has changed.
const NOISE: f64 = 0.02;
/// The variance that each step adds to the token time, which follows the machine's other load,
const SPEED_DRIFT: f64 = 2e-3;
/// and to the other costs, which follow only the model and its kernels.
const COST_DRIFT: f64 = 1e-4;

/// What a step computes.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct StepWork {
    tokens: f64,
    prompt_keys: f64,
    decode_keys: f64,
}

impl StepWork {
    /// `len` positions of one request, from `start` on.
    pub(super) fn chunk(start: usize, len: usize) -> Self {
        let (tokens, keys) = (len as f64, len as f64 * (start as f64 + len as f64 / 2.0));
        let (prompt_keys, decode_keys) = if len == 1 { (0.0, keys) } else { (keys, 0.0) };
        Self { tokens, prompt_keys, decode_keys }
    }

    pub(super) fn of(batch: &Batch) -> Self {
        let chunks = batch.chunks.iter().map(|chunk| Self::chunk(chunk.start, chunk.len));
        chunks.fold(Self::default(), |a, b| Self {
            tokens: a.tokens + b.tokens,
            prompt_keys: a.prompt_keys + b.prompt_keys,
            decode_keys: a.decode_keys + b.decode_keys,
        })
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Speed {
    /// The seconds of a token time, once a step has been timed.
    token_seconds: Option<f64>,
    /// As in [`PRIORS`].
    costs: [f64; 3],
    /// Of the logarithms of `token_seconds` and `costs`.
    covariance: [[f64; 4]; 4],
}

impl Speed {
    pub(super) fn new() -> Self {
        let variance = |i: usize| i.checked_sub(1).map_or(4.0, |cost| PRIORS[cost].1);
        Self {
            token_seconds: None,
            costs: PRIORS.map(|prior| prior.0),
            covariance: from_fn(|i| from_fn(|j| if i == j { variance(i) } else { 0.0 })),
        }
    }

    /// The token times in `time`, or `None` if no step has been timed.
    pub(super) fn within(&self, time: Duration) -> Option<f64> {
        Some(time.as_secs_f64() / self.token_seconds?)
    }

    /// What rows of this many tokens take, behind a `backlog` in token times.
    pub(super) fn compute_time(
        &self,
        size: usize,
        weight: f64,
        backlog: f64,
    ) -> Option<ComputeTime> {
        let (token, size) = (self.token_seconds?, size as f64);
        let row = token * size;
        Some(ComputeTime {
            row,
            context_row: row * size * self.costs[1],
            backlog: token * backlog,
            weight,
        })
    }

    /// The token times of a step with nothing in it.
    pub(super) fn fixed(&self) -> f64 {
        self.costs[0]
    }

    /// The token times that `work` adds to a step.
    pub(super) fn cost(&self, work: StepWork) -> f64 {
        work.tokens + self.costs[1] * work.prompt_keys + self.costs[2] * work.decode_keys
    }

    /// The positions of a prompt, from `start` on, that cost this much.
    pub(super) fn tokens_for(&self, cost: f64, start: usize) -> usize {
        let (key, cost) = (self.costs[1], cost.max(0.0));
        let first = 1.0 + key * start as f64;
        (2.0 * cost / (first + (first * first + 2.0 * key * cost).sqrt())) as usize
    }

    /// Notes that a step of `work` took this long.
    pub(super) fn note(&mut self, work: StepWork, took: Duration) {
        let (total, seconds) = (self.fixed() + self.cost(work), took.as_secs_f64());
        if took.is_zero() {
            return;
        }
        // The first step also touches memory for the first time, so it gives only a rough speed.
        let Some(token_seconds) = &mut self.token_seconds else {
            self.token_seconds = Some(seconds / total);
            return;
        };
        // Prompts are what is sized, and a simulation does not run each step that only decodes.
        if work.prompt_keys == 0.0 {
            return;
        }
        // A process that was suspended for a while must not unlearn everything.
        let error = (seconds / (total * *token_seconds)).ln().clamp(-1.0, 1.0);
        let [fixed, prompt_key, decode_key] = self.costs;
        let shares = [total, fixed, prompt_key * work.prompt_keys, decode_key * work.decode_keys]
            .map(|part| part / total);
        let dot = |row: [f64; 4]| row.iter().zip(shares).map(|(a, b)| a * b).sum::<f64>();
        let spread = self.covariance.map(dot);
        let variance = dot(spread) + NOISE;
        let factors = spread.map(|spread| (spread / variance * error).clamp(-1.0, 1.0).exp());
        *token_seconds *= factors[0];
        self.covariance =
            from_fn(|i| from_fn(|j| self.covariance[i][j] - spread[i] * spread[j] / variance));
        self.covariance[0][0] += SPEED_DRIFT;
        for (i, Prior(_, most_variance, bounds)) in (1..).zip(PRIORS) {
            self.costs[i - 1] = (self.costs[i - 1] * factors[i]).clamp(bounds.start, bounds.end);
            if self.covariance[i][i] < most_variance {
                self.covariance[i][i] += COST_DRIFT;
            }
        }
    }
}
