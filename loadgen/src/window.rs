//! The part of a run that is measured.

use std::time::Duration;

/// From when until when requests are measured, counted from the start of the run.
///
/// A request is measured if it is sent in the window, and is then followed to its end. Nothing is
/// sent after the window.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Window {
    /// When it opens. [`Duration::MAX`] while that is not known.
    pub start: Duration,
    /// When it closes. [`Duration::MAX`] if the run ends with its trace.
    pub end: Duration,
}

impl Default for Window {
    /// All of a run.
    fn default() -> Self {
        Self { start: Duration::ZERO, end: Duration::MAX }
    }
}

impl Window {
    /// One that opens at `start`, for `duration` or else for good.
    pub fn new(start: Duration, duration: Option<Duration>) -> Self {
        Self { start, end: start.saturating_add(duration.unwrap_or(Duration::MAX)) }
    }

    /// Whether `at` lies in it.
    pub fn contains(&self, at: Duration) -> bool {
        (self.start..self.end).contains(&at)
    }

    /// The share of the time `from` one moment `to` another that lies in it.
    pub fn share_of(&self, from: Duration, to: Duration) -> f64 {
        if to <= from {
            return f64::from(self.contains(from));
        }
        to.min(self.end).saturating_sub(from.max(self.start)).div_duration_f64(to - from)
    }
}
