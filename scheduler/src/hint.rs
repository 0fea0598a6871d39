//! A request to move a chain of blocks between tiers, and why one may be refused.

use std::time::Duration;

use terrace_kvcache::Quota;

/// The most hints that may be in progress.
pub(crate) const MAX_HINTS: usize = 4096;

/// What to do with a chain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hint {
    /// Bring it to the device, and hold it there for this long.
    Prefetch(Duration),
    /// Move it from the device to the nearest tier.
    Demote,
    /// Keep it cached for this long, in the host pool if there is one. No time ends its pin.
    Pin(Duration, Quota),
}

/// Identifies a hint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct HintId(pub(crate) u64);

/// Why a hint was not accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum HintRefusal {
    /// Too many are in progress.
    #[error("{MAX_HINTS} hints are in progress already")]
    TooMany,
    /// Demoting would only lose the blocks.
    #[error("there is no tier to demote to (see --kv-host, --kv-disk and --kv-peer)")]
    NoLowerTier,
}
