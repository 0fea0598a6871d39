//! JSON and JSONL files: the first record says which format the rest are in.

use std::borrow::Cow;
use std::io::BufRead;

use super::cells::{Cells, RowReader};
use super::error::{Fault, Place, Problem};
use super::layout::{Layout, unrecognised};
use super::number::Numbers;
use super::object::Object;
use super::options::Role;
use super::records::{Record, Records};
use super::scan::Scan;
use super::{Format, text, weka};
use crate::write::VERSION;

/// The key of our own header, whose value is the version.
const HEADER_KEY: &str = "terrace_trace";

enum Reader {
    Rows(Box<(Layout, RowReader)>),
    Weka,
    ShareGpt,
    Batch,
}

/// Whether JSON records could start on `line`. A bracket may also open a title such as "[Export]".
pub(crate) fn could_start(line: &[u8]) -> bool {
    let line = line.trim_ascii();
    let inside = line.strip_prefix(b"[").map(<[u8]>::trim_ascii);
    line.starts_with(b"{") || matches!(inside, Some([] | [b']'] | [b'{', ..]))
}

/// Reads `text`, which starts on line `first_line` of its file.
pub(crate) fn read(text: impl BufRead, first_line: u64, scan: &mut Scan) -> Result<(), Problem> {
    let mut records = Records::new(text, first_line);
    let mut record = Record::default();
    let mut reader = None;
    loop {
        let result = match records.next(&mut record) {
            Ok(false) => return Ok(()),
            Ok(true) => read_record(&record, &mut reader, scan),
            Err(problem) => Err(problem),
        };
        scan.tolerate(result)?;
    }
}

fn read_record(
    record: &Record,
    reader: &mut Option<Reader>,
    scan: &mut Scan,
) -> Result<(), Problem> {
    if super::is_comment(&record.bytes) {
        scan.tally(super::COMMENTS, record.line);
        return Ok(());
    }
    let object = match Object::parse(record) {
        Err(_) if record.ends_file && scan.origin().format == Format::Terrace => {
            let line = record.line;
            scan.note(format!("line {line} is cut short, as a crash leaves it, and was left out"));
            return Ok(());
        }
        parsed => parsed?,
    };
    let reader = match reader {
        Some(reader) => reader,
        None if object.json(HEADER_KEY).is_some() => {
            *reader = Some(rows(own_layout(&object)?, scan));
            return Ok(());
        }
        None => reader.insert(detect(&object, scan)?),
    };
    match reader {
        Reader::Rows(rows) => {
            let (layout, rows) = &mut **rows;
            rows.read(&JsonRow { layout, object: &object }, scan).map_err(|problem| {
                let line = record.line;
                object.json(HEADER_KEY).map_or(problem, |_| {
                    Problem::Format(format!(
                        "a second trace starts at line {line}; join traces with `terrace trace \
                         convert`, which keeps their ids apart"
                    ))
                })
            })
        }
        Reader::Weka => weka::read(&object, scan),
        Reader::ShareGpt => text::read_sharegpt(&object, scan),
        Reader::Batch => text::read_batch(&object, scan),
    }
}

fn rows(layout: Layout, scan: &mut Scan) -> Reader {
    Reader::Rows(Box::new((layout.clone(), RowReader::new(layout, b',', scan))))
}

fn detect(first: &Object, scan: &mut Scan) -> Result<Reader, Problem> {
    let has = |name: &str| first.json(name).is_some();
    if let Some(layout) = Layout::detect(scan.options, has) {
        return Ok(rows(layout, scan));
    }
    if scan.options.columns.0.is_empty() {
        if has("requests") && has("block_size") {
            return Ok(Reader::Weka);
        } else if has("conversations") {
            text::begin(Format::ShareGpt, scan);
            return Ok(Reader::ShareGpt);
        } else if has("custom_id") && has("body") {
            text::begin(Format::OpenAiBatch, scan);
            return Ok(Reader::Batch);
        }
    }
    let mut found: Vec<String> = first.keys().map(str::to_owned).collect();
    let paths = scan.options.columns.0.iter().map(|(_, name)| name);
    found.extend(paths.filter(|name| name.contains('.') && has(name)).cloned());
    Err(unrecognised(scan.options, &found))
}

/// The layout that our own header announces.
fn own_layout(header: &Object) -> Result<Layout, Problem> {
    // Without its header the rows mean nothing, so a bad one is never skipped.
    let fatal = |problem: Problem| Problem::Format(problem.to_string());
    let version = header.required(HEADER_KEY, positive).map_err(fatal)?;
    if version > VERSION {
        return Err(Problem::Format(format!(
            "this trace has version {version}, and this release reads up to {VERSION}; upgrade terrace"
        )));
    }
    let boolean = |text: &str| text.parse().map_err(|_| Fault::is_not(text, "true or false"));
    let timed = header.optional("timed", boolean).map_err(fatal)?.unwrap_or(true);
    Ok(Layout::terrace(timed, header.optional("block_size", positive).map_err(fatal)?))
}

/// A count of tokens in JSON.
pub(crate) fn tokens(text: &str) -> Result<u32, Fault> {
    Numbers::new(None, b',').tokens(text)
}

/// A whole number above zero in JSON.
pub(crate) fn positive(text: &str) -> Result<u32, Fault> {
    let number = tokens(text).ok().filter(|&number| number > 0);
    number.ok_or_else(|| Fault::is_not(text, "a positive whole number"))
}

struct JsonRow<'a> {
    layout: &'a Layout,
    object: &'a Object<'a>,
}

impl JsonRow<'_> {
    fn name(&self, role: Role) -> &str {
        self.layout.column(role).map_or("", |column| &column.name)
    }
}

impl Cells for JsonRow<'_> {
    fn text(&self, role: Role) -> Option<Cow<'_, str>> {
        let text = match self.object.text(self.name(role))? {
            Cow::Borrowed(text) => Cow::Borrowed(text.trim()),
            Cow::Owned(text) => Cow::Owned(text.trim().to_owned()),
        };
        Some(text).filter(|text| !text.is_empty())
    }

    fn place(&self, role: Role) -> Place {
        self.object.place(self.name(role))
    }

    fn line(&self) -> u64 {
        self.object.line()
    }
}
