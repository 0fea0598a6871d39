//! How a model writes tool calls and reasoning: puts them into prompts, and finds them in answers.

mod call;
mod call_ids;
mod described;
mod format;
mod probe;
mod split;

use std::fmt;

use serde_json::{Map, Value};

pub(crate) use self::call::is_name_char;
pub(crate) use self::call_ids::MISTRAL_ID_CHARS;
pub use self::format::CallFormat;
pub(crate) use self::format::{
    CALL, GRANITE_CALLS, MISTRAL_ARGS, MISTRAL_CALLS, MISTRAL_ID, PYTHON_TAG,
};
use self::probe::TemplateProbe;
pub(crate) use self::split::{AnswerParts, CallPart, Calls, Split, Splitter};
use crate::text::variables;
use crate::{Tokenizer, TokenizerError};

pub(crate) const THINK: &str = "<think>";
pub(crate) const END_THINK: &str = "</think>";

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
    /// Whether earlier calls, and their results, can be left to the template.
    writes_calls: bool,
    writes_results: bool,
    needs_short_ids: bool,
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
        let template = TemplateProbe::run(tokenizer);
        let is_mistral = template.format.is_some_and(CallFormat::is_mistral);
        // `mistral` names both of Mistral's formats, and the template tells which it is.
        let calls = calls.filter(|calls| !(is_mistral && calls.is_mistral())).or(template.format);
        let knows_tools = template.lists_tools && calls.is_some();
        let format = Self {
            calls: calls.unwrap_or(CallFormat::Hermes),
            knows_tools,
            writes_calls: knows_tools && template.writes_calls,
            writes_results: knows_tools && template.writes_results,
            needs_short_ids: is_mistral || calls.is_some_and(CallFormat::is_mistral),
            takes_system: template.takes_system,
            reasons: reasons.unwrap_or_else(|| tokenizer.template_mentions(END_THINK)),
        };
        format.calls.markers().iter().for_each(|marker| tokenizer.treat_as_text(marker));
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
        if self.needs_short_ids {
            call_ids::shorten(&mut messages);
        }
        if !self.writes_calls {
            messages.iter_mut().for_each(|message| described::write_calls(self.calls, message));
        }
        if !self.writes_results {
            messages = described::write_results(messages);
        }
        if !self.knows_tools && !tools.is_empty() {
            let tools = std::mem::take(&mut tools);
            described::list_tools(self.calls, &tools, &mut messages, self.takes_system);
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
