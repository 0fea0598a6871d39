//! `terrace simulate`

use std::io::{self, BufWriter, Write};
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use indicatif::ProgressBar;
use terrace_loadgen::report::{Outcome, RowFormat, write_rows};
use terrace_planner::html;
use terrace_planner::sim::{FinishedStep, Observer};
use terrace_planner::timeline::Timeline;
use terrace_scheduler::Scheduler;
use terrace_timing::cluster::Cluster;
use terrace_traces::Replacement;

use crate::layout_args::architecture;
use crate::output;
use crate::result_file::{ResultFile, subject};
use crate::scenario_args::ScenarioArgs;
use crate::validate::progress;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Write one row for each request: CSV if the name ends in .csv, or else JSONL
    #[arg(long, value_name = "FILE")]
    rows: Option<PathBuf>,
    /// Write a report that opens offline
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Write every step and request as JSON for Perfetto
    #[arg(long, value_name = "FILE")]
    timeline: Option<PathBuf>,
    #[command(flatten)]
    scenario: ScenarioArgs,
}

/// Shows progress, and keeps the outcomes and the timeline if they are to be written.
struct Watcher<'a> {
    bar: ProgressBar,
    outcomes: Option<Vec<Outcome>>,
    timeline: Option<Timeline<BufWriter<&'a mut Replacement>>>,
}

impl Watcher<'_> {
    /// The outcomes, and whether the timeline could be written.
    fn finish(self) -> (Option<Vec<Outcome>>, io::Result<()>) {
        self.bar.finish_and_clear();
        (self.outcomes, self.timeline.map_or(Ok(()), |timeline| timeline.finish()?.flush()))
    }
}

impl Observer for Watcher<'_> {
    fn ended(&mut self, outcome: &Outcome) {
        self.bar.inc(1);
        self.outcomes.iter_mut().for_each(|outcomes| outcomes.push(outcome.clone()));
        self.timeline.iter_mut().for_each(|timeline| timeline.ended(outcome));
    }

    fn step(&mut self, step: &FinishedStep) {
        self.timeline.iter_mut().for_each(|timeline| timeline.step(step));
    }

    fn moment(&mut self, now: Duration, core: &Scheduler, cluster: &Cluster) -> ControlFlow<()> {
        self.timeline.iter_mut().try_for_each(|timeline| timeline.moment(now, core, cluster))
    }
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let flags = &args.scenario;
    let (profile, model) =
        (flags.layout.profile()?, architecture(&flags.model, &flags.engine).await?);
    let scenario = flags.scenario(profile.into(), model.into(), flags.cost.terms()?.into())?;
    let deployment = scenario.deployment()?;
    let workload = flags.workload(flags.load.requests().await?)?;
    let trace = flags.load.trace.as_deref();
    let rows = ResultFile::create(args.rows.as_deref())?;
    let page = ResultFile::create(args.html.as_deref())?;
    let mut events = ResultFile::create(args.timeline.as_deref())?;

    let mut watcher = Watcher {
        bar: progress(Some(workload.trace().requests().len()), "requests")?,
        outcomes: rows.as_ref().map(|_| Vec::new()),
        timeline: events
            .as_mut()
            .map(|to| Timeline::new(BufWriter::new(&mut to.file), &deployment)),
    };
    let assessment = scenario.run(&workload, &mut watcher)?;
    let (outcomes, timeline) = watcher.finish();
    let report = &assessment.simulation.report;
    report.warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
    output::print(&assessment, args.json)?;
    events.map_or(Ok(()), |events| events.commit(|_, _| timeline))?;
    if let Some((rows, mut outcomes)) = rows.zip(outcomes) {
        outcomes.sort_by_key(|outcome| outcome.request);
        rows.commit(|path, file| write_rows(&outcomes, RowFormat::of(path), file))?;
    }
    if let Some(page) = page {
        let subject = subject(Some(&flags.model), trace, &workload);
        page.commit_text(&html::simulation(&subject, &assessment, &scenario.terms))?;
    }
    match report.error_examples.values().next() {
        Some(message) if report.completed == 0 => bail!("every request failed: {message}"),
        _ => Ok(()),
    }
}
