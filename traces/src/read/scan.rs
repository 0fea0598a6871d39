//! The state of one reading: where rows go, the blocks named so far, and what to tell the user.

use std::borrow::Borrow;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::body::{Body, Texts};
use super::error::{Fault, Problem};
use super::format::{Format, Origin};
use super::options::ReadOptions;
use crate::{BlockId, MAX_SPAN, Text};

pub(crate) const OUT_OF_ORDER: &str = "rows out of time order, now sorted";

/// A request as a file gives it, before the rows are put in order.
pub(crate) struct Row {
    /// Its arrival, from an origin that only the file knows.
    pub(crate) micros: i64,
    pub(crate) input: u32,
    pub(crate) output: u32,
    pub(crate) blocks: Vec<BlockId>,
    pub(crate) turn: Turn,
    pub(crate) text: Option<Arc<Text>>,
}

/// What a row says about its conversation. See [`Role`](super::Role).
#[derive(Clone, Copy, Default)]
pub(crate) struct Turn {
    pub(crate) session: Option<u64>,
    pub(crate) id: Option<u64>,
    pub(crate) after: Option<u64>,
    pub(crate) think: Option<Duration>,
    pub(crate) elapsed: Option<Duration>,
    pub(crate) calls_tool: bool,
}

/// Whether this is what OpenAI's or Anthropic's API gives as the end of an answer that calls a tool.
pub(crate) fn is_tool_call(finish_reason: &str) -> bool {
    ["tool_calls", "tool_use", "function_call"]
        .iter()
        .any(|it| finish_reason.eq_ignore_ascii_case(it))
}

/// What comes before a block: another block, or the start of a prompt within a scope of names.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Before {
    Start(u32),
    Block(BlockId),
}

pub(crate) struct Scan<'a> {
    pub(crate) options: &'a ReadOptions<'a>,
    sink: &'a mut dyn FnMut(Row),
    origin: Origin,
    blocks: FxHashMap<(Before, u64), BlockId>,
    /// How many block ids have been given out, with or without a name.
    block_count: usize,
    /// Whether any row's ids have added up to its prompt.
    has_fitted: bool,
    /// Things that happen to many lines: what, how often, and on which line first.
    tallies: Vec<(&'static str, u64, u64)>,
    skipped: u64,
    first_skipped: Option<Problem>,
    rows: u64,
    /// The earliest and the latest arrival so far.
    extent: Option<(i64, i64)>,
    scopes: u32,
    texts: Texts,
}

impl<'a> Scan<'a> {
    pub(crate) fn new(options: &'a ReadOptions<'a>, sink: &'a mut dyn FnMut(Row)) -> Self {
        Self {
            options,
            sink,
            origin: Origin {
                format: Format::Mapped,
                timed: false,
                block_size: None,
                cached_tokens: None,
                notes: vec![],
            },
            blocks: FxHashMap::default(),
            block_count: 0,
            has_fitted: false,
            tallies: Vec::new(),
            skipped: 0,
            first_skipped: None,
            rows: 0,
            extent: None,
            scopes: 0,
            texts: Texts::default(),
        }
    }

    /// Says what kind of rows follow.
    pub(crate) fn describe(&mut self, format: Format, timed: bool, block_size: Option<u32>) {
        (self.origin.format, self.origin.timed, self.origin.block_size) =
            (format, timed, block_size);
    }

    pub(crate) fn origin(&self) -> &Origin {
        &self.origin
    }

    /// How many rows have been passed on.
    pub(crate) fn rows(&self) -> u64 {
        self.rows
    }

    /// Tells the user something about the whole file.
    pub(crate) fn note(&mut self, note: impl Into<String>) {
        self.origin.notes.push(note.into());
    }

    /// Counts `line` among the lines that are `what`.
    pub(crate) fn tally(&mut self, what: &'static str, line: u64) {
        match self.tallies.iter_mut().find(|(other, ..)| *other == what) {
            Some((_, count, _)) => *count += 1,
            None => self.tallies.push((what, 1, line)),
        }
    }

    /// Lets a bad row pass if the user asked for that.
    pub(crate) fn tolerate(&mut self, result: Result<(), Problem>) -> Result<(), Problem> {
        match result {
            Err(problem @ Problem::BadRow { .. }) if self.options.skip_bad_rows => {
                self.skipped += 1;
                self.first_skipped.get_or_insert(problem);
                Ok(())
            }
            other => other,
        }
    }

    /// A scope in which block names mean nothing that they mean elsewhere. Zero is the file's.
    pub(crate) fn new_scope(&mut self) -> u32 {
        self.scopes = self.scopes.wrapping_add(1);
        self.scopes
    }

    /// Ids for a prompt's blocks. A name stands for the same block only after the same prefix,
    /// which is all that a prefix cache can use.
    pub(crate) fn chain(&mut self, scope: u32, names: Vec<u64>) -> Vec<BlockId> {
        let mut before = Before::Start(scope);
        let mut ids = Vec::with_capacity(names.len());
        for name in names {
            let next = BlockId::new(self.block_count);
            let id = *self.blocks.entry((before, name)).or_insert(next);
            self.block_count += usize::from(id == next);
            before = Before::Block(id);
            ids.push(id);
        }
        ids
    }

    /// An id for a block that the file has no name for.
    pub(crate) fn new_block(&mut self) -> BlockId {
        BlockId::new(self.new_blocks(1))
    }

    /// The index of the first of `count` such ids in a row.
    pub(crate) fn new_blocks(&mut self, count: usize) -> usize {
        self.block_count += count;
        self.block_count - count
    }

    /// The text of a request, if the user wants it and it has one.
    pub(crate) fn keep_text<B: Borrow<Body>>(
        &mut self,
        body: impl FnOnce() -> Option<B>,
    ) -> Option<Arc<Text>> {
        self.options.keep_text.then(body)?.map(|body| self.texts.keep(body.borrow()))
    }

    /// Counts prompt tokens that a log says were cached.
    pub(crate) fn count_cached(&mut self, tokens: u32) {
        *self.origin.cached_tokens.get_or_insert(0) += u64::from(tokens);
    }

    /// Whether any block has an id yet.
    pub(crate) fn has_blocks(&self) -> bool {
        self.block_count > 0
    }

    /// Checks that `ids` blocks make a prompt of `input` tokens, with or without a partial one.
    pub(crate) fn check_block_count(
        &mut self,
        ids: usize,
        input: u32,
        line: u64,
    ) -> Result<(), Fault> {
        let fits =
            |size: u32| ids == (input / size) as usize || ids == input.div_ceil(size) as usize;
        let size = self.origin.block_size;
        if ids == 0 && size.is_none() || size.is_some_and(fits) {
            self.has_fitted |= ids > 0;
            return Ok(());
        }
        let is_ours = self.origin.format == Format::Terrace;
        if ids == 0 && !is_ours {
            self.tally("rows with an empty list of block ids, which share nothing", line);
            return Ok(());
        }
        let is_short = size.is_some_and(|size| ids < (input / size) as usize);
        if is_short && (is_ours || self.options.block_size.is_some()) {
            if !is_ours {
                self.tally("rows whose block ids cover only the start of the prompt", line);
            }
            return Ok(());
        }
        let doubt = match size {
            Some(size) => format!("{ids} ids do not make {input} tokens in blocks of {size}"),
            None => format!("the file does not say how many tokens each of these {ids} ids covers"),
        };
        let guess = (0..16).map(|power| 1 << power).find(|&size| fits(size));
        let hint = guess.map(|size| format!(" ({size} would fit this row)")).unwrap_or_default();
        let reason = format!("{doubt}; pass the right size as --trace-block-size{hint}");
        // Until one row has fitted, it is the size that is in doubt and not the row.
        let is_settled = self.has_fitted || self.has_blocks();
        Err(if is_settled { Fault::Bad(reason) } else { Fault::Ambiguous(reason) })
    }

    /// Passes on a row, unless its time is absurdly far from the others.
    pub(crate) fn push(&mut self, row: Row, line: u64) -> Result<(), Fault> {
        let (earliest, latest) = self.extent.unwrap_or((row.micros, row.micros));
        let extent = (earliest.min(row.micros), latest.max(row.micros));
        if u128::from(extent.0.abs_diff(extent.1)) > MAX_SPAN.as_micros() {
            let reason = "this time is over 100 years from another one; check --time-unit";
            return Err(Fault::Bad(reason.into()));
        }
        self.extent = Some(extent);
        // A recording is written as answers end, and agents run side by side.
        if row.micros < latest && !matches!(self.origin.format, Format::Terrace | Format::Weka) {
            self.tally(OUT_OF_ORDER, line);
        }
        if row.input == 0 || row.output == 0 {
            self.tally("rows with no prompt or no answer, as failed requests have, kept", line);
        }
        self.rows += 1;
        (self.sink)(row);
        Ok(())
    }

    pub(crate) fn finish(mut self) -> Result<Origin, Problem> {
        let Some((earliest, latest)) = self.extent else {
            return Err(self.first_skipped.unwrap_or(Problem::Empty));
        };
        let seconds = (latest - earliest) as f64 / 1e6;
        let unit_assumed =
            self.origin.format == Format::Mooncake && self.options.time_unit.is_none();
        if unit_assumed && seconds > 0.0 && (self.rows - 1) as f64 / seconds > 100.0 {
            self.note(format!(
                "in Mooncake's milliseconds all {} requests arrive within {seconds} s; if the \
                 times are seconds, pass --time-unit s",
                self.rows
            ));
        }
        for (what, count, line) in &self.tallies {
            self.origin.notes.push(format!("{what}: {count}, the first at line {line}"));
        }
        if let Some(first) = self.first_skipped.take() {
            self.note(format!("bad rows left out: {}, the first at {first}", self.skipped));
        }
        self.origin.block_size = self.origin.block_size.filter(|_| self.has_blocks());
        Ok(self.origin)
    }
}
