//! The formats that keep one request in a row, recognised by their column names.
//!
//! A layout says nothing of the container: Mooncake's keys are found in a CSV file too.

use super::error::{Problem, excerpt};
use super::format::Format;
use super::options::{Columns, ReadOptions, Role, TimeUnit};
use super::sessions::History;

/// The column names of a format, and what the format implies about them.
struct Known {
    format: Format,
    required: &'static [(Role, &'static str)],
    /// Of two names for one role, the later is preferred.
    optional: &'static [(Role, &'static str)],
    unit: Option<TimeUnit>,
    block_size: Option<u32>,
}

/// The first entry that fits wins.
const KNOWN: &[Known] = {
    use Role::*;
    &[
        Known {
            format: Format::Bailian,
            required: &[
                (Time, "timestamp"),
                (Input, "input_length"),
                (Output, "output_length"),
                (Blocks, "hash_ids"),
                (Id, "chat_id"),
                (After, "parent_chat_id"),
            ],
            optional: &[],
            unit: Some(TimeUnit::Seconds),
            block_size: Some(16),
        },
        // aiperf's sessions, whose later turns need neither a time nor ids.
        Known {
            format: Format::Mooncake,
            required: &[
                (Session, "session_id"),
                (Input, "input_length"),
                (Output, "output_length"),
            ],
            optional: &[(Time, "timestamp"), (Blocks, "hash_ids"), (Think, "delay")],
            unit: Some(TimeUnit::Millis),
            block_size: Some(512),
        },
        Known {
            format: Format::Mooncake,
            required: &[
                (Time, "timestamp"),
                (Input, "input_length"),
                (Output, "output_length"),
                (Blocks, "hash_ids"),
            ],
            optional: &[(Session, "session_id"), (Think, "delay")],
            unit: Some(TimeUnit::Millis),
            block_size: Some(512),
        },
        Known {
            format: Format::Azure,
            required: &[(Time, "TIMESTAMP"), (Input, "ContextTokens"), (Output, "GeneratedTokens")],
            optional: &[],
            unit: None,
            block_size: None,
        },
        Known {
            format: Format::BurstGpt,
            required: &[
                (Time, "Timestamp"),
                (Input, "Request tokens"),
                (Output, "Response tokens"),
            ],
            optional: &[(Session, "Session ID"), (Elapsed, "Elapsed time")],
            unit: Some(TimeUnit::Seconds),
            block_size: None,
        },
        Known {
            format: Format::Vidur,
            required: &[(Input, "num_prefill_tokens"), (Output, "num_decode_tokens")],
            optional: &[(Time, "arrived_at")],
            unit: Some(TimeUnit::Seconds),
            block_size: None,
        },
        Known {
            format: Format::TraceLab,
            required: &[(Prefix, "prefix_len"), (Input, "input_len"), (Output, "output_len")],
            optional: &[
                (Time, "arrival_time"),
                (Time, "arrival_time_ms"),
                (Session, "id"),
                (Session, "session_id"),
                (Round, "round_idx"),
                (Wait, "tool_wait_after_ms"),
            ],
            unit: Some(TimeUnit::Millis),
            block_size: None,
        },
        // Part of Mooncake's and Bailian's names. They differ in unit and block size, so a file
        // that only resembles them inherits neither.
        Known {
            format: Format::Mapped,
            required: &[(Input, "input_length"), (Output, "output_length")],
            optional: &[
                (Time, "timestamp"),
                (Blocks, "hash_ids"),
                (Session, "session_id"),
                (Think, "delay"),
            ],
            unit: None,
            block_size: None,
        },
        Known {
            format: Format::Mapped,
            required: &[],
            optional: &[],
            unit: None,
            block_size: None,
        },
    ]
};

/// A column that a file is read by.
#[derive(Clone)]
pub(crate) struct Column {
    pub(crate) name: String,
    /// Whether every row must have a value in it.
    pub(crate) required: bool,
}

/// How to read the rows of one file.
#[derive(Clone)]
pub(crate) struct ColumnLayout {
    pub(crate) format: Format,
    columns: [Option<Column>; Role::COUNT],
    /// The unit that the format gives its times.
    pub(crate) unit: Option<TimeUnit>,
    pub(crate) block_size: Option<u32>,
    pub(crate) history: History,
    /// Whether the file has a column of times. In JSON only a later row may show one.
    pub(crate) timed: bool,
    /// Whether its rows may depend on the turns before them, from the first one on.
    pub(crate) is_sessions: bool,
}

impl ColumnLayout {
    /// The layout of a file in which `has` says whether a column exists. The user's names replace
    /// a known format's one by one.
    pub(crate) fn detect(options: &ReadOptions, has: impl Fn(&str) -> bool) -> Option<Self> {
        let Columns(mapped) = &options.columns;
        let is_mapped = |role| mapped.iter().any(|(other, _)| *other == role);
        if !mapped.iter().all(|(_, name)| has(name)) {
            return None;
        }
        let known = KNOWN.iter().find(|known| {
            let named = |role| known.required.iter().any(|(other, _)| *other == role);
            known.required.iter().all(|&(role, name)| match is_mapped(role) {
                // The user's own lengths and sessions are no sign of any format.
                true => {
                    use Role::*;
                    !matches!(role, Prefix | Input | Output | Session) || has(name)
                }
                false => has(name),
            }) && [Role::Input, Role::Output].iter().all(|&role| named(role) || is_mapped(role))
        })?;
        let own = || known.required.iter().chain(known.optional);
        let is_own = |role, name| own().any(|&(one, own)| one == role && same_name(own, name));
        let is_renamed =
            |role| mapped.iter().any(|(one, name)| *one == role && !is_own(role, name));
        let mut layout = Self {
            format: known.format,
            columns: Default::default(),
            unit: known.unit.filter(|_| !is_renamed(Role::Time)),
            block_size: known.block_size.filter(|_| !is_mapped(Role::Blocks)),
            history: History::Included,
            timed: false,
            is_sessions: false,
        };
        for &(role, name) in known.optional {
            if layout.column(role).is_none() || has(name) {
                layout.set(role, name, role == Role::Time);
            }
        }
        for &(role, name) in known.required {
            layout.set(role, name, role.is_essential() || role == Role::Blocks);
        }
        for (role, name) in mapped {
            // TraceLab's pause follows its row, under whichever role it is named.
            let role =
                if *role == Role::Think && is_own(Role::Wait, name) { Role::Wait } else { *role };
            layout.set(role, name, role.is_essential());
        }

        let exists = |role| layout.column(role).is_some_and(|column| has(&column.name));
        let has_aiperf_keys = is_own(Role::Think, "delay") && !is_renamed(Role::Session);
        let history = match exists(Role::Prefix) {
            true => History::Stated,
            false if has_aiperf_keys && !is_mapped(Role::Input) => History::Appended,
            false => History::Included,
        };
        let timed = exists(Role::Time);
        let is_sessions = [Role::Prefix, Role::Round, Role::Wait].into_iter().any(exists)
            || has_aiperf_keys && exists(Role::Session);
        if !timed && !is_sessions {
            layout.columns[Role::Time as usize] = None;
        }
        Some(Self { history, timed, is_sessions, ..layout })
    }

    /// The rows of our own format, as its header describes them.
    pub(crate) fn terrace(timed: bool, block_size: Option<u32>) -> Self {
        let unit = Some(TimeUnit::Seconds);
        let mut layout = Self {
            format: Format::Terrace,
            columns: Default::default(),
            unit,
            block_size,
            history: History::Included,
            timed,
            is_sessions: false,
        };
        if timed {
            layout.set(Role::Time, "arrival_s", true);
        }
        layout.set(Role::Input, "input_tokens", true);
        layout.set(Role::Output, "output_tokens", true);
        layout.set(Role::Blocks, "blocks", false);
        layout.set(Role::Id, "id", false);
        layout.set(Role::After, "after", false);
        layout.set(Role::Think, "think_s", false);
        layout.set(Role::Finish, "finish_reason", false);
        layout
    }

    fn set(&mut self, role: Role, name: &str, required: bool) {
        self.columns[role as usize] = Some(Column { name: name.to_owned(), required });
    }

    pub(crate) fn column(&self, role: Role) -> Option<&Column> {
        self.columns[role as usize].as_ref()
    }

    /// Each role's column, indexed by role.
    pub(crate) fn columns(&self) -> &[Option<Column>; Role::COUNT] {
        &self.columns
    }
}

/// The error for a file whose column names, `found`, fit no layout.
pub(crate) fn unrecognised(options: &ReadOptions, found: &[String]) -> Problem {
    let has = |name: &str| found.iter().any(|other| same_name(other, name));
    let listed = excerpt(&found.join(", "));
    if let Some((role, name)) = options.columns.0.iter().find(|(_, name)| !has(name)) {
        return Problem::Format(format!("--columns {role}={name} names no column of {listed}"));
    }
    let near =
        KNOWN.iter().rev().filter(|known| known.format != Format::Mapped).find_map(|known| {
            let mut missing = known.required.iter().filter(|(_, name)| !has(name));
            let (_, name) = missing.next().filter(|_| missing.next().is_none())?;
            Some(format!(" (they resemble {}'s, but {name:?} is missing)", known.format))
        });
    Problem::Format(format!(
        "the columns {listed} are those of no known trace format{}; say which is which with \
         --columns time=NAME,input=NAME,output=NAME",
        near.unwrap_or_default()
    ))
}

/// Whether two column names differ at most in case, spaces and punctuation.
pub(crate) fn same_name(one: &str, other: &str) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = char> {
        name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase)
    }
    one == other || letters(one).eq(letters(other))
}

/// The unit that a column's name ends with, as in `arrival_ms` or `Time (s)`.
pub(crate) fn unit_in_name(name: &str) -> Option<TimeUnit> {
    let (_, last) =
        name.trim_end_matches([')', ']', ' ']).rsplit_once(['_', ' ', '(', '[', '-'])?;
    match last.to_ascii_lowercase().as_str() {
        "sec" | "secs" | "seconds" => Some(TimeUnit::Seconds),
        "millis" | "milliseconds" => Some(TimeUnit::Millis),
        short => short.parse().ok(),
    }
}
