//! A table that a terminal and a page can both show.

use std::fmt;

use serde::Serialize;

use crate::words::plain;

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Table {
    head: Vec<String>,
    /// For each column, whether it holds numbers, which line up on the right.
    numeric: Vec<bool>,
    rows: Vec<Vec<String>>,
}

impl Table {
    /// `head` has the columns' names between `|`. One that starts with `>` holds numbers.
    pub(crate) fn new(head: &str, rows: impl IntoIterator<Item = Vec<String>>) -> Self {
        Self {
            head: head.split('|').map(|name| name.trim_start_matches('>').into()).collect(),
            numeric: head.split('|').map(|name| name.starts_with('>')).collect(),
            rows: rows.into_iter().collect(),
        }
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines = || std::iter::once(&self.head).chain(&self.rows);
        let widest = |column: usize| lines().map(|line| line[column].chars().count()).max();
        let widths: Vec<_> = (0..self.head.len()).filter_map(widest).collect();
        lines().try_for_each(|line| {
            let cells = line.iter().map(|cell| plain(cell)).zip(&widths).zip(&self.numeric);
            let cells = cells.map(|((cell, &width), numeric)| match numeric {
                true => format!("{cell:>width$}"),
                false => format!("{cell:<width$}"),
            });
            writeln!(f, "{}", cells.collect::<Vec<_>>().join("  ").trim_end())
        })
    }
}
