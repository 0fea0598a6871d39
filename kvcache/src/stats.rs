//! What the cache has done so far.

use std::time::Duration;

use crate::PerTier;

/// The finished transfers of one kind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// Blocks that arrived.
    pub blocks: u64,
    /// The time that the copies took.
    pub time: Duration,
    /// Transfers that did not bring all their blocks.
    pub failures: u64,
}

/// The counters of one tier, over all ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TierStats {
    /// Copies from it to a device.
    pub loaded: Traffic,
    /// Copies to it.
    pub stored: Traffic,
    /// How long requests that could have started waited for its blocks.
    pub stalled: Duration,
    /// Blocks prefetched from it that a request then used.
    pub prefetch_used: u64,
    /// Those that left the device unused.
    pub prefetch_wasted: u64,
}

/// The counters of the whole cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CacheStats {
    /// By tier.
    pub tiers: PerTier<TierStats>,
    /// Blocks that decode workers received.
    pub handoff: Traffic,
}
