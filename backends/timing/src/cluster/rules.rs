//! The settings that all workers of a cluster share.

use std::time::Duration;

use terrace_scheduler::Handoff;

/// Ways to do less work. The default one changes times only by rounding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shortcuts {
    /// Runs equal decode steps as one, until there is news for their worker.
    pub coast: bool,
    /// Runs at least this many as one, news or not, as multi-step scheduling would.
    pub stride: u32,
    /// Runs one in this many ranks of each pool, and takes the others to do as those do. It must
    /// divide the ranks of each pool, and the driver offers the same share of the load.
    pub mirror: usize,
}

impl Default for Shortcuts {
    fn default() -> Self {
        Self { coast: true, stride: 1, mirror: 1 }
    }
}

/// What all workers go by.
#[derive(Clone, Copy, Debug)]
pub(super) struct Rules {
    pub(super) shortcuts: Shortcuts,
    /// The most tokens of a prompt that a handoff leaves to the decode worker.
    pub(super) handoff_remainder: usize,
    pub(super) layers: usize,
    pub(super) vocab: usize,
    pub(super) handoff: Handoff,
    pub(super) gather: Duration,
    pub(super) compile: Option<Duration>,
    /// The tokens that a decode step yields.
    pub(super) yield_per_step: f64,
}
