//! Describes a trace in one pass: its rates, burstiness, lengths and prefix reuse.
//!
//! Rows are not kept. A row costs eight bytes for its time, and more only if it has block ids.

mod display;
mod lengths;
mod reuse;
mod timing;

use serde::Serialize;

use crate::BlockId;
use crate::read::{self, Format, ReadError, ReadOptions, Row, Source};
use lengths::LengthCounts;
pub use lengths::Lengths;
pub use reuse::{CachePoint, Reuse};
pub use timing::Timing;

/// The version of the JSON form of [`Stats`].
const VERSION: u32 = 1;

/// The figures of a trace. What a format does not record is `None`.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Stats {
    /// The version of this structure as JSON.
    pub version: u32,
    /// The format that the file was found to have.
    pub format: Format,
    /// The number of requests.
    pub requests: u64,
    /// The requests that continue a conversation.
    pub later_turns: u64,
    /// The time from the earliest arrival to the latest.
    pub duration_s: Option<f64>,
    /// The tokens of all prompts.
    pub input_tokens: u64,
    /// The tokens of all answers.
    pub output_tokens: u64,
    /// The lengths of the prompts.
    pub input_length: Lengths,
    /// The lengths of the answers.
    pub output_length: Lengths,
    /// Rates and burstiness, if the requests do not all arrive at once.
    pub arrivals: Option<Timing>,
    /// The tokens in a block.
    pub block_size: Option<u32>,
    /// The number of different blocks.
    pub distinct_blocks: Option<usize>,
    /// The share of prompt tokens that a cache without limit would hold.
    pub ideal_hit_ratio: Option<f64>,
    /// The share that the server found in its cache, if the trace is a log that says so.
    pub logged_hit_ratio: Option<f64>,
    /// The size of cache that was asked about.
    pub cache_tokens: Option<u64>,
    /// The share of prompt tokens that an LRU cache of `cache_tokens` would hold.
    pub lru_hit_ratio: Option<f64>,
    /// The LRU hit ratio at sizes up to the one that holds every reused block.
    pub hit_curve: Vec<CachePoint>,
    /// What was passed over, sorted or assumed in reading.
    #[serde(skip)]
    pub notes: Vec<String>,
}

/// A row that has block ids.
struct Prompt {
    micros: i64,
    input: u32,
    blocks: Vec<BlockId>,
}

#[derive(Default)]
struct Totals {
    micros: Vec<i64>,
    input: LengthCounts,
    output: LengthCounts,
    prompts: Vec<Prompt>,
    sessions: rustc_hash::FxHashSet<u64>,
    later_turns: u64,
}

impl Totals {
    fn add(&mut self, Row { micros, input, output, blocks, turn, .. }: Row) {
        self.micros.push(micros);
        self.input.add(input);
        self.output.add(output);
        let is_known_session = turn.session.is_some_and(|session| !self.sessions.insert(session));
        self.later_turns += u64::from(is_known_session || turn.after.is_some());
        if !blocks.is_empty() {
            self.prompts.push(Prompt { micros, input, blocks });
        }
    }
}

impl Stats {
    /// Reads and describes a trace, and finds its hit ratio in a cache of `cache_tokens`.
    pub fn read(
        source: Source,
        options: &ReadOptions,
        cache_tokens: Option<u64>,
    ) -> Result<Self, ReadError> {
        let mut totals = Totals::default();
        let mut origin = read::scan(source, options, &mut |row| totals.add(row))?;
        let Totals { mut micros, input, output, mut prompts, later_turns, .. } = totals;
        micros.sort_unstable();
        prompts.sort_by_key(|prompt| prompt.micros);

        let (input_tokens, output_tokens) = (input.total(), output.total());
        let prompts = prompts.iter().map(|prompt| (prompt.input, &prompt.blocks[..]));
        let reuse = origin.block_size.map(|size| Reuse::measure(prompts, size, input_tokens));
        if reuse.is_none() && cache_tokens.is_some() {
            origin.notes.push("--cache-tokens has no answer: the trace has no block ids".into());
        }
        let reuse = reuse.as_ref();
        Ok(Self {
            version: VERSION,
            format: origin.format,
            requests: micros.len() as u64,
            later_turns,
            duration_s: origin.timed.then(|| timing::duration_s(&micros)),
            input_tokens,
            output_tokens,
            input_length: input.summarize(),
            output_length: output.summarize(),
            arrivals: Timing::measure(&micros, input_tokens, output_tokens),
            block_size: origin.block_size,
            distinct_blocks: reuse.map(Reuse::distinct_blocks),
            ideal_hit_ratio: reuse.map(Reuse::ideal_hit_ratio),
            logged_hit_ratio: origin.cached_tokens.map(|n| n as f64 / input_tokens.max(1) as f64),
            cache_tokens,
            lru_hit_ratio: reuse.zip(cache_tokens).map(|(reuse, size)| reuse.lru_hit_ratio(size)),
            hit_curve: reuse.map(Reuse::curve).unwrap_or_default(),
            notes: origin.notes,
        })
    }
}
