//! What the readers of all formats have in common.

use std::fmt::Debug;

/// More than a name, an id and their markers take. Longer text is not held back as a call.
pub(super) const MAX_NAME_PART_BYTES: usize = 256;

/// What one more character has shown.
#[derive(Debug)]
pub(crate) enum Found {
    Nothing,
    /// A call's name, and the start of its arguments.
    Call(String, String),
    /// More of its arguments.
    Arguments(String),
}

pub(crate) trait CallReader: Debug + Send + Sync {
    /// Whether `next` cannot be a part of the call, which then ends before it.
    fn refuses(&self, next: char) -> bool;

    /// Takes a character that it does not refuse.
    fn push(&mut self, next: char) -> Found;

    /// All that it has read, until that is known to be a call.
    fn undecided(&self) -> Option<&str>;

    fn has_ended(&self) -> bool;

    /// Whether the call is an item of a JSON list.
    fn is_in_list(&self) -> bool {
        false
    }
}

/// `text` as it stands between the quotes of a JSON string.
pub(super) fn escaped(text: &str) -> String {
    let quoted = serde_json::Value::from(text).to_string();
    quoted[1..quoted.len() - 1].into()
}

/// A word of JSON for one of Python, in which some templates write earlier calls.
pub(super) fn from_python(text: &str) -> &str {
    match text {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        other => other,
    }
}
