//! `terrace plan`

use std::path::{Path, PathBuf};

use anyhow::Result;
use terrace_planner::flags::Reader;
use terrace_planner::html;
use terrace_planner::plan::{Pooling, Question, plan};

use crate::engine_args::count;
use crate::flag_reader::{FlagReader, GivenFlags};
use crate::output;
use crate::result_file::{ResultFile, subject};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Search only one pool, or only split pools [default: both]
    #[arg(long, value_name = "one|split", value_parser = pooling)]
    pools: Option<Pooling>,
    /// The most chips, spares included
    #[arg(long, value_name = "N", default_value_t = 9216, value_parser = count(1..=1 << 15))]
    max_chips: usize,
    /// About how many deployments to simulate on each machine [default: 16 to 600, fewer for a longer trace]
    #[arg(long, value_name = "N", value_parser = count(1..=100_000))]
    simulations: Option<usize>,
    /// Write a report that opens offline
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    flags: GivenFlags,
}

fn pooling(name: &str) -> Result<Pooling, &'static str> {
    match name {
        "one" => Ok(Pooling::One),
        "split" => Ok(Pooling::Split),
        _ => Err("expected one or split"),
    }
}

pub(crate) fn run(args: Args) -> Result<()> {
    let Args { pools, max_chips, simulations, html, json, flags: GivenFlags(flags) } = args;
    let question = Question { flags, pools, max_chips, simulations };
    let trace = question.flags.trace.as_deref().map(Path::new);
    let page = ResultFile::create(html.as_deref())?;
    let (plan, workload) = FlagReader::with(|reader| {
        let workload = reader.workload(&question.flags)?;
        Ok((plan(&question, &workload, reader)?, workload))
    })?;
    let warnings = plan.subject().into_iter().flat_map(|c| &c.report.simulation.report.warnings);
    warnings.for_each(|warning| eprintln!("warning: {warning}"));
    output::print(&plan, json)?;
    page.map_or(Ok(()), |page| {
        page.commit_text(&html::plan(
            &subject(question.flags.get("model"), trace, &workload),
            &plan,
        ))
    })
}
