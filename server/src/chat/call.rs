//! Reads one tool call as it is written: a JSON object, or Mistral's `name[ARGS]{...}`.
//!
//! If the name comes first, the arguments are passed on as they come, and like OpenAI's they can
//! then turn out not to be valid JSON. Any other object is judged once it is complete.

use serde_json::{Map, Value};

use super::format::{CallFormat, MISTRAL_ARGS, MISTRAL_ID};
use crate::text::dumps;

const ARGUMENTS: [&str; 2] = ["arguments", "parameters"];
/// More than a name, an id and their markers take. Longer text is not held back as a call.
const MAX_NAME_PART_BYTES: usize = 256;

/// What one more character has shown.
#[derive(Debug)]
pub(super) enum Found {
    Nothing,
    /// A call's name, and the start of its arguments.
    Call(String, String),
    /// The character belongs to the arguments.
    Argument,
}

#[derive(Debug, Default, PartialEq, Eq)]
enum CallStage {
    /// Before any nested value.
    #[default]
    Head,
    /// In `name[ARGS]`, with no object around it.
    Name,
    Arguments,
    /// After the arguments.
    Tail,
    /// It does not begin with a name and then arguments.
    Unusual,
}

#[derive(Debug, Default)]
pub(super) struct CallReader {
    /// All of it, until it is known to be a call.
    pub(super) text: String,
    pub(super) ended: bool,
    /// Whether it is an item of a JSON list.
    pub(super) in_list: bool,
    /// Whether a marker announced it. If none did, only its name tells it from an answer in JSON.
    is_marked: bool,
    may_open_list: bool,
    may_start_with_name: bool,
    stage: CallStage,
    depth: usize,
    /// The depth at which the arguments have ended.
    outer_depth: usize,
    in_string: bool,
    escaped: bool,
}

impl CallReader {
    /// For the text after a marker of `format`.
    pub(super) fn after_marker(format: CallFormat) -> Self {
        Self {
            is_marked: true,
            may_open_list: format != CallFormat::Hermes,
            may_start_with_name: format.is_mistral(),
            ..Self::default()
        }
    }

    /// For an object, or a list of them, that no marker announced.
    pub(super) fn unmarked() -> Self {
        Self { may_open_list: true, ..Self::default() }
    }

    /// For the text after a comma in a list of calls.
    pub(super) fn next_in_list() -> Self {
        Self { is_marked: true, in_list: true, ..Self::default() }
    }

    /// Whether `next` cannot be a part of it, as when a closing tag comes before the last brace.
    pub(super) fn refuses(&self, next: char) -> bool {
        match next {
            _ if self.depth > 0 => next == '<' && !self.in_string,
            '{' => self.stage == CallStage::Name && name_before_arguments(&self.text).is_none(),
            _ if self.stage == CallStage::Name => self.text.len() > MAX_NAME_PART_BYTES,
            '[' => !self.may_open_list,
            _ => !(next.is_whitespace() || self.may_start_with_name && is_name_char(next)),
        }
    }

    pub(super) fn is_call(&self) -> bool {
        matches!(self.stage, CallStage::Arguments | CallStage::Tail)
    }

    /// Takes a character that it does not refuse. `names` are those of the tools.
    pub(super) fn push(&mut self, next: char, names: &[String]) -> Found {
        if self.depth == 0 && next != '{' {
            if next == '[' && self.stage == CallStage::Head {
                (self.in_list, self.may_open_list, self.may_start_with_name) = (true, false, false);
            } else if !next.is_whitespace() {
                self.stage = CallStage::Name;
            }
            self.text.push(next);
            return Found::Nothing;
        } else if self.stage == CallStage::Name {
            let name = name_before_arguments(&self.text).unwrap_or_default().into();
            (self.stage, self.depth, self.outer_depth) = (CallStage::Arguments, 1, 0);
            return Found::Call(name, next.into());
        }
        let is_marked = self.is_marked;
        let accepts = |name: &str| is_marked || names.iter().any(|known| known == name);
        let before = self.depth;
        match next {
            _ if std::mem::take(&mut self.escaped) => {}
            '\\' => self.escaped = self.in_string,
            '"' => self.in_string = !self.in_string,
            '{' | '[' if !self.in_string => self.depth += 1,
            '}' | ']' if !self.in_string => self.depth -= 1,
            _ => {}
        }
        self.ended = (before, self.depth) == (1, 0);
        if !self.is_call() {
            self.text.push(next);
        }
        match self.stage {
            CallStage::Arguments => {
                self.stage = if self.depth == self.outer_depth {
                    CallStage::Tail
                } else {
                    CallStage::Arguments
                };
                Found::Argument
            }
            CallStage::Tail => Found::Nothing,
            CallStage::Head if self.depth == 2 => {
                let opens_arguments = |(_, object): &(String, Map<String, Value>)| {
                    object.keys().next_back().is_some_and(|key| ARGUMENTS.contains(&key.as_str()))
                };
                let head = named(&format!("{}}}}}", self.text), accepts).filter(opens_arguments);
                self.outer_depth = 1;
                self.stage = if head.is_some() { CallStage::Arguments } else { CallStage::Unusual };
                head.map_or(Found::Nothing, |(name, _)| Found::Call(name, next.into()))
            }
            _ if self.ended => whole(&self.text, accepts).unwrap_or(Found::Nothing),
            _ => Found::Nothing,
        }
    }
}

/// Whether the name of a tool may have this character.
pub(crate) fn is_name_char(next: char) -> bool {
    next.is_alphanumeric() || "_-.:/".contains(next)
}

/// The name in `name[ARGS]` or `name[CALL_ID]id[ARGS]`.
fn name_before_arguments(text: &str) -> Option<&str> {
    let text = text.trim().strip_suffix(MISTRAL_ARGS)?;
    let (name, id) = text.split_once(MISTRAL_ID).unwrap_or((text, ""));
    name.chars().chain(id.chars()).all(is_name_char).then_some(name)
}

/// The object in `text`, which may follow the opening of a list, and its name.
fn named(text: &str, accepts: impl Fn(&str) -> bool) -> Option<(String, Map<String, Value>)> {
    let object: Map<String, Value> = serde_json::from_str(&text[text.find('{')?..]).ok()?;
    let name = object.get("name")?.as_str().filter(|name| accepts(name))?;
    Some((name.into(), object))
}

fn whole(text: &str, accepts: impl Fn(&str) -> bool) -> Option<Found> {
    let (name, object) = named(text, accepts)?;
    let arguments = match ARGUMENTS.iter().find_map(|&key| object.get(key)) {
        Some(Value::String(encoded)) => encoded.clone(),
        Some(arguments @ Value::Object(_)) => dumps(arguments),
        Some(Value::Null) => "{}".into(),
        None if object.len() == 1 => "{}".into(),
        _ => return None,
    };
    Some(Found::Call(name, arguments))
}
