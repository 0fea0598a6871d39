//! The formats in which models write tool calls.

use std::str::FromStr;

use serde_json::Value;

pub(crate) const CALL: &str = "<tool_call>";
pub(super) const END_CALL: &str = "</tool_call>";
pub(crate) const PYTHON_TAG: &str = "<|python_tag|>";
pub(crate) const GRANITE_CALLS: &str = "<|tool_call|>";
pub(crate) const MISTRAL_CALLS: &str = "[TOOL_CALLS]";
pub(crate) const MISTRAL_ID: &str = "[CALL_ID]";
pub(crate) const MISTRAL_ARGS: &str = "[ARGS]";

/// How a model writes a tool call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallFormat {
    /// `<tool_call>{"name": ..., "arguments": ...}</tool_call>`, anywhere in the answer.
    Hermes,
    /// `{"name": ..., "parameters": ...}` as the whole answer.
    Llama3,
    /// `<|tool_call|>[{"name": ..., "arguments": ...}]`. The marker may be `<tool_call>`, or be
    /// left out at the start of the answer.
    Granite,
    /// `[TOOL_CALLS][{"name": ..., "arguments": ...}]`
    Mistral,
    /// `[TOOL_CALLS]name[ARGS]{...}` for each call, as in Mistral's newer templates.
    MistralArgs,
}

impl FromStr for CallFormat {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "hermes" => Ok(Self::Hermes),
            "llama3_json" => Ok(Self::Llama3),
            "granite" => Ok(Self::Granite),
            "mistral" => Ok(Self::Mistral),
            _ => Err("expected hermes, llama3_json, granite or mistral"),
        }
    }
}

impl CallFormat {
    pub(super) const ALL: [Self; 5] =
        [Self::Hermes, Self::Llama3, Self::Granite, Self::Mistral, Self::MistralArgs];

    pub(super) fn is_mistral(self) -> bool {
        matches!(self, Self::Mistral | Self::MistralArgs)
    }

    /// What comes before and after the arguments in a call of the tool `name`.
    pub(crate) fn frame(self, name: &str) -> (String, String) {
        let object = |key: &str| format!("{{\"name\": {}, \"{key}\": ", Value::from(name));
        match self {
            Self::Hermes => (format!("{CALL}\n{}", object("arguments")), format!("}}\n{END_CALL}")),
            Self::Llama3 => (object("parameters"), "}".into()),
            Self::Granite | Self::Mistral => (object("arguments"), "}".into()),
            Self::MistralArgs => (format!("{MISTRAL_CALLS}{name}{MISTRAL_ARGS}"), String::new()),
        }
    }

    /// The marker before the calls, if they are the items of one JSON list.
    pub(crate) fn list_marker(self) -> Option<&'static str> {
        match self {
            Self::Granite => Some(GRANITE_CALLS),
            Self::Mistral => Some(MISTRAL_CALLS),
            Self::Hermes | Self::Llama3 | Self::MistralArgs => None,
        }
    }

    /// The text of one answer's calls, from the name and the arguments of each.
    pub(super) fn write<'a>(self, calls: impl IntoIterator<Item = (&'a str, String)>) -> String {
        let one = |(name, arguments): (&str, String)| {
            let (before, after) = self.frame(name);
            format!("{before}{arguments}{after}")
        };
        let calls: Vec<_> = calls.into_iter().map(one).collect();
        match self.list_marker() {
            Some(marker) => format!("{marker}[{}]", calls.join(", ")),
            None => calls.join(if self == Self::MistralArgs { "" } else { "\n" }),
        }
    }

    /// The markers that a tokenizer may hold to be special tokens, and that must stay in the text.
    pub(super) fn markers(self) -> &'static [&'static str] {
        match self {
            Self::Hermes | Self::Llama3 => &[CALL, END_CALL],
            Self::Granite => &[GRANITE_CALLS, CALL, END_CALL],
            Self::Mistral | Self::MistralArgs => &[MISTRAL_CALLS, MISTRAL_ID, MISTRAL_ARGS],
        }
    }
}
