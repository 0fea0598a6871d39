//! Turns that a file describes by the turn before them, as aiperf's and TraceLab's do.
//!
//! Such a row may hold only the tokens that it adds, and only a pause in place of a time. Rows are
//! held until the file ends, since a session's rows can stand anywhere in it, and then become
//! requests with whole prompts, times and block ids.

use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::collect::Links;
use super::error::{Fault, Place, Problem};
use super::history::{HistoryBlocks, block_size};
use super::scan::{OUT_OF_ORDER, Row, Scan, Turn};
use crate::{MAX_TOKENS, Text};

/// What the `input` of a later turn counts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum History {
    /// Its whole prompt.
    Included,
    /// The tokens after those that the `prefix` column counts.
    Stated,
    /// The tokens after the prompt and the answer before it, unless the rows show otherwise.
    Appended,
}

/// A row as the file has it.
pub(crate) struct Written {
    pub(crate) line: u64,
    pub(crate) micros: Option<i64>,
    pub(crate) prefix: u32,
    pub(crate) input: u32,
    pub(crate) output: u32,
    /// The file's names for its blocks.
    pub(crate) names: Vec<u64>,
    pub(crate) turn: Turn,
    pub(crate) round: Option<u32>,
    /// The pause between its answer and the next turn.
    pub(crate) wait: Option<Duration>,
    pub(crate) text: Option<Arc<Text>>,
}

/// The rows of a file that wait for its end.
pub(crate) struct Sessions {
    pub(crate) history: History,
    /// Whether times were read in Mooncake's unit only because the columns have its names.
    pub(crate) is_unit_assumed: bool,
    pub(crate) rows: Vec<Written>,
}

/// A row's place in its conversation.
#[derive(Clone, Copy)]
struct Placed {
    micros: i64,
    /// The tokens of the conversation that its prompt starts with.
    prefix: u32,
    prompt: u32,
    think: Option<Duration>,
}

impl Sessions {
    /// Passes every row on to `scan` as a request.
    pub(crate) fn resolve(mut self, scan: &mut Scan) -> Result<(), Problem> {
        let timed = scan.origin().timed || self.rows.iter().any(|row| row.micros.is_some());
        let (format, named_size) = (scan.origin().format, scan.origin().block_size);
        let mut latest = None;
        for row in &self.rows {
            if row.micros.is_some() && row.micros < latest {
                scan.tally(OUT_OF_ORDER, row.line);
            }
            latest = latest.max(row.micros);
        }
        self.sort_turns();
        let before = self.turns_before();
        if self.history == History::Appended {
            self.settle_history(&before, scan);
        }
        let has_names = self.rows.iter().any(|row| !row.names.is_empty());
        let has_pauses = self.rows.iter().any(|row| row.turn.think.is_some());
        if self.is_unit_assumed && self.history == History::Included && !has_names && !has_pauses {
            let reason = "these rows only resemble aiperf's, so their times could be in seconds, \
                          milliseconds or another unit; pass --time-unit s, ms, us, ns or days";
            return Err(at_line(Fault::Ambiguous(reason.into()), self.rows[0].line));
        }
        let mut placed: Vec<Option<Placed>> = Vec::with_capacity(self.rows.len());
        for (row, before) in self.rows.iter().zip(&before) {
            let before = before.and_then(|at| Some((&self.rows[at], placed[at]?)));
            let result = self.place(row, before, timed);
            if timed && row.micros.is_none() && result.as_ref().is_ok_and(|p| p.think.is_none()) {
                scan.tally(
                    "turns with no time and no pause, sent as the one before ends",
                    row.line,
                );
            }
            placed.push(result.as_ref().ok().copied());
            scan.tolerate(result.map(drop).map_err(|fault| at_line(fault, row.line)))?;
        }

        let makes_blocks = match self.history {
            History::Included => false,
            History::Stated => !has_names && before.iter().any(Option::is_some),
            History::Appended => true,
        };
        let named_size = named_size.filter(|_| has_names || scan.has_blocks());
        let tokens = placed.iter().flatten().map(|turn| u64::from(turn.prompt)).sum();
        let made_size = makes_blocks.then(|| block_size(tokens, named_size, scan)).transpose()?;
        scan.describe(format, timed, made_size.or(named_size));

        let mut order: Vec<_> = (0..).zip(placed).filter_map(|(at, p)| Some((at, p?))).collect();
        order.sort_by_key(|(_, turn)| turn.micros);
        let mut made = made_size.map(|size| HistoryBlocks::new(size, named_size, before));
        for (at, Placed { micros, prefix, prompt, think }) in order {
            let row = &mut self.rows[at];
            let names = std::mem::take(&mut row.names);
            let blocks = match &mut made {
                Some(made) => made.of_row(at, prefix, prompt, &names, scan),
                None => scan.chain(0, names),
            };
            let turn = Turn { think, ..row.turn };
            // The text of a row that only adds to its session is not its whole prompt.
            let text = row.text.take().filter(|_| self.history != History::Appended || prefix == 0);
            let request = Row { micros, input: prompt, output: row.output, blocks, turn, text };
            let result = scan.push(request, row.line).map_err(|fault| at_line(fault, row.line));
            scan.tolerate(result)?;
        }
        Ok(())
    }

    /// Puts each session's rows in the order of its turns: by round, or else by time, as far as all
    /// its rows have one. They stay on the positions that the session has in the file.
    fn sort_turns(&mut self) {
        let rows = &mut self.rows;
        if rows.iter().all(|row| row.micros.is_some() && row.round.is_none()) {
            return rows.sort_by_key(|row| row.micros);
        }
        let mut sessions: FxHashMap<u64, Vec<usize>> = FxHashMap::default();
        for (at, row) in rows.iter().enumerate() {
            row.turn.session.into_iter().for_each(|id| sessions.entry(id).or_default().push(at));
        }
        let mut source: Vec<usize> = (0..rows.len()).collect();
        for positions in sessions.into_values() {
            let mut sorted = positions.clone();
            if positions.iter().all(|&at| rows[at].round.is_some()) {
                sorted.sort_by_key(|&at| (rows[at].round, rows[at].micros));
            } else if positions.iter().all(|&at| rows[at].micros.is_some()) {
                sorted.sort_by_key(|&at| rows[at].micros);
            }
            positions.into_iter().zip(sorted).for_each(|(to, from)| source[to] = from);
        }
        let mut unsorted: Vec<_> = rows.drain(..).map(Some).collect();
        rows.extend(source.into_iter().filter_map(|from| unsorted[from].take()));
    }

    /// For each row, the earlier one that it names or that is last in its session.
    fn turns_before(&self) -> Vec<Option<usize>> {
        let mut links = Links::default();
        self.rows.iter().map(|row| links.next(&row.turn)).collect()
    }

    /// aiperf appends each row to its session. Other tools use the same keys for whole prompts,
    /// which show by starting with the block that the turn before starts with or, without ids and
    /// pauses, by being long enough to hold that turn.
    fn settle_history(&mut self, before: &[Option<usize>], scan: &mut Scan) {
        let is_whole = |row: &Written, before: &Written| {
            let same_start = row.names.first().is_some_and(|id| before.names.first() == Some(id))
                && row.input >= before.input;
            let block = scan.origin().block_size.unwrap_or(0);
            // A prompt of under one block has another id once it grows.
            let ids_tell = !before.names.is_empty() && before.input >= block;
            let is_logged = row.micros.is_some() && row.turn.think.is_none();
            same_start || !ids_tell && is_logged && row.input >= before.input + before.output
        };
        let pairs =
            self.rows.iter().zip(before).filter_map(|(row, &at)| Some((row, &self.rows[at?])));
        let turns = pairs.clone().count();
        let whole = pairs.filter(|(row, before)| is_whole(row, before)).count();
        // A history is cut now and then, and rows that only add tokens grow half of the time.
        if 3 * whole >= 2 * turns {
            self.history = History::Included;
            if turns > 0 {
                scan.note(format!(
                    "each row is read as a whole prompt, since {whole} of {turns} later turns \
                     contain the one before"
                ));
            }
        } else {
            scan.note(
                "as in aiperf, each row of a session is added to the prompt and the answer before \
                 it; if rows hold whole prompts, pass --columns input=input_length",
            );
        }
    }

    /// Works out the prompt and the time of `row` from the turn before it.
    fn place(
        &self,
        row: &Written,
        before: Option<(&Written, Placed)>,
        timed: bool,
    ) -> Result<Placed, Fault> {
        let prefix = match (self.history, before) {
            (History::Appended, Some((before, placed))) => placed.prompt + before.output,
            _ => row.prefix,
        };
        let prompt = prefix + row.input;
        if prompt > MAX_TOKENS {
            return Err(Fault::Bad(format!(
                "with the {prefix} tokens before it, the prompt is over the limit of {MAX_TOKENS}"
            )));
        }
        let Some((before, placed)) = before else {
            let untimed = || Fault::Bad("the time is missing, and the row follows no turn".into());
            let micros = row.micros.or((!timed).then_some(0)).ok_or_else(untimed)?;
            return Ok(Placed { micros, prefix, prompt, think: None });
        };
        let think = row.turn.think.or(before.wait);
        // TraceLab repeats the session's arrival in each row, which is no time of the turn's own.
        let micros = match row.micros.filter(|&own| Some(own) != before.micros) {
            Some(own) => own.max(placed.micros),
            None if timed => {
                placed.micros.saturating_add(think.unwrap_or_default().as_micros() as i64)
            }
            None => 0,
        };
        Ok(Placed { micros, prefix, prompt, think })
    }
}

fn at_line(fault: Fault, line: u64) -> Problem {
    fault.at(Place::of_line(line))
}
