//! Jinja's `string` filter, which is Python's `str`. SmolLM3's template lists tools with it.
//!
//! minijinja's own differs in floats with an exponent, and in characters that do not print.

use std::io::{self, Write};

use minijinja::value::ValueKind;
use minijinja::{Error, ErrorKind};
use serde_json::Value;

use super::capped::Capped;
use super::python_json::{MAX_FILTER_BYTES, dumps};

pub(super) fn filter(value: &minijinja::Value) -> Result<String, Error> {
    if !matches!(value.kind(), ValueKind::Map | ValueKind::Seq | ValueKind::Number) {
        return Ok(value.to_string());
    }
    let invalid = |cause: String| Error::new(ErrorKind::InvalidOperation, cause);
    let value = serde_json::to_value(value).map_err(|error| invalid(error.to_string()))?;
    let mut text = Capped::new(MAX_FILTER_BYTES);
    write_repr(&mut text, &value).map_err(|error| invalid(error.to_string()))?;
    Ok(text.into_text())
}

fn write_repr(out: &mut Capped, value: &Value) -> io::Result<()> {
    let comma = |index: usize| if index == 0 { "" } else { ", " };
    match value {
        Value::Null => write!(out, "None"),
        Value::Bool(true) => write!(out, "True"),
        Value::Bool(false) => write!(out, "False"),
        Value::Number(_) => write!(out, "{}", dumps(value)),
        Value::String(text) => write_string(out, text),
        Value::Array(items) => {
            write!(out, "[")?;
            for (index, item) in items.iter().enumerate() {
                write!(out, "{}", comma(index))?;
                write_repr(out, item)?;
            }
            write!(out, "]")
        }
        Value::Object(fields) => {
            write!(out, "{{")?;
            for (index, (key, item)) in fields.iter().enumerate() {
                write!(out, "{}", comma(index))?;
                write_string(out, key)?;
                write!(out, ": ")?;
                write_repr(out, item)?;
            }
            write!(out, "}}")
        }
    }
}

fn write_string(out: &mut Capped, text: &str) -> io::Result<()> {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    write!(out, "{quote}")?;
    for next in text.chars() {
        match (next, u32::from(next)) {
            _ if next == quote => write!(out, "\\{next}"),
            ('\\' | '\n' | '\r' | '\t', _) => write!(out, "{}", next.escape_default()),
            _ if is_printable(next) => write!(out, "{next}"),
            (_, code @ ..=0xff) => write!(out, "\\x{code:02x}"),
            (_, code @ ..=0xffff) => write!(out, "\\u{code:04x}"),
            (_, code) => write!(out, "\\U{code:08x}"),
        }?;
    }
    write!(out, "{quote}")
}

/// Rust escapes the same characters as Python, and also a combining mark that starts a string.
fn is_printable(next: char) -> bool {
    match next.is_ascii() {
        true => !next.is_ascii_control(),
        false => format!("a{next}").escape_debug().count() == 2,
    }
}
