//! Seeded arrival times at a mean rate.

use std::time::Duration;

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use rand_distr::{Distribution, Gamma};

use crate::{Invalid, MAX_SPAN};

/// An endless series of arrival times, starting at zero, whose gaps are gamma distributed.
#[derive(Debug, Clone)]
pub struct Arrivals {
    mean_gap_s: f64,
    /// Gaps as multiples of the mean. `None` spaces arrivals evenly.
    spread: Option<Gamma<f64>>,
    rng: ChaCha8Rng,
    next_s: f64,
}

impl Arrivals {
    /// `rate` arrivals a second. `burstiness` is the gamma shape, as in vLLM's benchmark: 1 is a
    /// Poisson process, less is burstier, and infinity is evenly spaced.
    pub fn new(rate: f64, burstiness: f64, seed: u64) -> Result<Self, Invalid> {
        let rate = Invalid::unless_in("--rate", rate, 1e-6..=1e9)?;
        let shape = Invalid::unless_in("--burstiness", burstiness, 0.001..=f64::INFINITY)?;
        let spread = (shape < 1e12)
            .then(|| Gamma::new(shape, 1.0 / shape).expect("the shape is positive and finite"));
        let rng = ChaCha8Rng::seed_from_u64(seed);
        Ok(Self { mean_gap_s: 1.0 / rate, spread, rng, next_s: 0.0 })
    }

    /// The arrivals of conversations that together keep the rate, given their mean length.
    pub fn of_conversations(self, mean_turns: f64) -> Self {
        Self { mean_gap_s: self.mean_gap_s * mean_turns.max(1.0), ..self }
    }

    /// The next arrival time.
    pub fn draw(&mut self) -> Duration {
        let arrival = Duration::from_secs_f64(self.next_s.min(MAX_SPAN.as_secs_f64()));
        let gap = self.spread.map_or(1.0, |spread| spread.sample(&mut self.rng));
        self.next_s += gap * self.mean_gap_s;
        arrival
    }
}
