//! The `tojson` filter of `transformers`, which is Python's `json.dumps`.
//!
//! Jinja's own filter escapes `<`, `&` and `'` for HTML, which would change a tool's description.

use std::io::{self, Write};

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind};
use serde::Serialize;
use serde_json::Value;
use serde_json::ser::{Formatter, Serializer};

use super::capped::Capped;

/// Indenting can make a deeply nested value hundreds of times longer.
pub(super) const MAX_FILTER_BYTES: usize = 16 << 20;

pub(super) fn filter(value: &minijinja::Value, options: Kwargs) -> Result<String, Error> {
    let invalid = |cause: String| Error::new(ErrorKind::InvalidOperation, cause);
    let mut value = serde_json::to_value(value).map_err(|error| invalid(error.to_string()))?;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        value.sort_all_objects();
    }
    let mut style = Style::default();
    if let Some(width) = options.get::<Option<u8>>("indent")? {
        (style.indent, style.comma) = (Some(width.into()), ",".into());
    }
    if let Some(separators) = options.get::<Option<Vec<String>>>("separators")? {
        [style.comma, style.colon] =
            separators.try_into().map_err(|_| invalid("`separators` must be a pair".into()))?;
    }
    style.ascii = options.get::<Option<bool>>("ensure_ascii")? == Some(true);
    options.assert_all_used()?;
    style.write(&value, MAX_FILTER_BYTES).map_err(|error| invalid(error.to_string()))
}

/// `value` on one line, as templates write it.
pub(crate) fn dumps(value: &Value) -> String {
    Style::default().write(value, usize::MAX).expect("a JSON value can be written to memory")
}

struct Style {
    indent: Option<usize>,
    comma: String,
    colon: String,
    ascii: bool,
    depth: usize,
    /// Whether the list or object that closes next has an item.
    filled: bool,
}

impl Default for Style {
    fn default() -> Self {
        let (comma, colon) = (", ".into(), ": ".into());
        Self { indent: None, comma, colon, ascii: false, depth: 0, filled: false }
    }
}

impl Style {
    fn write(self, value: &Value, limit: usize) -> serde_json::Result<String> {
        let mut serializer = Serializer::with_formatter(Capped::new(limit), self);
        value.serialize(&mut serializer)?;
        Ok(serializer.into_inner().into_text())
    }

    fn new_line<W: Write + ?Sized>(&self, out: &mut W) -> io::Result<()> {
        self.indent.map_or(Ok(()), |width| write!(out, "\n{}", " ".repeat(width * self.depth)))
    }

    fn open<W: Write + ?Sized>(&mut self, out: &mut W, bracket: &[u8]) -> io::Result<()> {
        (self.depth, self.filled) = (self.depth + 1, false);
        out.write_all(bracket)
    }

    fn close<W: Write + ?Sized>(&mut self, out: &mut W, bracket: &[u8]) -> io::Result<()> {
        self.depth -= 1;
        if std::mem::replace(&mut self.filled, true) {
            self.new_line(out)?;
        }
        out.write_all(bracket)
    }
}

impl Formatter for Style {
    fn begin_array<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.open(out, b"[")
    }

    fn end_array<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.close(out, b"]")
    }

    fn begin_object<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.open(out, b"{")
    }

    fn end_object<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        self.close(out, b"}")
    }

    fn begin_array_value<W: Write + ?Sized>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        self.filled = true;
        out.write_all(if first { &[] } else { self.comma.as_bytes() })?;
        self.new_line(out)
    }

    fn begin_object_key<W: Write + ?Sized>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(out, first)
    }

    fn begin_object_value<W: Write + ?Sized>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(self.colon.as_bytes())
    }

    /// Rust's `Debug` turns to an exponent where Python does, but gives it no sign or padding.
    fn write_f64<W: Write + ?Sized>(&mut self, out: &mut W, value: f64) -> io::Result<()> {
        let text = format!("{value:?}");
        match text.split_once('e').and_then(|(m, e)| Some((m, e.parse::<i32>().ok()?))) {
            Some((mantissa, exponent)) => write!(out, "{mantissa}e{exponent:+03}"),
            None => out.write_all(text.as_bytes()),
        }
    }

    fn write_string_fragment<W: Write + ?Sized>(
        &mut self,
        out: &mut W,
        text: &str,
    ) -> io::Result<()> {
        if !self.ascii {
            return out.write_all(text.as_bytes());
        }
        text.encode_utf16().try_for_each(|unit| match unit {
            ..0x7f => out.write_all(&[unit as u8]),
            _ => write!(out, "\\u{unit:04x}"),
        })
    }
}
