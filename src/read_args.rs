//! The flags that say how to read a trace file, shared by every command that takes one.

use std::path::Path;

use terrace_traces::Trace;
use terrace_traces::read::{self, Columns, DateOrder, Decimal, ReadOptions, Source, TimeUnit};

use crate::output;

#[derive(clap::Args)]
#[command(next_help_heading = "Reading a trace")]
pub(crate) struct ReadArgs {
    /// Column names of a file in no known format: time=NAME,input=NAME,output=NAME and optionally
    /// blocks, session, id, after, think, elapsed
    #[arg(long, value_name = "ROLE=NAME,...")]
    columns: Option<Columns>,
    /// The unit of times that are numbers
    #[arg(long, value_name = "s|ms|us|ns|days")]
    time_unit: Option<TimeUnit>,
    /// Whether 01/02/2024 is the first of February or the second of January
    #[arg(long, value_name = "dmy|mdy")]
    date_order: Option<DateOrder>,
    /// The decimal mark, which says what 1,234 and 1.234 are
    #[arg(long, value_name = "point|comma")]
    decimal: Option<Decimal>,
    /// The tokens that each block id of the file stands for
    #[arg(long, value_name = "TOKENS")]
    trace_block_size: Option<u32>,
    /// The answer length of batch requests that set no max_tokens [default: 256]
    #[arg(long, value_name = "TOKENS")]
    assume_output: Option<u32>,
    /// Leave out bad rows and count them, instead of stopping at the first
    #[arg(long)]
    skip_bad_rows: bool,
}

impl ReadArgs {
    pub(crate) fn options(&self) -> ReadOptions<'static> {
        ReadOptions {
            columns: self.columns.clone().unwrap_or_default(),
            time_unit: self.time_unit,
            date_order: self.date_order,
            decimal: self.decimal,
            block_size: self.trace_block_size,
            assume_output: self.assume_output,
            skip_bad_rows: self.skip_bad_rows,
            encode: None,
        }
    }

    /// Reads the trace at `path`, or its `limit` earliest requests, and prints the reader's notes.
    pub(crate) fn read(&self, path: &Path, limit: Option<usize>) -> anyhow::Result<Trace> {
        let (trace, origin) = read::read(Source::Path(path), &self.options(), limit)?;
        let named = origin.notes.iter().map(|note| format!("{}: {note}", path.display()));
        output::notes(&named.collect::<Vec<_>>());
        Ok(trace)
    }
}
