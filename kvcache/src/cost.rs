//! What it costs one rank to move a block or to compute it, learnt from what it has done.

use std::ops::Range;
use std::time::Duration;

use crate::{PerTier, Tier};

/// The weight that each new sample leaves to those before it.
const DECAY: f64 = 0.75;
/// A tier that failed a write is tried again after this long.
const RETRY: Duration = Duration::from_secs(10);
/// A slow tier is tried again once the rank has spent this many times as long on prompts as the last
/// copy took. So trials cost little, and one bad moment does not rule a tier out.
const TRIAL_SHARE: f64 = 50.0;

/// How long a rank takes to compute prompts, in seconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ComputeTime {
    /// For a row at the start of a prompt.
    pub row: f64,
    /// What each row before it adds to that.
    pub context_row: f64,
    /// For the prompts that it has begun.
    pub backlog: f64,
    /// How many times a second of computing counts against one of loading, for the requests that it delays.
    pub weight: f64,
}

impl ComputeTime {
    pub(crate) fn seconds(&self, rows: Range<usize>) -> f64 {
        let middle = (rows.start + rows.end) as f64 / 2.0;
        rows.len() as f64 * (self.row + self.context_row * middle)
    }
}

/// The copies in one direction between a rank and a tier. They run one after the other.
#[derive(Clone, Copy, Debug, Default)]
struct Link {
    /// A decaying mean in which a sample counts by its size, so one late block changes little.
    seconds: f64,
    blocks: f64,
    /// The rank's time on prompts until which that mean is believed.
    trusted_until: f64,
    /// The blocks of the copies that have not ended, and when the first of them began.
    queued: usize,
    since: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Load,
    Write,
}

#[derive(Debug, Default)]
pub(crate) struct Costs {
    expected: PerTier<Duration>,
    /// By [`Direction`].
    links: [PerTier<Link>; 2],
    write_failed: PerTier<Option<Duration>>,
    pub(crate) compute: Option<ComputeTime>,
    /// The seconds that the rank has spent on prompts.
    pub(crate) computed: f64,
}

impl Costs {
    /// `expected` is the time to load a block, until it is measured.
    pub(crate) fn new(expected: PerTier<Duration>) -> Self {
        Self { expected, ..Self::default() }
    }

    /// Notes that a copy was asked for.
    pub(crate) fn sent(&mut self, now: Duration, (way, tier): (Direction, Tier), blocks: usize) {
        let link = &mut self.links[way as usize][tier];
        link.since = if link.queued == 0 { now } else { link.since };
        link.queued += blocks;
    }

    /// Notes that it has ended, and how long it `took` unless it failed.
    pub(crate) fn ended(
        &mut self,
        now: Duration,
        (way, tier): (Direction, Tier),
        blocks: usize,
        took: Option<Duration>,
    ) {
        let link = &mut self.links[way as usize][tier];
        (link.queued, link.since) = (link.queued - blocks, now);
        match took.map(|took| took.as_secs_f64()) {
            Some(took) => {
                link.seconds = DECAY * link.seconds + took;
                link.blocks = DECAY * link.blocks + blocks as f64;
                link.trusted_until = self.computed + TRIAL_SHARE * took;
            }
            None if way == Direction::Write => self.write_failed[tier] = Some(now),
            None => {}
        }
    }

    /// The seconds to load a block.
    pub(crate) fn load_time(&self, tier: Tier) -> f64 {
        let expected = |tier: Tier| self.expected[tier].as_secs_f64();
        // A busy machine slows every copy, so it must not make an untried tier look better.
        let host = self.measured(Direction::Load, Tier::Host);
        let slowdown = host.map_or(1.0, |host| (host / expected(Tier::Host).max(1e-9)).max(1.0));
        self.measured(Direction::Load, tier).unwrap_or(expected(tier) * slowdown)
    }

    /// The lower tiers, cheapest first.
    pub(crate) fn order(&self) -> [Tier; 3] {
        let mut tiers = Tier::LOWER;
        tiers.sort_by(|&a, &b| self.load_time(a).total_cmp(&self.load_time(b)));
        tiers
    }

    /// The seconds for a block to decide by. Where nothing recent is known they are hopeful, so that
    /// the link gets its trial.
    pub(crate) fn block_time(&self, way: Direction, tier: Tier) -> f64 {
        let times = [Direction::Load, Direction::Write].map(|way| self.measured(way, tier));
        let best = times.into_iter().flatten().reduce(f64::min);
        let hoped = best.map_or(0.0, |best| best.min(self.expected[tier].as_secs_f64()));
        let is_recent = self.computed < self.links[way as usize][tier].trusted_until;
        times[way as usize].filter(|_| is_recent).unwrap_or(hoped)
    }

    /// The seconds until a copy of this many blocks would end, behind those that are under way.
    pub(crate) fn copy_time(
        &self,
        now: Duration,
        way: Direction,
        tier: Tier,
        blocks: usize,
    ) -> f64 {
        let (link, each) = (&self.links[way as usize][tier], self.block_time(way, tier));
        let busy = if link.queued > 0 { (now - link.since).as_secs_f64() } else { 0.0 };
        // A copy that is overdue is taken to need as long again.
        (link.queued as f64 * each - busy).abs() + blocks as f64 * each
    }

    /// The blocks that are being written to a tier.
    pub(crate) fn writing(&self, tier: Tier) -> usize {
        self.links[Direction::Write as usize][tier].queued
    }

    pub(crate) fn takes_writes(&self, now: Duration, tier: Tier) -> bool {
        self.write_failed[tier].is_none_or(|at| now >= at + RETRY)
    }

    fn measured(&self, way: Direction, tier: Tier) -> Option<f64> {
        let Link { seconds, blocks, .. } = self.links[way as usize][tier];
        (seconds > 0.0).then(|| seconds / blocks)
    }
}

#[cfg(test)]
mod tests {
    use super::Direction::Load;
    use super::*;

    const NOW: Duration = Duration::from_secs(100);

    fn costs() -> Costs {
        Costs::new(PerTier([0, 1, 2, 3].map(Duration::from_millis)))
    }

    /// Loads 10 blocks.
    fn load(costs: &mut Costs, tier: Tier, millis: u64) {
        costs.sent(NOW, (Load, tier), 10);
        costs.ended(NOW, (Load, tier), 10, Some(Duration::from_millis(millis)));
    }

    #[test]
    fn measurements_reorder_the_tiers() {
        let mut costs = costs();
        load(&mut costs, Tier::Host, 40);
        assert_eq!(costs.order(), Tier::LOWER, "nothing is known against the others yet");
        load(&mut costs, Tier::Remote, 10);
        assert_eq!(costs.order(), [Tier::Remote, Tier::Host, Tier::Disk]);
    }

    #[test]
    fn a_slow_tier_gets_another_trial_after_much_computing() {
        let mut costs = costs();
        load(&mut costs, Tier::Disk, 1000);
        costs.computed += 49.0;
        assert_eq!(costs.block_time(Load, Tier::Disk), 0.1);
        costs.computed += 2.0;
        assert_eq!(costs.block_time(Load, Tier::Disk), 0.003);
    }

    #[test]
    fn a_copy_waits_for_those_before_it() {
        let mut costs = costs();
        load(&mut costs, Tier::Host, 10_000);
        costs.sent(NOW, (Load, Tier::Host), 8);
        let time = |later| costs.copy_time(NOW + Duration::from_secs(later), Load, Tier::Host, 2);
        assert_eq!([time(0), time(5), time(108)], [10.0, 5.0, 102.0]);
    }
}
