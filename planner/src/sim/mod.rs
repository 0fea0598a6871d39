//! Drives the server's own scheduler in virtual time, on a modelled cluster.

mod clients;
mod failures;
mod future;
mod names;
mod report;
mod trust;

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use terrace_kvcache::Oracle;
use terrace_loadgen::load::Workload;
use terrace_loadgen::report::{Outcome, Targets};
use terrace_scheduler::{Command, Scheduler};
use terrace_timing::Deployment;
use terrace_timing::cluster::Cluster;
pub use terrace_timing::cluster::{Shortcuts, Step};

use clients::Clients;
use failures::Outages;
pub use failures::{Failures, Loss, Unit};
use future::Future;
pub use report::{Breakdown, Described, PoolReport, Simulation, TierReport};
pub use trust::Trust;

use crate::PlannerError;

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

/// Is told of a simulation as it goes. Requests are positions in the trace; `()` ignores all.
pub trait Observer {
    /// A request has reached the scheduler.
    fn entered(&mut self, _request: usize) {}

    /// It has had its first token.
    fn first_token(&mut self, _request: usize) {}

    /// It has ended, well or not.
    fn ended(&mut self, _outcome: &Outcome) {}

    /// A step has ended. Its tokens are reported after this.
    fn step(&mut self, _step: &Step) {}

    /// All that was due at `now` has been done. A break ends the run with [`PlannerError::Stopped`].
    fn moment(&mut self, _now: Duration, _core: &Scheduler, _cluster: &Cluster) -> ControlFlow<()> {
        ControlFlow::Continue(())
    }
}

impl Observer for () {}

/// Offers `workload` to `deployment`. The same arguments give the same result.
pub fn simulate(
    deployment: &Deployment,
    workload: &Workload,
    settings: &Settings,
    observer: &mut dyn Observer,
) -> Result<Simulation, PlannerError> {
    simulate_what_if(deployment, workload, settings, &WhatIf::default(), observer)
}

/// Like [`simulate`], with failures or an oracle.
pub fn simulate_what_if(
    deployment: &Deployment,
    workload: &Workload,
    settings: &Settings,
    what_if: &WhatIf,
    observer: &mut dyn Observer,
) -> Result<Simulation, PlannerError> {
    let mut outages = Outages::new(&what_if.failures, deployment)?;
    let (mut cluster, config) = Cluster::new(deployment, settings.shortcuts)?;
    let mut clients = Clients::new(workload, config.limits(), settings, observer);
    clients.caches_answers = deployment.profile.measured.is_some();
    let mut core = Scheduler::new(config);
    if what_if.oracle {
        let future = Arc::new(Future::new(workload.trace()));
        core.foresee(&(future.clone() as Arc<dyn Oracle>));
        clients.future = Some(future);
    }
    let mut usage = vec![report::Usage::default(); deployment.pools.len()];
    let mut now = Duration::ZERO;
    while !clients.is_done() {
        let next = [cluster.next_due(), clients.next_due(), core.next_timer(), outages.next_due()]
            .into_iter()
            .flatten()
            .min();
        now = now.max(next.ok_or_else(|| {
            let stuck = clients.in_flight();
            PlannerError::Invalid(format!(
                "the simulation stalled with {stuck} requests in flight; please report this"
            ))
        })?);
        core.set_time(now);
        while let Some(step) = cluster.finish(&mut core, now) {
            usage[step.pool].add(&step);
            clients.observer.step(&step);
            clients.hear(&mut core, Some(&step), now);
        }
        outages.act(&mut core, &mut cluster, now);
        clients.act(&mut core, &cluster, now);
        cluster.start(&mut core, now);
        for command in core.commands() {
            if let Command::Copy(transfer) = command {
                cluster.copy(&transfer, now);
            }
        }
        clients.hear(&mut core, None, now);
        if clients.observer.moment(now, &core, &cluster).is_break() {
            return Err(PlannerError::Stopped);
        }
    }
    let (report, phases) = clients.finish();
    let end = report::End { report, phases, usage, core: &core, links: cluster.link_use(now) };
    Ok(Simulation::new(deployment, workload, end))
}
