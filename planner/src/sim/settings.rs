//! What a user can choose about a simulation.

use terrace_loadgen::report::Targets;
use terrace_timing::cluster::Shortcuts;

use super::failures::Failures;

/// What a simulation needs beside its deployment and its load.
#[derive(Clone, Copy, Debug, Default)]
pub struct Settings {
    /// The latencies that a good request stays within.
    pub targets: Targets,
    /// The work that may be spared.
    pub shortcuts: Shortcuts,
}

/// What is supposed of a run, beyond its deployment.
#[derive(Clone, Debug, Default)]
pub struct WhatIf {
    /// Whether the cache knows the whole trace, and evicts the block that is needed last.
    pub oracle: bool,
    /// The hardware that is lost.
    pub failures: Failures,
}
