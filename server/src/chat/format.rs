//! The formats in which models write tool calls.

use std::str::FromStr;

use serde_json::Value;

use super::harmony;
use crate::text::dumps;

pub(crate) const CALL: &str = "<tool_call>";
pub(crate) const END_CALL: &str = "</tool_call>";
pub(crate) const PYTHON_TAG: &str = "<|python_tag|>";
pub(crate) const GRANITE_CALLS: &str = "<|tool_call|>";
pub(crate) const MISTRAL_CALLS: &str = "[TOOL_CALLS]";
pub(crate) const MISTRAL_ID: &str = "[CALL_ID]";
pub(crate) const MISTRAL_ARGS: &str = "[ARGS]";
pub(crate) const FUNCTION: &str = "<function=";
pub(crate) const END_FUNCTION: &str = "</function>";
pub(crate) const PARAMETER: &str = "<parameter=";
pub(crate) const END_PARAMETER: &str = "</parameter>";
pub(crate) const GEMMA_CALL: &str = "<|tool_call>";
pub(super) const GEMMA_END_CALL: &str = "<tool_call|>";
pub(super) const GEMMA_NAME: &str = "call:";
pub(crate) const GEMMA_QUOTE: &str = "<|\"|>";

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
    /// `<tool_call><function=NAME><parameter=KEY>value</parameter></function></tool_call>`, with
    /// a newline after each tag and value.
    QwenXml,
    /// `<|tool_call>call:NAME{key:<|"|>value<|"|>}<tool_call|>`
    Gemma4,
    /// A message `to=functions.NAME`, whose body is the arguments in JSON.
    Harmony,
}

impl FromStr for CallFormat {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "hermes" | "qwen3_json" => Ok(Self::Hermes),
            "llama3_json" => Ok(Self::Llama3),
            "granite" => Ok(Self::Granite),
            "mistral" => Ok(Self::Mistral),
            "qwen3_coder" | "qwen3_xml" => Ok(Self::QwenXml),
            "gemma4" => Ok(Self::Gemma4),
            "openai" => Ok(Self::Harmony),
            _ => Err(
                "expected hermes, llama3_json, granite, mistral, qwen3_coder, qwen3_xml, gemma4 or openai",
            ),
        }
    }
}

impl CallFormat {
    pub(super) const ALL: [Self; 8] = [
        Self::Hermes,
        Self::Llama3,
        Self::Granite,
        Self::Mistral,
        Self::MistralArgs,
        Self::QwenXml,
        Self::Gemma4,
        Self::Harmony,
    ];

    /// Whether arguments are written in JSON.
    pub(crate) fn is_json(self) -> bool {
        !matches!(self, Self::QwenXml | Self::Gemma4)
    }

    /// Whether an answer can have more than one call. Llama's template takes back only one, and
    /// in Harmony a stop token ends each.
    pub(crate) fn can_repeat(self) -> bool {
        !matches!(self, Self::Llama3 | Self::Harmony)
    }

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
            Self::QwenXml => {
                (format!("{CALL}\n{FUNCTION}{name}>\n"), format!("{END_FUNCTION}\n{END_CALL}"))
            }
            Self::Gemma4 => (format!("{GEMMA_CALL}{GEMMA_NAME}{name}"), GEMMA_END_CALL.into()),
            Self::Harmony => {
                use harmony::{CHANNEL, COMMENTARY, MESSAGE, NAMESPACE, RECIPIENT};
                (
                    format!(" {RECIPIENT}{NAMESPACE}{name}{CHANNEL}{COMMENTARY} json{MESSAGE}"),
                    harmony::CALL.into(),
                )
            }
        }
    }

    /// The marker before the calls, if they are the items of one JSON list.
    pub(crate) fn list_marker(self) -> Option<&'static str> {
        match self {
            Self::Granite => Some(GRANITE_CALLS),
            Self::Mistral => Some(MISTRAL_CALLS),
            _ => None,
        }
    }

    /// The text of an object of arguments.
    pub(super) fn arguments(self, arguments: &Value) -> String {
        let parameter = |(key, value): (&String, &Value)| {
            let value = value.as_str().map_or_else(|| dumps(value), String::from);
            format!("{PARAMETER}{key}>\n{value}\n{END_PARAMETER}\n")
        };
        match self {
            Self::QwenXml => arguments.as_object().into_iter().flatten().map(parameter).collect(),
            Self::Gemma4 => gemma_value(arguments),
            _ => dumps(arguments),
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
            None => calls.join(self.separator()),
        }
    }

    /// What stands between two calls that are in no list.
    pub(crate) fn separator(self) -> &'static str {
        if matches!(self, Self::MistralArgs | Self::Gemma4) { "" } else { "\n" }
    }

    /// The markers that a tokenizer may hold to be special tokens, and that must stay in the text.
    pub(super) fn markers(self) -> &'static [&'static str] {
        use harmony::{CHANNEL, CONSTRAIN, END, MESSAGE, START};
        match self {
            Self::Hermes | Self::Llama3 | Self::QwenXml => &[CALL, END_CALL],
            Self::Granite => &[GRANITE_CALLS, CALL, END_CALL],
            Self::Mistral | Self::MistralArgs => &[MISTRAL_CALLS, MISTRAL_ID, MISTRAL_ARGS],
            Self::Gemma4 => &[GEMMA_CALL, GEMMA_END_CALL, GEMMA_QUOTE],
            Self::Harmony => &[START, CHANNEL, CONSTRAIN, MESSAGE, END],
        }
    }

    /// The tokens that end an answer, which not every copy of `generation_config.json` lists.
    pub(crate) fn stop_markers(self) -> &'static [&'static str] {
        match self {
            Self::Gemma4 => &["<turn|>", "<|tool_response>"],
            Self::Harmony => &[harmony::RETURN, harmony::CALL],
            _ => &[],
        }
    }
}

fn gemma_value(value: &Value) -> String {
    let field = |(key, value): (&String, &Value)| format!("{key}:{}", gemma_value(value));
    match value {
        Value::String(text) => format!("{GEMMA_QUOTE}{text}{GEMMA_QUOTE}"),
        Value::Array(items) => {
            format!("[{}]", items.iter().map(gemma_value).collect::<Vec<_>>().join(","))
        }
        Value::Object(fields) => {
            format!("{{{}}}", fields.iter().map(field).collect::<Vec<_>>().join(","))
        }
        other => dumps(other),
    }
}
