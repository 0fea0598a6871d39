//! Writes a trace in our own format or in Mooncake's.

use std::io::{self, BufWriter, Write};
use std::path::Path;

use serde::Serialize;

use crate::stats::Reuse;
use crate::{BlockId, Invalid, Replacement, Trace};

/// The version of our own format that this release writes. It reads this one and all before.
pub const VERSION: u32 = 1;
/// The finish reason of an answer that has called a tool.
pub const TOOL_CALLS: &str = "tool_calls";
/// The header in which a replay gives that to a server, whose own answer is made up.
pub const FINISH_REASON_HEADER: &str = "x-terrace-finish-reason";
const MOONCAKE_BLOCK_SIZE: u32 = 512;

/// The first line of our own format.
#[derive(Serialize)]
pub(crate) struct Header {
    terrace_trace: u32,
    timed: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    block_size: Option<u32>,
}

impl Header {
    pub(crate) fn new(timed: bool, block_size: Option<u32>) -> Self {
        Self { terrace_trace: VERSION, timed, block_size }
    }
}

/// Every other line.
#[derive(Serialize)]
pub(crate) struct Line<'a, Id> {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) arrival_s: Option<f64>,
    pub(crate) input_tokens: u32,
    pub(crate) output_tokens: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) finish_reason: Option<&'a str>,
    #[serde(flatten)]
    pub(crate) turn: TurnKeys,
    #[serde(skip_serializing_if = "<[Id]>::is_empty")]
    pub(crate) blocks: &'a [Id],
}

#[derive(Default, Serialize)]
pub(crate) struct TurnKeys {
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    after: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    think_s: Option<f64>,
}

/// Whole microseconds as seconds, which print with six decimals at most.
pub(crate) fn seconds(time: std::time::Duration) -> f64 {
    time.as_micros() as f64 / 1e6
}

/// Writes `value` as one line of JSON.
pub(crate) fn json_line(mut out: impl Write, value: &impl Serialize) -> io::Result<()> {
    serde_json::to_writer(&mut out, value)?;
    out.write_all(b"\n")
}

/// A trace that is ready to be written in one of the formats.
#[derive(Debug, Clone)]
pub struct Export {
    trace: Trace,
    as_mooncake: bool,
    /// What the format cannot hold. Show these to the user.
    pub notes: Vec<String>,
}

impl Export {
    /// In our own format, which holds everything.
    pub fn terrace(trace: Trace) -> Self {
        Self { trace, as_mooncake: false, notes: Vec::new() }
    }

    /// In Mooncake's format: whole milliseconds, blocks of 512 tokens and no turns.
    pub fn mooncake(trace: Trace) -> Result<Self, Invalid> {
        trace.need_times("Mooncake's format")?;
        let mut notes = Vec::new();
        if trace.requests.iter().any(|request| request.follows.is_some()) {
            notes.push("Mooncake's format has no turns: each keeps only its arrival time".into());
        }
        if trace.requests.iter().any(|request| request.arrival.subsec_micros() % 1000 != 0) {
            notes.push("times are rounded to Mooncake's whole milliseconds".into());
        }
        let ideal = |trace: &Trace| 100.0 * Reuse::of(trace).map_or(0.0, |r| r.ideal_hit_ratio());
        let before = ideal(&trace);
        let trace = trace.reblock(MOONCAKE_BLOCK_SIZE)?;
        let after = ideal(&trace);
        if after != before {
            notes.push(format!(
                "Mooncake's blocks of {MOONCAKE_BLOCK_SIZE} tokens change the ideal hit ratio from \
                 {before:.2}% to {after:.2}%"
            ));
        }
        Ok(Self { trace, as_mooncake: true, notes })
    }

    /// Writes plain JSONL.
    pub fn write(&self, out: impl Write) -> io::Result<()> {
        let mut out = BufWriter::new(out);
        match self.as_mooncake {
            true => write_mooncake(&self.trace, &mut out)?,
            false => write_terrace(&self.trace, &mut out)?,
        }
        out.flush()
    }

    /// Writes a file, packed if its name ends in `.gz` or `.zst`. A file that is there already is
    /// replaced only once the new one is whole.
    pub fn save(&self, path: &Path) -> io::Result<()> {
        let mut file = Replacement::create(path)?;
        match path.extension().map(|extension| extension.to_ascii_lowercase()) {
            Some(gz) if gz == "gz" => {
                let mut packed = flate2::write::GzEncoder::new(&mut file, Default::default());
                self.write(&mut packed)?;
                packed.finish()?;
            }
            Some(zst) if zst == "zst" => {
                let mut packed = zstd::Encoder::new(&mut file, 0)?;
                self.write(&mut packed)?;
                packed.finish()?;
            }
            _ => self.write(&mut file)?,
        }
        file.commit()
    }
}

fn write_terrace(trace: &Trace, mut out: impl Write) -> io::Result<()> {
    json_line(&mut out, &Header::new(trace.timed, trace.block_size))?;
    let mut is_followed = vec![false; trace.requests.len()];
    for follows in trace.requests.iter().filter_map(|request| request.follows) {
        is_followed[follows.request] = true;
    }
    for (position, request) in trace.requests.iter().enumerate() {
        let line = Line {
            arrival_s: trace.timed.then(|| seconds(request.arrival)),
            input_tokens: request.input_tokens,
            output_tokens: request.output_tokens,
            finish_reason: request.calls_tool.then_some(TOOL_CALLS),
            turn: TurnKeys {
                id: is_followed[position].then_some(position),
                after: request.follows.map(|follows| follows.request),
                think_s: request.follows.and_then(|follows| follows.think).map(seconds),
            },
            blocks: &request.blocks,
        };
        json_line(&mut out, &line)?;
    }
    Ok(())
}

fn write_mooncake(trace: &Trace, mut out: impl Write) -> io::Result<()> {
    // Mooncake has an id for every block, so those that the trace leaves unnamed get new ones.
    let mut unused = (trace.distinct_blocks()..).map(BlockId::new);
    for request in &trace.requests {
        let count = request.input_tokens.div_ceil(MOONCAKE_BLOCK_SIZE) as usize;
        let ids: Vec<_> = request.blocks.iter().copied().chain(&mut unused).take(count).collect();
        let line = serde_json::json!({
            "timestamp": (request.arrival.as_micros() as u64 + 500) / 1000,
            "input_length": request.input_tokens,
            "output_length": request.output_tokens,
            "hash_ids": ids,
        });
        json_line(&mut out, &line)?;
    }
    Ok(())
}
