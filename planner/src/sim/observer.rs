//! How a caller watches a simulation as it runs.

use std::ops::ControlFlow;
use std::time::Duration;

use terrace_loadgen::report::Outcome;
use terrace_loadgen::window::Window;
use terrace_scheduler::Scheduler;
use terrace_timing::cluster::{Cluster, FinishedStep};

/// Is told of a simulation as it goes. Requests are known by their numbers; `()` ignores all.
pub trait Observer {
    /// The measured window has opened. Without a warm-up that is the first thing to happen.
    fn opened(&mut self, _window: Window) {}

    /// Whether the run is to end now, with a report of what has been measured.
    fn is_interrupted(&self) -> bool {
        false
    }

    /// A request has reached the scheduler.
    fn entered(&mut self, _request: usize) {}

    /// It has had its first token.
    fn first_token(&mut self, _request: usize) {}

    /// It has ended, well or not.
    fn ended(&mut self, _outcome: &Outcome) {}

    /// A step has ended. Its tokens are reported after this.
    fn step(&mut self, _step: &FinishedStep) {}

    /// All that was due at `now` has been done. A break ends the run with
    /// [`Stopped`](crate::PlannerError::Stopped).
    fn moment(&mut self, _now: Duration, _core: &Scheduler, _cluster: &Cluster) -> ControlFlow<()> {
        ControlFlow::Continue(())
    }
}

impl Observer for () {}
