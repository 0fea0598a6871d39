//! Tells the cache what computing a prefix would cost a rank now, to weigh against loading it.
//!
//! A prompt stalls the requests that decode, and those then keep their blocks for longer. So on a
//! rank that decodes, the time of computing counts for more the busier it is with prompts, and the
//! more requests wait.

use std::time::Duration;

use terrace_kvcache::Cache;

use super::Rank;
use super::speed::StepWork;
use crate::Role;

/// The share of a rank's time that goes to prompts is a mean over about this many seconds.
const MEMORY_S: f64 = 30.0;
/// That time is divided by this power of the share that is left. In a queue with one server the power
/// is 2, and here 4 simulated best.
const CROWDING_POWER: i32 = 4;
/// The most by which the time of computing is multiplied.
const MAX_WEIGHT: f64 = 4.0;

/// The share of recent time that a rank has spent on prompts.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct PromptShare {
    share: f64,
    at: Duration,
}

impl PromptShare {
    /// Notes a step with a prompt, which has just ended.
    pub(super) fn note(&mut self, took: Duration, now: Duration) {
        let share = self.at(now) - (-took.as_secs_f64() / MEMORY_S).exp_m1();
        *self = Self { share, at: now };
    }

    fn at(&self, now: Duration) -> f64 {
        self.share * (-(now - self.at).as_secs_f64() / MEMORY_S).exp()
    }
}

impl Rank {
    pub(super) fn update_compute_time(&self, cache: &mut Cache, now: Duration) {
        let prompts = self.running.iter().filter(|seq| seq.remaining() > 1);
        let work = prompts.map(|seq| StepWork::chunk(seq.scheduled(), seq.remaining()));
        let backlog = work.map(|work| self.speed.cost(work)).sum();
        let crowding = (1.0 - self.prompt_share.at(now)).powi(-CROWDING_POWER);
        let weight = match self.role {
            Role::Prefill => 1.0,
            _ => (crowding + self.waiting.len() as f64).min(MAX_WEIGHT),
        };
        if let Some(time) = self.speed.compute_time(self.limits.block_size, weight, backlog) {
            cache.set_compute_time(self.id, time);
        }
    }
}
