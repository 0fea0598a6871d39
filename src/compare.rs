//! `terrace compare`

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::Result;
use terrace_planner::compare::{Vary, combinations, compare, compare_default};
use terrace_planner::flags::Reader;
use terrace_planner::html;

use crate::flag_reader::{FlagReader, GivenFlags, in_words, set};
use crate::output;
use crate::result_file::{ResultFile, subject};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Run each value of a flag, as routing=cache-aware,round-robin or pools-apart=off,on. Flags that
    /// change together are joined by /, as workers/tp=8/1,4/2. The value `default` leaves
    /// the flag out [default: tiers, prefetch and handoffs]
    #[arg(long, value_name = "FLAG=A,B,C", allow_hyphen_values = true)]
    vary: Vec<Vary>,
    /// Write a report that opens offline
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    flags: GivenFlags,
}

pub(crate) fn run(Args { vary, html, json, flags: GivenFlags(flags) }: Args) -> Result<()> {
    let trace = flags.trace.as_deref().map(Path::new);
    let page = ResultFile::create(html.as_deref())?;
    let variants =
        combinations(&flags, &vary, |f, name, value| set(f, name, value).map_err(in_words))?;
    let first = variants[0].1.clone();
    let (comparison, workload) = FlagReader::with(|reader| {
        let comparison = match vary.is_empty() {
            true => compare_default(&flags, reader)?,
            false => compare(variants, reader)?,
        };
        Ok((comparison, reader.workload(&first)?))
    })?;
    let warnings = comparison.runs.iter().flat_map(|run| &run.report.simulation.report.warnings);
    warnings.collect::<BTreeSet<_>>().iter().for_each(|warning| eprintln!("warning: {warning}"));
    output::print(&comparison, json)?;
    page.map_or(Ok(()), |page| {
        let subject = subject(flags.get("model"), trace, &workload);
        page.commit_text(&html::comparison(&subject, &comparison))
    })
}
