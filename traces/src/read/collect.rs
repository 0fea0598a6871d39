//! Gathers rows into a trace: puts them in order and ties each turn to the one before.

use std::time::Duration;

use rustc_hash::FxHashMap;

use super::format::Origin;
use super::scan::{Row, Turn};
use crate::{Follows, Request, Trace};

/// Keeps the earliest rows of a file, and at most twice `limit` of them at any time.
pub(crate) struct Collector {
    rows: Vec<Row>,
    limit: usize,
    /// How many microseconds after the earliest row the others may lie.
    span: i64,
    /// The latest time that is kept. An earlier row can only lower it.
    horizon: i64,
}

impl Collector {
    pub(crate) fn new(limit: Option<usize>, until: Option<Duration>) -> Self {
        let span = until.and_then(|until| until.as_micros().try_into().ok()).unwrap_or(i64::MAX);
        Self { rows: Vec::new(), limit: limit.unwrap_or(usize::MAX), span, horizon: i64::MAX }
    }

    pub(crate) fn push(&mut self, row: Row) {
        self.horizon = self.horizon.min(row.micros.saturating_add(self.span));
        if row.micros > self.horizon {
            return;
        }
        self.rows.push(row);
        if self.rows.len() / 2 >= self.limit {
            self.keep_earliest();
        }
    }

    fn keep_earliest(&mut self) {
        if !self.rows.is_sorted_by_key(|row| row.micros) {
            self.rows.sort_by_key(|row| row.micros);
        }
        let in_time = self.rows.partition_point(|row| row.micros <= self.horizon);
        self.rows.truncate(self.limit.min(in_time));
    }

    pub(crate) fn finish(mut self, origin: &mut Origin) -> Trace {
        self.keep_earliest();
        let follows = link(&self.rows, origin);
        let start = self.rows.first().map_or(0, |first| first.micros);
        let requests = self.rows.into_iter().zip(follows).map(|(row, follows)| Request {
            arrival: Duration::from_micros(row.micros.abs_diff(start)),
            input_tokens: row.input,
            output_tokens: row.output,
            blocks: row.blocks,
            follows,
            calls_tool: row.turn.calls_tool,
            text: row.text,
        });
        Trace::new(requests.collect(), origin.block_size, origin.timed)
    }
}

/// Finds the turn before each of a series of rows.
#[derive(Default)]
pub(crate) struct Links {
    by_id: FxHashMap<u64, usize>,
    by_session: FxHashMap<u64, usize>,
    rows: usize,
    /// The rows that name a request which is none of those before them.
    orphans: usize,
}

impl Links {
    /// The position of the earlier row that the next one names, or that is last in its session.
    pub(crate) fn next(&mut self, turn: &Turn) -> Option<usize> {
        let named = turn.after.map(|id| self.by_id.get(&id).copied());
        self.orphans += usize::from(named == Some(None));
        let in_session = turn.session.and_then(|id| self.by_session.insert(id, self.rows));
        self.by_id.extend(turn.id.map(|id| (id, self.rows)));
        self.rows += 1;
        named.flatten().or(in_session)
    }
}

/// What each of the sorted `rows` waits for.
fn link(rows: &[Row], origin: &mut Origin) -> Vec<Option<Follows>> {
    let mut links = Links::default();
    let follows = rows.iter().map(|row| {
        let request = links.next(&row.turn)?;
        let gap = Duration::from_micros(row.micros.abs_diff(rows[request].micros));
        let idle = rows[request].turn.elapsed.map(|elapsed| gap.saturating_sub(elapsed));
        Some(Follows { request, think: row.turn.think.or(idle) })
    });
    let follows = follows.collect();
    if links.orphans > 0 {
        let what = "turns that follow no earlier request of the trace, and so start a conversation";
        origin.notes.push(format!("{what}: {}", links.orphans));
    }
    follows
}
