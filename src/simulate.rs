//! `terrace simulate`

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use indicatif::ProgressBar;
use terrace_loadgen::report::{Outcome, RowFormat, write_rows};
use terrace_planner::sim::{Observer, Settings, Shortcuts, simulate};
use terrace_timing::{Deployment, Options, Speculation};
use terrace_traces::Replacement;

use crate::cluster_args::ClusterArgs;
use crate::engine_args::{ModelArgs, count};
use crate::layout_args::{LayoutArgs, architecture};
use crate::load_args::{LoadArgs, TargetArgs};
use crate::output;
use crate::validate::progress;

/// Predict how a trace would be served on a rack, by running the scheduler in virtual time
#[derive(clap::Args)]
pub(crate) struct Args {
    /// A well-known name such as Llama-3.1-70B, a folder with config.json, or a Hugging Face id
    #[arg(long)]
    model: String,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Write one row for each request: CSV if the name ends in .csv, or else JSONL
    #[arg(long, value_name = "FILE")]
    rows: Option<PathBuf>,
    /// Requests that may wait; further ones fail
    #[arg(long, value_name = "N", default_value_t = Options::default().max_queued, value_parser = count(0..=1 << 30))]
    max_queued_requests: usize,
    /// Speculate: draft this many tokens in each step
    #[arg(long, value_name = "N", value_parser = count(1..=16), requires = "acceptance_length")]
    num_speculative_tokens: Option<usize>,
    /// The tokens that such a step is assumed to yield on average
    #[arg(long, value_name = "TOKENS", requires = "num_speculative_tokens")]
    acceptance_length: Option<f64>,
    /// Run each decode step by itself, in place of equal ones together; slower, and all but the same
    #[arg(long)]
    every_step: bool,
    #[command(flatten)]
    layout: LayoutArgs,
    #[command(flatten)]
    engine: ModelArgs,
    #[command(flatten)]
    cluster: ClusterArgs,
    #[command(flatten)]
    targets: TargetArgs,
    #[command(flatten)]
    load: LoadArgs,
}

/// Shows progress, and keeps the outcomes if they are to be written.
struct Watcher(ProgressBar, Option<Vec<Outcome>>);

impl Observer for Watcher {
    fn ended(&mut self, outcome: &Outcome) {
        self.0.inc(1);
        self.1.iter_mut().for_each(|outcomes| outcomes.push(outcome.clone()));
    }
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let (profile, model) = (args.layout.profile()?, architecture(&args.model).await?);
    let mut options = args.layout.options(&args.engine, &args.cluster);
    options.max_queued = args.max_queued_requests;
    options.speculation = args
        .num_speculative_tokens
        .zip(args.acceptance_length)
        .map(|(draft_tokens, acceptance_length)| Speculation { draft_tokens, acceptance_length });
    let deployment = Deployment::new(&profile, &model, options)?;
    deployment.check_stack()?;
    let settings = Settings {
        targets: args.targets.targets().checked()?,
        shortcuts: Shortcuts { coast: !args.every_step, ..Shortcuts::default() },
    };
    let workload = args.load.load().workload(args.load.requests().await?)?;
    let cannot_write = |path: &PathBuf| format!("cannot write {}", path.display());
    let mut rows = None;
    if let Some(path) = &args.rows {
        let trace = args.load.trace.as_ref().and_then(|trace| trace.canonicalize().ok());
        ensure!(
            trace.is_none() || trace != path.canonicalize().ok(),
            "--rows would overwrite the trace"
        );
        rows = Some((path, Replacement::create(path).with_context(|| cannot_write(path))?));
    }

    let bar = progress(Some(workload.trace().requests().len()), "requests")?;
    let mut watcher = Watcher(bar, rows.as_ref().map(|_| Vec::new()));
    let simulation = simulate(&deployment, &workload, &settings, &mut watcher)?;
    watcher.0.finish_and_clear();
    let report = &simulation.report;
    report.warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
    output::print(&simulation, args.json)?;
    if let Some(((path, mut file), mut outcomes)) = rows.zip(watcher.1) {
        outcomes.sort_by_key(|outcome| outcome.request);
        let written = write_rows(&outcomes, RowFormat::of(path), &mut file);
        written.and_then(|()| file.commit()).with_context(|| cannot_write(path))?;
    }
    match report.error_examples.values().next() {
        Some(message) if report.completed == 0 => bail!("every request failed: {message}"),
        _ => Ok(()),
    }
}
