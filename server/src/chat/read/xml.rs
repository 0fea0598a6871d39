//! Reads a call of Qwen3.5 and Qwen3-Coder: `<function=NAME>`, a `<parameter=KEY>` for each
//! argument, and `</function>`.
//!
//! A value is bare text between two newlines, so only the tool's schema tells `1` from `"1"`. A
//! string is passed on as it comes, and any other value once it is complete.

use std::mem::take;

use serde::de::IgnoredAny;

use super::reader::{CallReader, Found, MAX_NAME_PART_BYTES, escaped, from_python};
use super::scanner::JsonScanner;
use crate::chat::format::{END_CALL, END_FUNCTION, END_PARAMETER, FUNCTION, PARAMETER};
use crate::chat::tool::{Signatures, is_name_char};
use crate::schema::{JsonType, Parameter};

/// The pairs of tags that end a value, with any blanks between them. A `</parameter>` that no tag
/// follows is a part of the value, and models sometimes leave it out.
const VALUE_ENDS: [(&str, &str); 5] = [
    (END_PARAMETER, PARAMETER),
    (END_PARAMETER, END_FUNCTION),
    (END_PARAMETER, END_CALL),
    (END_FUNCTION, END_CALL),
    ("\n", PARAMETER),
];
const MAX_BLANKS: usize = 32;

#[derive(Debug)]
enum XmlStage {
    /// Up to the end of the tool's name.
    Head,
    /// Before the first parameter.
    Opened,
    Key,
    Value(XmlValue),
    /// The arguments are one JSON object, as a schema that tags cannot follow has them.
    Json(JsonScanner),
    AfterJson,
    Ended,
}

#[derive(Debug)]
pub(crate) struct XmlReader {
    tools: Signatures,
    /// Whether `<tool_call>` came before it. If not, `<function=` did, and it must name a tool.
    is_marked: bool,
    /// Its place in `tools`.
    tool: Option<usize>,
    stage: XmlStage,
    /// The head, a key, or what may be the start of a tag.
    held: String,
    has_parameters: bool,
}

impl XmlReader {
    pub(crate) fn new(tools: Signatures, is_marked: bool) -> Self {
        let (stage, held) = (XmlStage::Head, String::new());
        Self { tools, is_marked, tool: None, stage, held, has_parameters: false }
    }

    /// As much of the name as the head has.
    fn name(&self) -> Option<&str> {
        if self.is_marked {
            self.held.trim_start().strip_prefix(FUNCTION)
        } else {
            Some(&self.held)
        }
    }

    fn may_go_on_to(&self, tags: &[&str], next: char) -> bool {
        let held = self.held.trim_start();
        let goes_on =
            |tag: &&str| tag.strip_prefix(held).is_some_and(|rest| rest.starts_with(next));
        held.is_empty() && next.is_whitespace() || tags.iter().any(goes_on)
    }

    /// Goes on after `tag`, and gives what that adds to the arguments.
    fn follow(&mut self, tag: &str) -> &'static str {
        self.held.clear();
        let is_closed = matches!(self.stage, XmlStage::AfterJson);
        self.stage = if tag == PARAMETER { XmlStage::Key } else { XmlStage::Ended };
        match tag {
            _ if tag == PARAMETER || is_closed => "",
            _ if self.has_parameters => "}",
            _ => "{}",
        }
    }

    fn start_value(&mut self) -> String {
        let held = take(&mut self.held);
        let (key, tool) = (held.trim(), self.tool.map(|tool| &self.tools[tool]));
        let parameter = tool.map(|tool| *tool.parameters.get(key).unwrap_or(&tool.others));
        self.stage = XmlStage::Value(XmlValue::new(parameter.unwrap_or_default()));
        let before = if std::mem::replace(&mut self.has_parameters, true) { ", " } else { "{" };
        format!("{before}\"{}\": ", escaped(key))
    }
}

impl CallReader for XmlReader {
    fn refuses(&self, next: char) -> bool {
        match (&self.stage, next) {
            _ if self.held.len() > MAX_NAME_PART_BYTES => true,
            (XmlStage::Head, _) => match self.name() {
                None => !self.may_go_on_to(&[FUNCTION], next),
                Some(name) if next == '>' => {
                    let is_known = self.tools.iter().any(|tool| tool.name == name);
                    name.is_empty() || !(self.is_marked || is_known)
                }
                Some(_) => !is_name_char(next),
            },
            (XmlStage::Opened, '{') => !self.held.trim_start().is_empty(),
            (XmlStage::Opened, _) => !self.may_go_on_to(&[PARAMETER, END_FUNCTION, END_CALL], next),
            (XmlStage::AfterJson, _) => !self.may_go_on_to(&[END_FUNCTION, END_CALL], next),
            (XmlStage::Json(scanner), '<') => !scanner.is_in_string(),
            _ => false,
        }
    }

    fn push(&mut self, next: char) -> Found {
        Found::Arguments(match (&mut self.stage, next) {
            (XmlStage::Head, '>') => {
                let name = self.name().unwrap_or_default().to_owned();
                self.tool = self.tools.iter().position(|tool| tool.name == name);
                (self.stage, self.held) = (XmlStage::Opened, String::new());
                return Found::Call(name, String::new());
            }
            (XmlStage::Opened, '{') => {
                self.stage = XmlStage::Json(JsonScanner::default());
                return self.push(next);
            }
            (XmlStage::Opened | XmlStage::AfterJson, '>' | '=') => {
                let tag = format!("{}{next}", self.held.trim_start());
                self.follow(&tag).into()
            }
            (XmlStage::Key, '>') => self.start_value(),
            (XmlStage::Json(scanner), _) => {
                if scanner.push(next) {
                    self.stage = XmlStage::AfterJson;
                }
                next.into()
            }
            (XmlStage::Value(value), _) => match value.push(next) {
                (json, Some(tag)) => json + self.follow(tag),
                (json, None) => json,
            },
            _ => {
                self.held.push(next);
                return Found::Nothing;
            }
        })
    }

    fn undecided(&self) -> Option<&str> {
        matches!(self.stage, XmlStage::Head).then_some(&self.held)
    }

    fn has_ended(&self) -> bool {
        matches!(self.stage, XmlStage::Ended)
    }
}

/// The value of one parameter.
#[derive(Debug)]
struct XmlValue {
    parameter: Parameter,
    has_begun: bool,
    /// Whether it is known to be a string, whose opening quote has been passed on.
    is_string: bool,
    text: String,
    /// Follows `text` for as long as it may be JSON, in whose strings a tag is no end.
    json: Option<JsonScanner>,
    /// What may be the start of its end.
    held: String,
}

impl XmlValue {
    fn new(parameter: Parameter) -> Self {
        let (text, held) = Default::default();
        Self { parameter, has_begun: false, is_string: false, text, json: None, held }
    }

    /// Gives more JSON, and the tag after the value if it has ended.
    fn push(&mut self, next: char) -> (String, Option<&'static str>) {
        if !std::mem::replace(&mut self.has_begun, true) && next == '\n' {
            return (String::new(), None);
        }
        if self.json.as_ref().is_some_and(JsonScanner::is_in_string) {
            match next {
                '\n' => self.json = None,
                _ => {
                    self.add(next);
                    return (String::new(), None);
                }
            }
        }
        self.held.push(next);
        while !self.held.is_empty() {
            match end_in(&self.held) {
                Some((tag, true)) => return (self.finish(), Some(tag)),
                Some((_, false)) => break,
                None => {
                    let first = self.held.remove(0);
                    self.add(first);
                }
            }
        }
        (
            if self.is_string || self.can_only_be_string() {
                self.pass_on()
            } else {
                String::new()
            },
            None,
        )
    }

    fn add(&mut self, next: char) {
        let Parameter { types, is_quoted } = self.parameter;
        let may_open_json = match next {
            '{' => types.has(JsonType::Object),
            '[' => types.has(JsonType::Array),
            _ => next == '"' && is_quoted,
        };
        if may_open_json && self.text.is_empty() && !self.is_string {
            self.json = Some(JsonScanner::default());
        }
        self.json.iter_mut().for_each(|json| _ = json.push(next));
        self.text.push(next);
    }

    fn can_only_be_string(&self) -> bool {
        let Parameter { types, is_quoted } = self.parameter;
        let is_past_null = || !types.has(JsonType::Null) || self.text.trim().len() > "null".len();
        !is_quoted && types.without(JsonType::Null) == JsonType::String.into() && is_past_null()
    }

    fn pass_on(&mut self) -> String {
        let quote = if std::mem::replace(&mut self.is_string, true) { "" } else { "\"" };
        format!("{quote}{}", escaped(&take(&mut self.text)))
    }

    fn finish(&mut self) -> String {
        let Parameter { types, is_quoted } = self.parameter;
        let json = from_python(self.text.trim());
        let fits = match JsonType::of_text(json) {
            JsonType::String => is_quoted,
            other => types.has(other) || !types.has(JsonType::String),
        };
        match !self.is_string && fits && serde_json::from_str::<IgnoredAny>(json).is_ok() {
            true => json.into(),
            false => self.pass_on() + "\"",
        }
    }
}

/// The last tag of an end that `text` may be the start of, and whether it is all of that end.
fn end_in(text: &str) -> Option<(&'static str, bool)> {
    let progress = |text: &str, (first, second): (&str, &'static str)| {
        let Some(rest) = text.strip_prefix(first) else {
            return first.starts_with(text).then_some((second, false));
        };
        let tag = if first == "\n" { rest } else { rest.trim_start() };
        let is_near = rest.len() - tag.len() <= MAX_BLANKS;
        (is_near && second.starts_with(tag)).then_some((second, tag == second))
    };
    let after_newline = text.strip_prefix('\n').unwrap_or(text);
    let each = |end: (&str, _)| progress(if end.0 == "\n" { text } else { after_newline }, end);
    VALUE_ENDS.into_iter().filter_map(each).max_by_key(|&(_, is_all)| is_all)
}
