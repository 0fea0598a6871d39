//! Results on stdout, and remarks about them on stderr.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};

use anyhow::Context;

/// Prints `result` as a table, or as one JSON object.
pub(crate) fn print(result: &(impl Display + serde::Serialize), json: bool) -> anyhow::Result<()> {
    let text = if json { serde_json::to_string(result)? } else { result.to_string() };
    to_stdout(|out| writeln!(out, "{text}"))
}

/// Lets `write` fill stdout. A reader that leaves early, as `head` does, is no error.
pub(crate) fn to_stdout(
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> anyhow::Result<()> {
    match write(&mut io::stdout().lock()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to stdout"),
    }
}

/// Tells the user what was passed over, assumed or lost.
pub(crate) fn notes(notes: &[String]) {
    notes.iter().for_each(|note| eprintln!("note: {note}"));
}
