//! How far a replay has come.

/// How far a run has come.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Progress {
    /// The requests of the workload.
    pub total: u64,
    /// Those that have ended, well or not.
    pub ended: u64,
    /// Those that have failed.
    pub failed: u64,
    /// Those that wait for their answer.
    pub in_flight: u64,
}

impl Progress {
    pub(super) fn end(&mut self, failed: bool) {
        self.in_flight -= 1;
        self.ended += 1;
        self.failed += u64::from(failed);
    }
}
