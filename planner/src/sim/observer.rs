//! How a caller watches a simulation as it runs.

use std::ops::ControlFlow;
use std::time::Duration;

use terrace_loadgen::report::Outcome;
use terrace_scheduler::Scheduler;
use terrace_timing::cluster::{Cluster, FinishedStep};

/// Is told of a simulation as it goes. Requests are positions in the trace; `()` ignores all.
pub trait Observer {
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
