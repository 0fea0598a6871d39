//! Gathers rows into a trace: puts them in order and ties each turn to the one before.

use std::time::Duration;

use rustc_hash::FxHashMap;

use super::Origin;
use super::scan::Row;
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
        });
        Trace::new(requests.collect(), origin.block_size, origin.timed)
    }
}

/// For each of the sorted `rows`, the earlier one that it names or that is last in its session.
fn link(rows: &[Row], origin: &mut Origin) -> Vec<Option<Follows>> {
    let mut by_id = FxHashMap::default();
    let mut by_session = FxHashMap::default();
    let mut orphans = 0;
    let mut links = Vec::with_capacity(rows.len());
    for (position, row) in rows.iter().enumerate() {
        let named = row.turn.after.map(|id| by_id.get(&id).copied());
        orphans += usize::from(named == Some(None));
        let in_session = row.turn.session.and_then(|session| by_session.insert(session, position));
        by_id.extend(row.turn.id.map(|id| (id, position)));
        links.push(named.flatten().or(in_session).map(|request: usize| {
            let gap = Duration::from_micros(row.micros.abs_diff(rows[request].micros));
            let idle = rows[request].turn.elapsed.map(|elapsed| gap.saturating_sub(elapsed));
            Follows { request, think: row.turn.think.or(idle) }
        }));
    }
    if orphans > 0 {
        let what = "turns that follow no earlier request of the trace, and so start a conversation";
        origin.notes.push(format!("{what}: {orphans}"));
    }
    links
}
