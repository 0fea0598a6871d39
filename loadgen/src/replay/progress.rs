//! How far a replay has come.

use std::time::Duration;

use crate::window::Window;

/// How far a run has come.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Progress {
    /// The requests of the workload, unless it loops.
    pub total: Option<u64>,
    /// How long it has run.
    pub elapsed: Duration,
    /// What is measured, as far as that is known.
    pub window: Window,
    /// Those that have ended, well or not.
    pub ended: u64,
    /// Those that have failed.
    pub failed: u64,
    /// Those that wait for their answer.
    pub in_flight: u64,
}
