//! What it costs one rank to move a block or to compute it, learnt from what it has done.

use std::time::Duration;

use crate::{PerTier, Tier};

/// The weight that each new sample leaves to those before it.
const DECAY: f64 = 0.75;
/// A tier that proved slow or failed is tried again after this long.
const RETRY: Duration = Duration::from_secs(10);

/// A decaying mean in which a sample counts by its size, so one late block changes little.
#[derive(Clone, Copy, Debug, Default)]
struct Rate {
    seconds: f64,
    blocks: f64,
    at: Duration,
}

impl Rate {
    fn note(&mut self, now: Duration, took: Duration, blocks: f64) {
        let (seconds, blocks) =
            (DECAY * self.seconds + took.as_secs_f64(), DECAY * self.blocks + blocks);
        *self = Self { seconds, blocks, at: now };
    }

    fn seconds_a_block(&self) -> Option<f64> {
        (self.seconds > 0.0 && self.blocks > 0.0).then(|| self.seconds / self.blocks)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Costs {
    expected: PerTier<Duration>,
    load: PerTier<Rate>,
    write: PerTier<Rate>,
    write_failed: PerTier<Option<Duration>>,
    compute: Rate,
}

impl Costs {
    /// `expected` is the time to load a block, until it is measured.
    pub(crate) fn new(expected: PerTier<Duration>) -> Self {
        Self { expected, ..Self::default() }
    }

    pub(crate) fn note_load(&mut self, now: Duration, tier: Tier, took: Duration, blocks: usize) {
        self.load[tier].note(now, took, blocks as f64);
    }

    pub(crate) fn note_write(&mut self, now: Duration, tier: Tier, took: Duration, blocks: usize) {
        self.write[tier].note(now, took, blocks as f64);
    }

    pub(crate) fn note_failed_write(&mut self, now: Duration, tier: Tier) {
        self.write_failed[tier] = Some(now);
    }

    pub(crate) fn note_compute(&mut self, now: Duration, took: Duration, blocks: f64) {
        self.compute.note(now, took, blocks);
    }

    /// The seconds to load a block.
    pub(crate) fn load_time(&self, tier: Tier) -> f64 {
        let expected = |tier: Tier| self.expected[tier].as_secs_f64();
        // A busy machine slows every copy, so it must not make an untried tier look better.
        let host = self.load[Tier::Host].seconds_a_block();
        let slowdown = host.map_or(1.0, |host| (host / expected(Tier::Host).max(1e-9)).max(1.0));
        self.load[tier].seconds_a_block().unwrap_or(expected(tier) * slowdown)
    }

    /// The lower tiers, cheapest first.
    pub(crate) fn order(&self) -> [Tier; 3] {
        let mut tiers = Tier::LOWER;
        tiers.sort_by(|&a, &b| self.load_time(a).total_cmp(&self.load_time(b)));
        tiers
    }

    /// Whether to load from a tier, if each row that it saves takes this many blocks.
    pub(crate) fn load_pays(&self, now: Duration, tier: Tier, blocks_per_row: f64) -> bool {
        !self.slower_than_computing(now, &self.load[tier], blocks_per_row)
    }

    /// A write pins its source, so one that is slower than computing would throttle the device.
    pub(crate) fn write_pays(&self, now: Duration, tier: Tier, blocks_per_row: f64) -> bool {
        !self.slower_than_computing(now, &self.write[tier], blocks_per_row)
    }

    pub(crate) fn takes_writes(&self, now: Duration, tier: Tier) -> bool {
        self.write_failed[tier].is_none_or(|at| now >= at + RETRY)
    }

    fn slower_than_computing(&self, now: Duration, copy: &Rate, blocks: f64) -> bool {
        let times = copy.seconds_a_block().zip(self.compute.seconds_a_block());
        now < copy.at + RETRY && times.is_some_and(|(copy, compute)| copy * blocks > compute)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Duration = Duration::from_secs(100);

    fn costs() -> Costs {
        Costs::new(PerTier([0, 1, 2, 3].map(Duration::from_millis)))
    }

    #[test]
    fn measurements_reorder_the_tiers() {
        let mut costs = costs();
        costs.note_load(NOW, Tier::Host, Duration::from_millis(40), 10);
        assert_eq!(costs.order(), Tier::LOWER, "nothing is known against the others yet");
        costs.note_load(NOW, Tier::Remote, Duration::from_millis(10), 10);
        assert_eq!(costs.order(), [Tier::Remote, Tier::Host, Tier::Disk]);
    }

    #[test]
    fn a_tier_that_is_slower_than_computing_is_left_alone_for_a_while() {
        let mut costs = costs();
        costs.note_compute(NOW, Duration::from_millis(50), 10.0);
        costs.note_load(NOW, Tier::Host, Duration::from_millis(40), 10);
        costs.note_load(NOW, Tier::Disk, Duration::from_millis(60), 10);
        assert!(costs.load_pays(NOW, Tier::Host, 1.0) && !costs.load_pays(NOW, Tier::Disk, 1.0));
        assert!(!costs.load_pays(NOW, Tier::Host, 2.0), "a checkpoint for too few rows");
        assert!(costs.load_pays(NOW + RETRY, Tier::Disk, 1.0));
    }
}
