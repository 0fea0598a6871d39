//! Any other table with named columns, read as leniently as a trace is.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use csv::ByteRecord;

use super::blank::is_blank;
use super::comment::is_comment;
use super::error::{Fault, Place, Problem, ReadError};
use super::layout::same_name;
use super::number::Numbers;
use super::table::{SEPARATORS, clean, io_error, reader};
use super::{ReadOptions, date, source};

const MAX_BYTES: u64 = 256 << 20;
/// The header is among this many first lines.
const HEAD_LINES: usize = 50;

/// One row of a table. Its cells are asked for by the names of their columns; a column that the
/// table lacks reads as empty, and so does `n/a` in any of its spellings.
pub struct SheetRow<'a> {
    names: Vec<String>,
    positions: BTreeMap<&'static str, Option<usize>>,
    record: ByteRecord,
    line: u64,
    numbers: Numbers,
    options: &'a ReadOptions<'a>,
}

/// Calls `each` with every row of the CSV file at `path`, and with the first of `kinds` whose
/// columns it has. Returns `false` if it has the columns of none.
pub fn read_sheet(
    path: &Path,
    options: &ReadOptions,
    kinds: &[&[&str]],
    mut each: impl FnMut(usize, &mut SheetRow) -> Result<(), Problem>,
) -> Result<bool, ReadError> {
    let mut read = || {
        let mut text = Vec::new();
        if source::text(File::open(path)?)?.take(MAX_BYTES + 1).read_to_end(&mut text)? as u64
            > MAX_BYTES
        {
            return Err(Problem::Format(format!("a table has at most {} MiB", MAX_BYTES >> 20)));
        }
        text.push(b'\n');
        let Some(Header { lines_above, end, separator, names, kind }) = Header::find(&text, kinds)
        else {
            return Ok(false);
        };
        let is_repeated = |&at: &usize| names[..at].iter().any(|name| same_name(name, &names[at]));
        if let Some(at) = (0..names.len()).filter(|&at| !names[at].is_empty()).find(is_repeated) {
            return Err(Problem::Format(format!("two columns are named {:?}", names[at])));
        }
        let numbers = Numbers::new(options.decimal, separator);
        let (positions, record) = Default::default();
        let mut row = SheetRow { names, positions, record, line: 0, numbers, options };
        let mut rows = reader(&text[end..], separator);
        while rows.read_byte_record(&mut row.record).map_err(io_error)? {
            row.line = lines_above as u64 + rows.position().line();
            if row.has_data()? {
                each(kind, &mut row)?;
            }
        }
        Ok(true)
    };
    // A trace's bad rows can be skipped, and their message says so; these cannot.
    let plain = |problem| match problem {
        Problem::BadRow { place, reason } => Problem::Format(format!("{place}: {reason}")),
        other => other,
    };
    read()
        .map_err(|problem| ReadError { file: path.display().to_string(), problem: plain(problem) })
}

struct Header {
    lines_above: usize,
    /// The byte after it.
    end: usize,
    separator: u8,
    names: Vec<String>,
    kind: usize,
}

impl Header {
    fn find(text: &[u8], kinds: &[&[&str]]) -> Option<Self> {
        let mut end = 0;
        let mut lines = text.split_inclusive(|&byte| byte == b'\n').take(HEAD_LINES).enumerate();
        lines.find_map(|(lines_above, line)| {
            end += line.len();
            SEPARATORS.into_iter().find_map(|separator| {
                let record = reader(line, separator).into_byte_records().next()?.ok()?;
                let cells = record.iter().take(1000);
                let names: Vec<_> = cells.map(|cell| clean(cell).into_owned()).collect();
                let has = |wanted: &&str| names.iter().any(|name| same_name(name, wanted));
                let kind = kinds.iter().position(|columns| columns.iter().all(has))?;
                Some(Self { lines_above, end, separator, names, kind })
            })
        })
    }
}

impl SheetRow<'_> {
    /// Its line in the file.
    pub fn line(&self) -> u64 {
        self.line
    }

    /// The text of a cell, unless it is empty.
    pub fn text(&mut self, column: &'static str) -> Option<Cow<'_, str>> {
        let position = self.position(column)?;
        Some(clean(self.record.get(position)?)).filter(|text| !is_blank(text))
    }

    /// The text of a cell that must have some.
    pub fn required(&mut self, column: &'static str) -> Result<String, Problem> {
        let text = self.text(column).map(Cow::into_owned);
        text.ok_or_else(|| self.bad(column, "the value is missing"))
    }

    /// A number that may have a fraction.
    pub fn number(&mut self, column: &'static str) -> Result<Option<f64>, Problem> {
        self.parsed(column, |numbers, text| numbers.real(text))
    }

    /// A whole number from 0 to [`MAX_TOKENS`](crate::MAX_TOKENS).
    pub fn count(&mut self, column: &'static str) -> Result<Option<usize>, Problem> {
        self.parsed(column, |numbers, text| match numbers.tokens(text) {
            Err(Fault::Bad(_)) => {
                Err(Fault::is_not(text, &format!("a whole number up to {}", crate::MAX_TOKENS)))
            }
            count => count.map(|count| count as usize),
        })
    }

    /// The year and month of a date.
    pub fn month(&mut self, column: &'static str) -> Result<Option<(i16, i8)>, Problem> {
        let order = self.options.date_order;
        self.parsed(column, |_, text| date::month(text, order))
    }

    /// The error for a cell that makes no sense.
    pub fn bad(&mut self, column: &'static str, reason: &str) -> Problem {
        Fault::Bad(reason.into()).at(self.place(column))
    }

    fn parsed<T>(
        &mut self,
        column: &'static str,
        parse: impl FnOnce(&mut Numbers, &str) -> Result<T, Fault>,
    ) -> Result<Option<T>, Problem> {
        let cell = self.position(column).and_then(|at| self.record.get(at)).map(clean);
        let value = cell.filter(|text| !is_blank(text)).map(|text| parse(&mut self.numbers, &text));
        value.transpose().map_err(|fault| fault.at(self.place(column)))
    }

    fn position(&mut self, column: &'static str) -> Option<usize> {
        let find = || self.names.iter().position(|name| same_name(name, column));
        *self.positions.entry(column).or_insert_with(find)
    }

    fn place(&mut self, column: &'static str) -> Place {
        let position = self.position(column).unwrap_or(0);
        Place { line: self.line, column: position + 1, name: Some(column.into()) }
    }

    /// Whether it is more than an empty row, a comment or the header again.
    fn has_data(&self) -> Result<bool, Problem> {
        let is_filled = |&at: &usize| !is_blank(&clean(&self.record[at]));
        let Some(last) = (0..self.record.len()).rfind(is_filled) else { return Ok(false) };
        let mut cells = self.record.iter().zip(&self.names);
        let first = self.record[0].trim_ascii();
        if is_filled(&0) && (first.starts_with(b"#") || last == 0 && is_comment(first))
            || cells.all(|(cell, name)| clean(cell) == **name)
        {
            return Ok(false);
        }
        let width = self.names.len();
        if last >= width {
            let place = Place { line: self.line, column: width + 1, name: None };
            return Err(
                Fault::Bad(format!("the row has {} cells, the header {width}", last + 1)).at(place)
            );
        }
        Ok(true)
    }
}
