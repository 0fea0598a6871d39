//! CSV files: finds the header and the separator, then reads row by row.

use std::borrow::Cow;
use std::io::{BufRead, Read};

use csv::ByteRecord;

use super::cells::{Cells, RowReader};
use super::comment::{COMMENTS, is_comment};
use super::error::{Fault, Place, Problem};
use super::layout::{ColumnLayout, same_name, unrecognised};
use super::options::{ReadOptions, Role};
use super::scan::Scan;
use super::source::MAX_RECORD_BYTES;

pub(super) const SEPARATORS: [u8; 4] = [b',', b';', b'\t', b'|'];

/// The line that names a table's columns.
pub(crate) struct Header {
    pub(crate) lines_above: usize,
    layout: ColumnLayout,
    separator: u8,
    names: Vec<String>,
    /// The position of each role's column.
    positions: [Option<usize>; Role::COUNT],
}

/// Reads `text`, which starts with the line of `header`.
pub(crate) fn read(header: Header, mut text: impl BufRead, scan: &mut Scan) -> Result<(), Problem> {
    text.skip_until(b'\n')?;
    let mut rows = RowReader::new(header.layout.clone(), header.separator, scan);
    // With a line end after the last row too, a row's line follows from where the row ends.
    let mut reader = reader(text.chain(&b"\n"[..]).take(MAX_RECORD_BYTES), header.separator);
    let mut record = ByteRecord::new();
    while reader.read_byte_record(&mut record).map_err(io_error)? {
        let breaks = record.as_slice().iter().filter(|&&byte| byte == b'\n').count() as u64;
        // A row whose quote is never closed has no line end, and only its start says where it is.
        let start = record.position().map_or(1, csv::Position::line) + 1;
        let line = header.lines_above as u64 + start.max(reader.position().line() - breaks);
        if reader.get_ref().limit() == 0 {
            let mib = MAX_RECORD_BYTES >> 20;
            return Err(Problem::Format(format!(
                "the row near line {line} is over {mib} MiB long"
            )));
        }
        reader.get_mut().set_limit(MAX_RECORD_BYTES);
        let row = TableRow { header: &header, record: &record, line };
        if breaks > 0 {
            row.check_quotes()?;
            scan.tally("rows that a quote carries over several lines", line);
        }
        let result = row.read(&mut rows, scan);
        scan.tolerate(result)?;
    }
    rows.finish(scan)
}

/// Reading bytes with rows of any width, the parser has no errors but those of its input.
pub(super) fn io_error(error: csv::Error) -> std::io::Error {
    match error.into_kind() {
        csv::ErrorKind::Io(error) => error,
        other => std::io::Error::other(format!("{other:?}")),
    }
}

pub(super) fn reader<R: Read>(text: R, separator: u8) -> csv::Reader<R> {
    csv::ReaderBuilder::new()
        .delimiter(separator)
        .has_headers(false)
        .flexible(true)
        .from_reader(text)
}

impl Header {
    /// The first of `lines` that, split by one of the separators, has the columns of a layout.
    pub(crate) fn find(lines: &[&[u8]], options: &ReadOptions) -> Result<Self, Problem> {
        let mut widest: Vec<String> = Vec::new();
        for (lines_above, &line) in lines.iter().enumerate() {
            for separator in SEPARATORS {
                let Some(Ok(record)) = reader(line, separator).into_byte_records().next() else {
                    continue;
                };
                let names: Vec<String> =
                    record.iter().map(|cell| clean(cell).into_owned()).collect();
                let has = |name: &str| names.iter().any(|other| same_name(other, name));
                if let Some(layout) = ColumnLayout::detect(options, has) {
                    let positions = positions(&layout, &names)?;
                    return Ok(Self { lines_above, layout, separator, names, positions });
                }
                let filled =
                    |names: &[String]| names.iter().filter(|name| !name.is_empty()).count();
                if filled(&names) > filled(&widest) {
                    widest = names;
                }
            }
        }
        Err(if lines.first().is_some_and(|line| line.starts_with(b"version https://git-lfs")) {
            Problem::Format("this is a Git LFS pointer, not the trace; run `git lfs pull`".into())
        } else if lines.iter().any(|line| line.contains(&0)) {
            Problem::Format("this is not text; a trace is CSV, JSON or JSONL".into())
        } else if widest.is_empty() {
            Problem::Empty
        } else {
            unrecognised(options, &widest)
        })
    }
}

fn positions(
    layout: &ColumnLayout,
    names: &[String],
) -> Result<[Option<usize>; Role::COUNT], Problem> {
    let mut positions = [None; Role::COUNT];
    for (position, column) in positions.iter_mut().zip(layout.columns()) {
        let Some(column) = column else { continue };
        let mut matches = (0..names.len()).filter(|&at| same_name(&names[at], &column.name));
        *position = matches.next();
        if matches.next().is_some() {
            return Err(Problem::Format(format!("two columns are named {:?}", column.name)));
        }
    }
    Ok(positions)
}

/// A cell without the space around it, or the quotes that a space before them hid from the parser.
pub(super) fn clean(cell: &[u8]) -> Cow<'_, str> {
    let cell = cell.trim_ascii();
    let bare = cell.strip_prefix(b"\"").and_then(|rest| rest.strip_suffix(b"\"")).unwrap_or(cell);
    match std::str::from_utf8(bare) {
        Ok(text) => Cow::Borrowed(text.trim()),
        Err(_) => String::from_utf8_lossy(bare),
    }
}

struct TableRow<'a> {
    header: &'a Header,
    record: &'a ByteRecord,
    line: u64,
}

impl TableRow<'_> {
    fn read(&self, rows: &mut RowReader, scan: &mut Scan) -> Result<(), Problem> {
        let is_filled = |cell: &[u8]| !cell.trim_ascii().is_empty();
        let Some(last) = (0..self.record.len()).rfind(|&at| is_filled(&self.record[at])) else {
            if self.record.len() > 1 {
                scan.tally("rows of empty cells, passed over", self.line);
            }
            return Ok(());
        };
        let first = self.record[0].trim_ascii();
        if first.starts_with(b"# ") || last == 0 && is_comment(first) {
            scan.tally(COMMENTS, self.line);
            return Ok(());
        }
        let width = self.header.names.len();
        if last >= width {
            let reason = format!("the row has {} cells, the header {width}", last + 1);
            return Err(Fault::Bad(reason).at(self.place_of(width)));
        }
        if first.eq_ignore_ascii_case(b"total") {
            return Err(Fault::Bad("a row of totals is not a request".into()).at(self.place_of(0)));
        }
        match rows.read(self, scan) {
            Err(_) if self.repeats_header() => {
                scan.tally("repeats of the header, passed over", self.line);
                Ok(())
            }
            result => result,
        }
    }

    /// Refuses a cell whose further lines are rows of the table, as a stray quote makes them. It is
    /// no bad row to be skipped, since the good ones in it would be lost too.
    fn check_quotes(&self) -> Result<(), Problem> {
        let Header { separator, names, positions, .. } = self.header;
        let is_row = |line: &[u8]| {
            let cells: Vec<&[u8]> = line.split(|byte| byte == separator).collect();
            let is_count = |role: Role| {
                positions[role as usize].is_some_and(|at| clean(cells[at]).parse::<u32>().is_ok())
            };
            cells.len() == names.len() && is_count(Role::Input) && is_count(Role::Output)
        };
        let holds_rows = |cell: &[u8]| cell.split(|&byte| byte == b'\n').skip(1).any(is_row);
        match self.record.iter().position(holds_rows) {
            Some(cell) => Err(Problem::Format(format!(
                "{}: a quote opens here and takes in the rows after it; close or remove it",
                self.place_of(cell)
            ))),
            None => Ok(()),
        }
    }

    fn repeats_header(&self) -> bool {
        let names = &self.header.names;
        self.record.len() == names.len()
            && self.record.iter().zip(names).all(|(cell, name)| same_name(&clean(cell), name))
    }

    fn place_of(&self, position: usize) -> Place {
        let name = self.header.names.get(position).cloned();
        Place { line: self.line, column: position + 1, name }
    }
}

impl Cells for TableRow<'_> {
    fn text(&self, role: Role) -> Option<Cow<'_, str>> {
        let cell = self.record.get(self.header.positions[role as usize]?)?;
        Some(clean(cell))
    }

    fn place(&self, role: Role) -> Place {
        self.place_of(self.header.positions[role as usize].unwrap_or(0))
    }

    fn line(&self) -> u64 {
        self.line
    }
}
