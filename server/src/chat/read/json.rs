//! Reads one tool call as it is written: a JSON object, or Mistral's `name[ARGS]{...}`.
//!
//! If the name comes first, the arguments are passed on as they come, and like OpenAI's they can
//! then turn out not to be valid JSON. Any other object is judged once it is complete.

use serde_json::{Map, Value};

use super::reader::{CallReader, Found, MAX_NAME_PART_BYTES};
use super::scanner::JsonScanner;
use crate::chat::format::{CallFormat, MISTRAL_ARGS, MISTRAL_ID};
use crate::chat::tool::{Signatures, is_name_char};
use crate::text::dumps;

const ARGUMENTS: [&str; 2] = ["arguments", "parameters"];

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
pub(crate) struct JsonReader {
    text: String,
    ended: bool,
    in_list: bool,
    /// The tools, if no marker announced it. Only its name then tells it from an answer in JSON.
    must_name: Option<Signatures>,
    may_open_list: bool,
    may_start_with_name: bool,
    stage: CallStage,
    scanner: JsonScanner,
    /// The depth at which the arguments have ended.
    outer_depth: usize,
}

impl JsonReader {
    /// For the text after a marker of `format`.
    pub(crate) fn after_marker(format: CallFormat) -> Self {
        Self {
            may_open_list: format != CallFormat::Hermes,
            may_start_with_name: format.is_mistral(),
            ..Self::default()
        }
    }

    /// For an object, or a list of them, that no marker announced.
    pub(crate) fn unmarked(tools: Signatures) -> Self {
        Self { must_name: Some(tools), may_open_list: true, ..Self::default() }
    }

    /// For the text after a comma in a list of calls.
    pub(crate) fn next_in_list() -> Self {
        Self { in_list: true, ..Self::default() }
    }

    fn accepts(&self, name: &str) -> bool {
        self.must_name.as_ref().is_none_or(|tools| tools.iter().any(|tool| tool.name == name))
    }
}

impl CallReader for JsonReader {
    /// A closing tag may come before the last brace.
    fn refuses(&self, next: char) -> bool {
        match next {
            _ if self.scanner.depth() > 0 => next == '<' && !self.scanner.is_in_string(),
            '{' => self.stage == CallStage::Name && name_before_arguments(&self.text).is_none(),
            _ if self.stage == CallStage::Name => self.text.len() > MAX_NAME_PART_BYTES,
            '[' => !self.may_open_list,
            _ => !(next.is_whitespace() || self.may_start_with_name && is_name_char(next)),
        }
    }

    fn push(&mut self, next: char) -> Found {
        if self.scanner.depth() == 0 && next != '{' {
            if next == '[' && self.stage == CallStage::Head {
                (self.in_list, self.may_open_list, self.may_start_with_name) = (true, false, false);
            } else if !next.is_whitespace() {
                self.stage = CallStage::Name;
            }
            self.text.push(next);
            return Found::Nothing;
        }
        self.ended = self.scanner.push(next);
        if self.stage == CallStage::Name {
            let name = name_before_arguments(&self.text).unwrap_or_default().into();
            self.stage = CallStage::Arguments;
            return Found::Call(name, next.into());
        } else if self.undecided().is_some() {
            self.text.push(next);
        }
        match self.stage {
            CallStage::Arguments => {
                if self.scanner.depth() == self.outer_depth {
                    self.stage = CallStage::Tail;
                }
                Found::Arguments(next.into())
            }
            CallStage::Tail => Found::Nothing,
            CallStage::Head if self.scanner.depth() == 2 => {
                let opens_arguments = |(_, object): &(String, Map<String, Value>)| {
                    object.keys().next_back().is_some_and(|key| ARGUMENTS.contains(&key.as_str()))
                };
                let head = named(&format!("{}}}}}", self.text), |name| self.accepts(name));
                let head = head.filter(opens_arguments);
                self.outer_depth = 1;
                self.stage = if head.is_some() { CallStage::Arguments } else { CallStage::Unusual };
                head.map_or(Found::Nothing, |(name, _)| Found::Call(name, next.into()))
            }
            _ if self.ended => {
                let call = whole(&self.text, |name| self.accepts(name));
                call.inspect(|_| self.stage = CallStage::Tail).unwrap_or(Found::Nothing)
            }
            _ => Found::Nothing,
        }
    }

    fn undecided(&self) -> Option<&str> {
        (!matches!(self.stage, CallStage::Arguments | CallStage::Tail)).then_some(&self.text)
    }

    fn has_ended(&self) -> bool {
        self.ended
    }

    fn is_in_list(&self) -> bool {
        self.in_list
    }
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
