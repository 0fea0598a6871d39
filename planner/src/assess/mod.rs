//! One simulation, judged against its targets and priced.

mod bottleneck;
mod service;
mod watch;

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use serde::Serialize;
use terrace_loadgen::report::Report;
use terrace_loadgen::workload::Workload;
use terrace_spec::ModelSpec;
use terrace_timing::profile::{Adjustment, Traits};
use terrace_timing::{Deployment, Options, Part, Profile};

pub use service::{Goal, Service, Span};
pub(crate) use service::{LATENCIES, Sample};
use watch::Watch;
pub(crate) use watch::{History, Snapshot};

use crate::PlannerError;
use crate::cost::{Cost, Terms};
use crate::sim::{Observer, PoolReport, Settings, Shortcuts, Simulation, WhatIf, simulate_what_if};
use crate::words::labelled;

/// Everything that decides a report, but the load.
#[derive(Clone, Debug)]
pub struct Scenario {
    /// The machine.
    pub profile: Arc<Profile>,
    /// The model.
    pub model: Arc<ModelSpec>,
    /// How it is deployed.
    pub options: Options,
    /// The work that the simulation may spare.
    pub shortcuts: Shortcuts,
    /// Its failures, and its oracle.
    pub what_if: WhatIf,
    /// How many times as long as the model predicts each step takes.
    pub slowdown: f64,
    /// What it is to achieve.
    pub goal: Goal,
    /// How it is paid for.
    pub terms: Arc<Terms>,
}

/// What `terrace simulate` reports.
#[derive(Clone, Debug, Serialize)]
pub struct Assessment {
    /// What happened.
    #[serde(flatten)]
    pub simulation: Simulation,
    /// Whether that is good enough.
    pub service: Service,
    /// What holds it back most.
    pub bottleneck: String,
    /// What it costs, if the machine has a price.
    pub cost: Option<Cost>,
    #[serde(skip)]
    pub(crate) history: Arc<History>,
}

/// A run that may have been stopped once it could no longer meet its goal.
#[derive(Debug)]
pub(crate) struct Attempt {
    /// `None` if it was.
    pub(crate) assessment: Option<Assessment>,
    /// The share of the requests that had ended by then.
    pub(crate) progress: f64,
    /// The requests that missed each target.
    pub(crate) misses: [usize; 3],
    /// Whether more requests waited for decode workers than for prefill workers.
    pub(crate) decode_queues: bool,
}

impl Scenario {
    /// The workers and their sizes, or why they cannot run.
    pub fn deployment(&self) -> Result<Deployment<'_>, PlannerError> {
        let deployment = Deployment::new(&self.profile, &self.model, self.options.clone())?;
        deployment.check_stack()?;
        Ok(deployment)
    }

    /// Simulates `workload` to its end.
    pub fn run(
        &self,
        workload: &Workload,
        observer: &mut dyn Observer,
    ) -> Result<Assessment, PlannerError> {
        self.attempt(workload, false, observer)?.assessment.ok_or(PlannerError::Stopped)
    }

    pub(crate) fn attempt(
        &self,
        workload: &Workload,
        may_give_up: bool,
        observer: &mut dyn Observer,
    ) -> Result<Attempt, PlannerError> {
        let profile = self.slowed();
        let deployment = Deployment::new(&profile, &self.model, self.options.clone())?;
        deployment.check_stack()?;
        let widest = deployment.pools.iter().map(|pool| pool.layout.devices()).max();
        let spare_chips = self.what_if.failures.spare_chips(&profile, widest.unwrap_or(1))?;
        let most = may_give_up.then(|| workload.most_requests()).flatten();
        let give_up_after = most.map_or(usize::MAX, |most| self.goal.allowed_misses(most));
        let usual = workload.usual_requests();
        let mut watch = Watch::new(&deployment, usual, self.goal, give_up_after, observer);
        let settings = Settings { targets: self.goal.targets, shortcuts: self.shortcuts };
        let result = simulate_what_if(&deployment, workload, &settings, &self.what_if, &mut watch);

        let Watch { mut history, queues, misses, .. } = watch;
        let [prefill, decode] = [0, 1].map(|pool| queues.iter().map(|q| q[pool]).sum::<usize>());
        let stopped_at = most.filter(|_| result.is_err());
        let progress = stopped_at.map_or(1.0, |most| history.samples.len() as f64 / most as f64);
        let attempt =
            Attempt { assessment: None, progress, misses, decode_queues: decode > prefill };
        let mut simulation = match result {
            Err(PlannerError::Stopped) => return Ok(attempt),
            result => result?,
        };
        history.samples.sort_by(|one, other| one.due_s.total_cmp(&other.due_s));
        // A fixed number of users cannot pile up.
        let queue = queues.iter().filter(|_| workload.users().is_none());
        let queue: Vec<_> = queue.map(|[prefill, decode]| prefill + decode).collect();
        let losses: Vec<_> = self.what_if.failures.losses.iter().map(|loss| loss.at).collect();
        let report = &mut simulation.report;
        let end_s = report.window.map_or(0.0, |window| window.from_s) + report.duration_s;
        for at_s in losses.iter().map(|at| at.as_secs_f64()).filter(|&at| at > end_s) {
            report.warnings.push(format!("the run ended before the failure at {at_s} s"));
        }
        let queue_grows = service::grows(&queue, history.samples.len())
            || report.window.is_some_and(|window| window.queue_grows);
        let service = Service::new(&history.samples, queue_grows, &losses, self.goal);
        let assessment = Assessment {
            bottleneck: bottleneck::name(&simulation, &service, attempt.decode_queues),
            cost: self.terms.cost(&deployment, spare_chips, &simulation.report),
            simulation,
            service,
            history: Arc::new(history),
        };
        Ok(Attempt { assessment: Some(assessment), ..attempt })
    }

    fn slowed(&self) -> Cow<'_, Profile> {
        let mut profile = Cow::Borrowed(&*self.profile);
        if self.slowdown != 1.0 {
            // The lag is counted in steps, which are slowed already.
            let parts = Part::ALL.into_iter().filter(|&part| part != Part::Lag);
            let times = parts.map(|part| (part, self.slowdown)).collect();
            profile.to_mut().software.push(Adjustment { when: Traits::default(), times });
        }
        profile
    }
}

impl Assessment {
    /// The name of its machine.
    pub fn hardware(&self) -> &str {
        &self.simulation.deployment.hardware
    }

    /// Its dollars an hour; infinite if the machine has no price.
    pub fn usd_per_hour(&self) -> f64 {
        self.cost.as_ref().map_or(f64::INFINITY, |cost| cost.usd_per_hour)
    }

    /// The share of prompt tokens that were found in the cache.
    pub fn hit_ratio(&self) -> f64 {
        let report = &self.simulation.report;
        report.cached_tokens.unwrap_or(0) as f64 / report.input_tokens.max(1) as f64
    }

    /// `4 x tp2`, or `3 x tp1 prefill + 1 x dp8 decode`.
    pub(crate) fn layout(&self) -> String {
        let pool = |PoolReport { role, workers, tp, dp, ep, .. }: &PoolReport| {
            let spread = match (tp, dp, ep) {
                (_, 1, 1) => format!("tp{tp}"),
                (_, 1, _) => format!("tp{tp} ep{ep}"),
                (1, ..) => format!("dp{dp}"),
                _ => format!("tp{tp} dp{dp}"),
            };
            format!("{workers} x {spread} {}", role.replace("both", "")).trim_end().to_owned()
        };
        self.simulation.deployment.pools.iter().map(pool).collect::<Vec<_>>().join(" + ")
    }

    /// What it adds to its simulation, as labels and lines.
    pub(crate) fn lines(&self) -> Vec<(&'static str, String)> {
        let mut lines = self.service.lines();
        lines.push(("Bottleneck", self.bottleneck.clone()));
        let unknown = || format!("unknown, as the prices have no [machines.{}]", self.hardware());
        lines.push(("Cost", self.cost.as_ref().map_or_else(unknown, Cost::hourly)));
        lines.extend(self.cost.iter().filter_map(|cost| Some(("Tokens cost", cost.per_token()?))));
        lines
    }
}

impl AsRef<Report> for Assessment {
    fn as_ref(&self) -> &Report {
        &self.simulation.report
    }
}

impl fmt::Display for Assessment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\n\n{}", self.simulation, labelled(&self.lines()))
    }
}
