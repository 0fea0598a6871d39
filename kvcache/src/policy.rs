//! The choices that a user can make about the cache.

/// Which cached block makes way. A sequence's tail always goes before its head, because a block is
/// of no use without those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
pub enum Eviction {
    /// The least recently used
    #[default]
    Lru,
    /// Blocks that were never reused go first, so that a scan cannot flush the others
    Frequency,
}

/// When a block is copied to the tiers below the device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
pub enum WritePolicy {
    /// To every tier, once its prompt or its answer is computed
    #[default]
    Through,
    /// To the next tier, just before it is evicted; the tiers' sizes add up
    Back,
    /// To every tier, once a second request has used it
    Reuse,
}

/// When a block in a lower tier is used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
pub enum LoadPolicy {
    /// While moving a block is measured to be quicker than computing it
    #[default]
    Cheaper,
    /// Whatever it costs
    Always,
}

/// All choices about the cache.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Policy {
    /// Which block makes way, in every tier.
    pub eviction: Eviction,
    /// When blocks are written to lower tiers.
    pub write: WritePolicy,
    /// When they are loaded from there.
    pub load: LoadPolicy,
    /// The share of a device pool that prefetches and their holds may take from requests.
    pub prefetch_budget: f64,
    /// The share of a pool that may be pinned.
    pub pin_budget: f64,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            eviction: Eviction::default(),
            write: WritePolicy::default(),
            load: LoadPolicy::default(),
            prefetch_budget: 0.5,
            pin_budget: 0.25,
        }
    }
}
