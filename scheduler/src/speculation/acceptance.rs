//! How often recent guesses were right.

/// A prior counts as this many guesses.
const PRIOR_WEIGHT: f64 = 4.0;

/// Counts in which older guesses weigh less.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Acceptance {
    right: f64,
    all: f64,
}

impl Acceptance {
    /// Counts guesses, and lets the earlier ones fade so that about `memory` calls count.
    pub(super) fn note(&mut self, right: usize, all: usize, memory: f64) {
        let kept = 1.0 - memory.recip();
        self.right = kept * self.right + right as f64;
        self.all = kept * self.all + all as f64;
    }

    /// The chance that the next guess is right, which is `prior` before any was made.
    pub(super) fn chance(&self, prior: f64) -> f64 {
        (self.right + PRIOR_WEIGHT * prior) / (self.all + PRIOR_WEIGHT)
    }
}
