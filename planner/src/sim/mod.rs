//! Drives the server's own scheduler in virtual time, on a modelled cluster.

mod block_hashes;
mod clients;
mod failures;
mod future;
mod observer;
mod report;
mod settings;
mod trust;

use std::sync::Arc;
use std::time::Duration;

use terrace_kvcache::Oracle;
use terrace_loadgen::load::Workload;
use terrace_scheduler::{Command, Scheduler};
use terrace_timing::Deployment;
use terrace_timing::cluster::Cluster;
pub use terrace_timing::cluster::{FinishedStep, Shortcuts};

use clients::Clients;
use failures::Outages;
pub use failures::{Failures, Loss, Unit};
use future::Future;
pub use report::{Breakdown, Described, PoolReport, Simulation, TierReport};
pub use trust::Trust;

pub use self::observer::Observer;
pub use self::settings::{Settings, WhatIf};
use crate::PlannerError;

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
