//! One row for each request, as CSV or JSONL.

use std::io::{self, BufWriter, Write};
use std::path::Path;

use super::outcome::millis;
use super::{Outcome, VERSION};

/// The kinds of file that rows are written to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RowFormat {
    /// A header and a line for each request.
    Csv,
    /// An object on each line.
    Jsonl,
}

impl RowFormat {
    /// CSV for a name that ends in `.csv`, JSONL for any other.
    pub fn of(path: &Path) -> Self {
        let is_csv =
            path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("csv"));
        if is_csv { Self::Csv } else { Self::Jsonl }
    }
}

#[derive(serde::Serialize)]
struct Row {
    version: u32,
    request: usize,
    due_s: f64,
    sent_s: f64,
    send_lag_ms: f64,
    ttft_ms: Option<f64>,
    tpot_ms: Option<f64>,
    e2e_ms: f64,
    trace_input_tokens: u32,
    trace_output_tokens: u32,
    input_tokens: Option<u32>,
    output_tokens: u32,
    cached_tokens: Option<u32>,
    expected_cached_tokens: u32,
    error: Option<String>,
    message: Option<String>,
    stage: usize,
    server: usize,
}

impl Row {
    fn new(stage: usize, outcome: &Outcome) -> Self {
        let failure = outcome.failure.as_ref();
        Self {
            version: VERSION,
            request: outcome.request,
            due_s: outcome.due.as_nanos() as f64 / 1e9,
            sent_s: outcome.sent.as_nanos() as f64 / 1e9,
            send_lag_ms: millis(outcome.send_lag()),
            ttft_ms: outcome.ttft().map(millis),
            tpot_ms: outcome.tpot().map(millis),
            e2e_ms: millis(outcome.e2e()),
            trace_input_tokens: outcome.trace_input_tokens,
            trace_output_tokens: outcome.trace_output_tokens,
            input_tokens: outcome.input_tokens,
            output_tokens: outcome.output_tokens,
            cached_tokens: outcome.cached_tokens,
            expected_cached_tokens: outcome.expected_cached_tokens,
            error: failure.map(|failure| failure.kind.to_string()),
            message: failure.map(|failure| failure.message.clone()),
            stage,
            server: outcome.server,
        }
    }
}

/// Writes rows as requests end.
pub struct Rows<W: Write>(Sink<W>);

enum Sink<W: Write> {
    Csv(Box<csv::Writer<W>>),
    Jsonl(BufWriter<W>),
}

impl<W: Write> Rows<W> {
    /// No rows yet.
    pub fn new(format: RowFormat, out: W) -> Self {
        Self(match format {
            RowFormat::Csv => Sink::Csv(Box::new(csv::Writer::from_writer(out))),
            RowFormat::Jsonl => Sink::Jsonl(BufWriter::new(out)),
        })
    }

    /// Writes the row of a request in `stage`, which counts from zero.
    pub fn write(&mut self, stage: usize, outcome: &Outcome) -> io::Result<()> {
        let mut row = Row::new(stage, outcome);
        match &mut self.0 {
            Sink::Csv(out) => {
                // A spreadsheet would run a server's message that starts like a formula.
                let formula = row.message.as_mut().filter(|m| m.starts_with(['=', '+', '-', '@']));
                formula.into_iter().for_each(|formula| formula.insert(0, '\''));
                Ok(out.serialize(row)?)
            }
            Sink::Jsonl(out) => {
                serde_json::to_writer(&mut *out, &row)?;
                out.write_all(b"\n")
            }
        }
    }

    /// Writes what is buffered, and gives the file back.
    pub fn finish(self) -> io::Result<W> {
        match self.0 {
            Sink::Csv(out) => out.into_inner().map_err(|error| error.into_error()),
            Sink::Jsonl(out) => out.into_inner().map_err(|error| error.into_error()),
        }
    }
}
