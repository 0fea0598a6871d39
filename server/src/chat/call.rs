//! Reads the JSON object of one tool call as it is written.
//!
//! If the name comes first, the arguments are passed on as they come, and like OpenAI's they can
//! then turn out not to be valid JSON. Any other object is judged once it is complete.

use serde_json::{Map, Value};

use crate::text::dumps;

const ARGUMENTS: [&str; 2] = ["arguments", "parameters"];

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
    stage: CallStage,
    depth: usize,
    in_string: bool,
    escaped: bool,
}

impl CallReader {
    /// Whether `next` cannot be a part of it, as when a closing tag comes before the last brace.
    pub(super) fn refuses(&self, next: char) -> bool {
        match self.depth {
            0 => next != '{' && !next.is_whitespace(),
            _ => next == '<' && !self.in_string,
        }
    }

    pub(super) fn is_call(&self) -> bool {
        matches!(self.stage, CallStage::Arguments | CallStage::Tail)
    }

    /// Takes a character that it does not refuse. `accepts` says whether a name is a tool's.
    pub(super) fn push(&mut self, next: char, accepts: impl Fn(&str) -> bool) -> Found {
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
                self.stage = if self.depth == 1 { CallStage::Tail } else { CallStage::Arguments };
                Found::Argument
            }
            CallStage::Tail => Found::Nothing,
            CallStage::Head if self.depth == 2 => {
                let opens_arguments = |(_, object): &(String, Map<String, Value>)| {
                    object.keys().next_back().is_some_and(|key| ARGUMENTS.contains(&key.as_str()))
                };
                let head = named(&format!("{}}}}}", self.text), accepts).filter(opens_arguments);
                self.stage = if head.is_some() { CallStage::Arguments } else { CallStage::Unusual };
                head.map_or(Found::Nothing, |(name, _)| Found::Call(name, next.into()))
            }
            _ if self.ended => whole(&self.text, accepts).unwrap_or(Found::Nothing),
            _ => Found::Nothing,
        }
    }
}

fn named(text: &str, accepts: impl Fn(&str) -> bool) -> Option<(String, Map<String, Value>)> {
    let object: Map<String, Value> = serde_json::from_str(text).ok()?;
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
