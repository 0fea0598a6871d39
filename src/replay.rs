//! `terrace replay`: put a trace's load on an OpenAI-compatible server.

mod progress;
mod server_args;

use std::path::PathBuf;

use anyhow::{bail, ensure};
use terrace_loadgen::load::Load;
use terrace_loadgen::replay::{Observer, Replay, Run, Settings};
use terrace_loadgen::report::{Report, RowFormat, write_rows};
use terrace_loadgen::sweep::Sweep;
use terrace_planner::html;

use crate::load_args::{LoadArgs, TargetArgs};
use crate::output;
use crate::result_file::{ResultFile, subject};
use progress::Console;
use server_args::ServerArgs;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Write one row for each request: CSV if the name ends in .csv, or else JSONL
    #[arg(long, value_name = "FILE", conflicts_with = "sweep")]
    rows: Option<PathBuf>,
    /// Write a report that opens offline
    #[arg(long, value_name = "FILE", conflicts_with = "sweep")]
    html: Option<PathBuf>,
    /// Find the highest rate that meets the latency targets, starting at --rate or at 1
    #[arg(long, conflicts_with_all = ["speed", "reuse_cache"])]
    sweep: bool,
    /// The percentage of requests that must meet the targets in a sweep
    #[arg(long, value_name = "P", default_value_t = 90.0, requires = "sweep")]
    percentile: f64,
    #[command(flatten)]
    server: ServerArgs,
    #[command(flatten)]
    targets: TargetArgs,
    #[command(flatten)]
    load: LoadArgs,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<()> {
    let settings = args.server.settings(args.targets.targets(), args.load.seed)?;
    match args.sweep {
        true => sweep(&args.load, &settings, args.percentile, args.json).await,
        false => {
            once(&args.load, &settings, [args.rows, args.html], args.percentile, args.json).await
        }
    }
}

async fn once(
    args: &LoadArgs,
    settings: &Settings,
    [rows, html]: [Option<PathBuf>; 2],
    percentile: f64,
    json: bool,
) -> anyhow::Result<()> {
    let workload = args.load().workload(args.requests().await?)?;
    let replay = Replay::connect(settings, args.read.tokenizer().await?).await?;
    replay.check_hints(&args.load()).await?;
    let trace = args.trace.as_deref();
    let rows = ResultFile::create(rows.as_deref())?;
    let page = ResultFile::create(html.as_deref())?;
    let page = page.map(|page| (page, subject(None, trace, &workload)));
    let mut console = Console::new()?;
    let Run { report, outcomes } = replay.run(workload, interrupt(), &mut console).await;
    console.remove_bar();
    output::print(&report, json)?;
    report.warnings.iter().for_each(|warning| console.warning(warning));
    if let Some(rows) = rows {
        rows.commit(|path, file| write_rows(&outcomes, RowFormat::of(path), file))?;
    }
    if let Some((page, subject)) = page {
        page.commit_text(&html::replay(&subject, &report, &outcomes, percentile))?;
    }
    verdict(&report)
}

async fn sweep(
    args: &LoadArgs,
    settings: &Settings,
    percentile: f64,
    json: bool,
) -> anyhow::Result<()> {
    let load: Load = args.load();
    let mut sweep = Sweep::new(load.rate.unwrap_or(1.0), percentile, &settings.targets)?;
    let trace = args.requests().await?;
    let replay = Replay::connect(settings, args.read.tokenizer().await?).await?;
    replay.check_hints(&load).await?;
    let mut console = Console::new()?;
    replay.sweep(&mut sweep, (&trace, &load), interrupt(), &mut console).await?;
    console.remove_bar();
    output::print(&sweep, json)?;
    sweep.warnings.iter().for_each(|warning| console.warning(warning));
    let reports = sweep.steps.iter().map(|step| &step.report);
    reports.max_by_key(|report| (report.interrupted, report.completed)).map_or(Ok(()), verdict)
}

/// Failed requests are a result. Only a run that was cut short or measured nothing is an error.
fn verdict(report: &Report) -> anyhow::Result<()> {
    ensure!(!report.interrupted, "interrupted; the report covers what had been sent");
    match report.error_examples.first_key_value() {
        Some((kind, message)) if report.completed == 0 => {
            bail!("every request failed; {kind}: {message}")
        }
        _ => Ok(()),
    }
}

/// Completes on Ctrl-C, or when the system asks the process to end.
pub(crate) async fn interrupt() {
    #[cfg(unix)]
    if let Ok(mut terminate) =
        tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())
    {
        return tokio::select! {
            Ok(()) = tokio::signal::ctrl_c() => {}
            _ = terminate.recv() => {}
        };
    }
    if tokio::signal::ctrl_c().await.is_err() {
        std::future::pending().await
    }
}
