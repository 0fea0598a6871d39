//! Cuts JSON into its records without parsing them, so that a file of any size streams.
//!
//! The records are the lines of JSONL, the items of one array, or indented objects in a row.

use std::io::{BufRead, Read};

use super::error::{Fault, Place, Problem};
use super::source::MAX_RECORD_BYTES;

/// The text of one record, and where it starts.
#[derive(Default)]
pub(crate) struct Record {
    pub(crate) bytes: Vec<u8>,
    pub(crate) line: u64,
    /// The bytes before it on its first line.
    pub(crate) indent: usize,
    /// Whether the file ends in it, with no line end.
    pub(crate) ends_file: bool,
}

#[derive(PartialEq)]
enum Shape {
    /// Not known until the first record is read.
    Unknown,
    Lines,
    Objects,
    Array,
}

pub(crate) struct Records<R> {
    text: R,
    shape: Shape,
    line: u64,
    indent: usize,
}

impl<R: BufRead> Records<R> {
    pub(crate) fn new(text: R, line: u64) -> Self {
        Self { text, shape: Shape::Unknown, line, indent: 0 }
    }

    /// Fills `record` with the next record, or with a line that is none. False at the end.
    pub(crate) fn next(&mut self, record: &mut Record) -> Result<bool, Problem> {
        record.bytes.clear();
        let Some(first) = self.skip_to_record()? else {
            if self.shape == Shape::Array {
                let place = Place { line: self.line, column: self.indent + 1, name: None };
                self.shape = Shape::Objects;
                return Err(Fault::Bad("the file ends before its array does".into()).at(place));
            }
            return Ok(false);
        };
        (record.line, record.indent) = (self.line, self.indent);
        if first == b'{' && self.shape != Shape::Lines {
            self.take_object(&mut record.bytes)?;
            if self.shape == Shape::Unknown {
                self.shape = if self.line == record.line { Shape::Lines } else { Shape::Objects };
            }
        } else {
            self.text.by_ref().take(MAX_RECORD_BYTES + 1).read_until(b'\n', &mut record.bytes)?;
            record.ends_file = record.bytes.pop_if(|last| *last == b'\n').is_none();
            (self.line, self.indent) = (self.line + 1, 0);
        }
        if record.bytes.len() as u64 > MAX_RECORD_BYTES {
            let (line, mib) = (record.line, MAX_RECORD_BYTES >> 20);
            return Err(Problem::Format(format!(
                "the record at line {line} is over {mib} MiB long; if it wraps the rows, save \
                 them as JSONL"
            )));
        }
        Ok(true)
    }

    /// Passes white space and the punctuation of an array, and returns the byte after them.
    fn skip_to_record(&mut self) -> Result<Option<u8>, Problem> {
        while let Some(&byte) = self.text.fill_buf()?.first() {
            match (byte, &self.shape) {
                (b' ' | b'\t' | b'\n', _) | (b',', Shape::Array) => {}
                (b'[', Shape::Unknown | Shape::Objects) => self.shape = Shape::Array,
                (b']', Shape::Array) => self.shape = Shape::Objects,
                _ => return Ok(Some(byte)),
            }
            self.text.consume(1);
            (self.line, self.indent) = after(byte, self.line, self.indent);
        }
        Ok(None)
    }

    /// Takes bytes up to the brace that closes the first one. It stops early where no valid JSON
    /// could go on, so that a broken first line of JSONL does not swallow the rest.
    fn take_object(&mut self, bytes: &mut Vec<u8>) -> Result<(), Problem> {
        let (mut depth, mut in_string, mut escaped) = (0_u64, false, false);
        let mut previous = b',';
        while bytes.len() as u64 <= MAX_RECORD_BYTES {
            let buffer = self.text.fill_buf()?;
            let mut taken = 0;
            let mut closed = buffer.is_empty();
            for &byte in buffer {
                let is_cut = match in_string {
                    true => byte == b'\n',
                    false => byte == b'{' && !matches!(previous, b',' | b':' | b'['),
                };
                if is_cut {
                    if self.shape == Shape::Unknown {
                        self.shape = Shape::Lines;
                    }
                    closed = true;
                    break;
                }
                taken += 1;
                (self.line, self.indent) = after(byte, self.line, self.indent);
                match byte {
                    _ if escaped => escaped = false,
                    b'\\' if in_string => escaped = true,
                    b'"' => in_string = !in_string,
                    b'{' if !in_string => depth += 1,
                    b'}' if !in_string => depth -= 1,
                    _ => {}
                }
                if !byte.is_ascii_whitespace() {
                    previous = byte;
                }
                if depth == 0 {
                    closed = true;
                    break;
                }
            }
            bytes.extend_from_slice(&buffer[..taken]);
            self.text.consume(taken);
            if closed {
                break;
            }
        }
        bytes.truncate(bytes.trim_ascii_end().len());
        Ok(())
    }
}

/// The line and indent after `byte`.
pub(crate) fn after(byte: u8, line: u64, indent: usize) -> (u64, usize) {
    if byte == b'\n' { (line + 1, 0) } else { (line, indent + 1) }
}
