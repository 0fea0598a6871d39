//! How a model writes tool calls and reasoning: puts them into prompts, and finds them in answers.

mod call;
mod described;
mod split;

use std::fmt;
use std::str::FromStr;

use serde_json::{Map, Value, json};

pub(crate) use self::split::{AnswerParts, CallPart, Calls, Split, Splitter};
use crate::{Tokenizer, TokenizerError};

pub(crate) const THINK: &str = "<think>";
pub(crate) const END_THINK: &str = "</think>";
pub(crate) const CALL: &str = "<tool_call>";
const END_CALL: &str = "</tool_call>";
pub(crate) const PYTHON_TAG: &str = "<|python_tag|>";

/// How a model writes a tool call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallFormat {
    /// `<tool_call>{"name": ..., "arguments": ...}</tool_call>`, anywhere in the answer.
    Hermes,
    /// `{"name": ..., "parameters": ...}` as the whole answer.
    Llama3,
}

impl FromStr for CallFormat {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "hermes" => Ok(Self::Hermes),
            "llama3_json" => Ok(Self::Llama3),
            _ => Err("expected hermes or llama3_json"),
        }
    }
}

impl CallFormat {
    /// What comes before and after the arguments in a call of the tool `name`.
    pub(crate) fn frame(self, name: &str) -> (String, String) {
        let name = Value::from(name);
        match self {
            Self::Hermes => {
                (format!("{CALL}\n{{\"name\": {name}, \"arguments\": "), format!("}}\n{END_CALL}"))
            }
            Self::Llama3 => (format!("{{\"name\": {name}, \"parameters\": "), "}".into()),
        }
    }
}

/// Whether an answer begins with reasoning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Thinking {
    Never,
    /// If the model opens it.
    Optional,
    /// The prompt has opened it.
    Open,
}

/// What a server has found out about its model's template.
#[derive(Debug)]
pub(crate) struct ChatFormat {
    pub(crate) calls: CallFormat,
    /// The template itself lists tools, in a way that leads to calls in that format.
    pub(crate) knows_tools: bool,
    takes_system: bool,
    reasons: bool,
}

impl fmt::Display for ChatFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let by = if self.knows_tools {
            "the chat template"
        } else {
            "the server, as the chat template cannot"
        };
        write!(f, "tools are listed by {by}, and called in the {:?} format", self.calls)?;
        f.write_str(if self.reasons { "; reasoning is split from content" } else { "" })
    }
}

impl ChatFormat {
    /// Tries the template out, for whatever the operator has left open.
    pub(crate) fn detect(
        tokenizer: &mut Tokenizer,
        calls: Option<CallFormat>,
        reasons: Option<bool>,
    ) -> Self {
        let render = |messages: Value, tools: Value| {
            let variables = variables(Map::new(), messages, tools, true);
            tokenizer.render_template(&variables, usize::MAX).ok().flatten().unwrap_or_default()
        };
        let user = json!({"role": "user", "content": "?"});
        let parameters =
            json!({"type": "object", "properties": {"x": {"type": "integer", "description": "?"}}});
        let function = json!({"name": "a_probe", "description": "?", "parameters": parameters});
        let tools = json!([{"type": "function", "function": function}]);
        let call = json!({"id": "123456789", "type": "function", "function": {"name": "a_probe", "arguments": {"x": 1}}});
        let answer = json!({"role": "assistant", "content": "", "tool_calls": [call]});

        let called = render(json!([user, answer]), tools.clone()).replace(char::is_whitespace, "");
        let written = [CallFormat::Hermes, CallFormat::Llama3].into_iter().find(|format| {
            let before = format.frame("a_probe").0.replace(char::is_whitespace, "");
            called.contains(&format!("{before}{{\"x\":1}}"))
        });
        let lists_tools = render(json!([user]), tools).contains("a_probe");
        let system = json!([{"role": "system", "content": "a_probe"}, user]);
        let format = Self {
            calls: calls.or(written).unwrap_or(CallFormat::Hermes),
            knows_tools: lists_tools && calls.or(written).is_some(),
            takes_system: render(system, Value::Null).contains("a_probe"),
            reasons: reasons.unwrap_or_else(|| tokenizer.template_mentions(END_THINK)),
        };
        [CALL, END_CALL].into_iter().for_each(|marker| tokenizer.treat_as_text(marker));
        if format.reasons {
            [THINK, END_THINK].into_iter().for_each(|marker| tokenizer.treat_as_text(marker));
        }
        format
    }

    /// The prompt for a conversation. `extra` are further variables for the template. It is `None`
    /// if it would be longer than `max_bytes`.
    pub(crate) fn render(
        &self,
        tokenizer: &Tokenizer,
        mut messages: Vec<Value>,
        mut tools: Vec<Value>,
        add_generation_prompt: bool,
        extra: Map<String, Value>,
        max_bytes: usize,
    ) -> Result<Option<String>, TokenizerError> {
        if !self.knows_tools {
            messages = described::rewrite(self, messages, &std::mem::take(&mut tools));
        }
        let tools = if tools.is_empty() { Value::Null } else { tools.into() };
        let variables = variables(extra, messages.into(), tools, add_generation_prompt);
        tokenizer.render_template(&variables, max_bytes)
    }

    /// How the answer to this prompt begins.
    pub(crate) fn thinking(&self, prompt: &str) -> Thinking {
        match prompt.trim_end() {
            end if !self.reasons || end.ends_with(END_THINK) => Thinking::Never,
            end if end.ends_with(THINK) => Thinking::Open,
            _ => Thinking::Optional,
        }
    }
}

/// What `transformers` gives a template.
pub(crate) fn variables(
    mut extra: Map<String, Value>,
    messages: Value,
    tools: Value,
    add_generation_prompt: bool,
) -> Map<String, Value> {
    extra.entry("documents").or_insert(Value::Null);
    extra.insert("messages".into(), messages);
    extra.insert("tools".into(), tools);
    extra.insert("add_generation_prompt".into(), add_generation_prompt.into());
    extra
}
