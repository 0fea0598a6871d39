//! Why a trace could not be read, and where in the file.

use std::fmt;
use std::io::ErrorKind;

/// A trace that could not be read.
#[derive(Debug, thiserror::Error)]
#[error("{file}: {problem}{}", problem.way_out())]
pub struct ReadError {
    /// The file, or `stdin`.
    pub file: String,
    /// What is wrong with it.
    pub problem: Problem,
}

/// What is wrong with a trace file.
#[derive(Debug, thiserror::Error)]
pub enum Problem {
    /// It could not be opened, read or decompressed.
    #[error("{0}")]
    Io(std::io::Error),
    /// It holds no requests.
    #[error("no requests found")]
    Empty,
    /// It is in no known format, or the options do not suit it.
    #[error("{0}")]
    Format(String),
    /// One row makes no sense. `--skip-bad-rows` passes over it.
    #[error("{place}: {reason}")]
    BadRow {
        /// The offending cell.
        place: Place,
        /// What is wrong with it.
        reason: String,
    },
    /// The file can be read in two ways.
    #[error("{place}: {reason}")]
    Ambiguous {
        /// The first cell in doubt.
        place: Place,
        /// The two readings, and the flag that settles it.
        reason: String,
    },
}

impl Problem {
    fn way_out(&self) -> &'static str {
        if matches!(self, Self::BadRow { .. }) {
            " (--skip-bad-rows leaves out bad rows)"
        } else {
            ""
        }
    }
}

impl From<std::io::Error> for Problem {
    fn from(error: std::io::Error) -> Self {
        match error.kind() {
            ErrorKind::UnexpectedEof => {
                Self::Format(format!("the packed file is cut short: {error}"))
            }
            _ => Self::Io(error),
        }
    }
}

/// A position in a file, counted from one.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Place {
    /// The line.
    pub line: u64,
    /// The cell in a table, the byte in a line of JSON.
    pub column: usize,
    /// The column's name or the JSON key, where there is one.
    pub name: Option<String>,
}

impl Place {
    /// The start of a line.
    pub(crate) fn of_line(line: u64) -> Self {
        Self { line, column: 1, name: None }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "line {}, column {}", self.line, self.column)?;
        self.name.as_ref().map_or(Ok(()), |name| write!(f, " ({})", name.escape_debug()))
    }
}

/// What is wrong with a value, before its place is known.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    Bad(String),
    Ambiguous(String),
}

impl Fault {
    /// "`text` is not `what`".
    pub(crate) fn is_not(text: &str, what: &str) -> Self {
        Self::Bad(format!("{} is not {what}", excerpt(text)))
    }

    pub(crate) fn missing() -> Self {
        Self::Bad("the value is missing".into())
    }

    pub(crate) fn at(self, place: Place) -> Problem {
        match self {
            Self::Bad(reason) => Problem::BadRow { place, reason },
            Self::Ambiguous(reason) => Problem::Ambiguous { place, reason },
        }
    }
}

/// The start of a file's text, quoted and safe to print on a terminal.
pub(crate) fn excerpt(text: &str) -> String {
    const SHOWN: usize = 100;
    match text.char_indices().nth(SHOWN) {
        Some((cut, _)) => format!("{:?}...", &text[..cut]),
        None => format!("{text:?}"),
    }
}
