//! How a model writes tool calls and reasoning: puts them into prompts, and finds them in answers.

mod call_ids;
mod described;
mod effort;
mod format;
pub(crate) mod harmony;
mod history;
mod probe;
mod read;
mod reasoning;
mod split;
mod tool;
mod turns;

use std::fmt;

use serde_json::{Map, Value};

pub(crate) use self::call_ids::MISTRAL_ID_CHARS;
pub(crate) use self::effort::Effort;
pub use self::format::CallFormat;
pub(crate) use self::format::{
    CALL, END_FUNCTION, END_PARAMETER, FUNCTION, GEMMA_CALL, GEMMA_QUOTE, GRANITE_CALLS,
    MISTRAL_ARGS, MISTRAL_CALLS, MISTRAL_ID, PARAMETER, PYTHON_TAG,
};
use self::probe::TemplateProbe;
pub(crate) use self::read::{close_json, is_object};
pub use self::reasoning::ReasoningFormat;
pub(crate) use self::reasoning::{THINK, Thinking};
pub(crate) use self::split::{AnswerParts, CallPart, Calls, Split, Splitter};
pub(crate) use self::tool::{Signature, is_name_char};
use self::turns::TurnRules;
use crate::text::variables;
use crate::{Tokenizer, TokenizerError};

/// Follows the text of a message that is to be continued, so that the prompt can be cut there.
const CUT_HERE: &str = "TERRACE_CONTINUES_HERE";

/// How a prompt ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PromptEnd {
    /// With the start of a new answer.
    NewAnswer,
    /// After the last message.
    Closed,
    /// In the last message, which the answer continues.
    Continued,
}

/// What a server has found out about its model's template.
#[derive(Debug)]
pub(crate) struct ChatFormat {
    pub(crate) calls: CallFormat,
    pub(crate) reasoning: ReasoningFormat,
    /// The template itself lists tools, in a way that leads to calls in that format.
    pub(crate) knows_tools: bool,
    /// The format of the template, whatever the operator has chosen for answers.
    template_format: Option<CallFormat>,
    /// Whether earlier calls, and their results, can be left to the template.
    writes_calls: bool,
    writes_results: bool,
    needs_short_ids: bool,
    takes_one_call: bool,
    joins_answers: bool,
    turns: TurnRules,
    efforts: Vec<Effort>,
}

impl fmt::Display for ChatFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let by = if self.knows_tools {
            "the chat template"
        } else {
            "the server, as the chat template cannot"
        };
        write!(f, "tools are listed by {by}, and called in the {:?} format", self.calls)?;
        let reasons = self.reasoning != ReasoningFormat::None;
        f.write_str(if reasons { "; reasoning is split from content" } else { "" })
    }
}

impl ChatFormat {
    /// Tries the template out, for whatever the operator has left open.
    pub(crate) fn detect(
        tokenizer: &mut Tokenizer,
        calls: Option<CallFormat>,
        reasoning: Option<ReasoningFormat>,
    ) -> Self {
        let template = TemplateProbe::run(tokenizer);
        let is_mistral = template.format.is_some_and(CallFormat::is_mistral);
        // `mistral` names both of Mistral's formats, and the template tells which it is.
        let calls = calls.filter(|calls| !(is_mistral && calls.is_mistral())).or(template.format);
        let is_mentioned = |format: &ReasoningFormat| {
            format.tags().is_some_and(|tags| tokenizer.template_mentions(tags.close))
        };
        let mentioned =
            [ReasoningFormat::Gemma4, ReasoningFormat::Think].into_iter().find(is_mentioned);
        // Harmony is one format for calls, reasoning and content.
        let (calls, reasoning) = match (calls, reasoning.or(mentioned)) {
            (Some(CallFormat::Harmony), _) | (_, Some(ReasoningFormat::Harmony)) => {
                (Some(CallFormat::Harmony), ReasoningFormat::Harmony)
            }
            (calls, reasoning) => (calls, reasoning.unwrap_or(ReasoningFormat::None)),
        };
        let knows_tools = template.lists_tools && calls.is_some();
        let format = Self {
            calls: calls.unwrap_or(CallFormat::Hermes),
            reasoning,
            knows_tools,
            template_format: template.format,
            writes_calls: knows_tools && template.writes_calls,
            writes_results: knows_tools && template.writes_results,
            needs_short_ids: is_mistral || calls.is_some_and(CallFormat::is_mistral),
            takes_one_call: template.takes_one_call,
            joins_answers: template.joins_answers,
            turns: template.turns,
            efforts: template.efforts,
        };
        let tags = reasoning.tags().into_iter().flat_map(|tags| [tags.open, tags.close]);
        for marker in format.calls.markers().iter().copied().chain(tags) {
            tokenizer.treat_as_text(marker);
        }
        format
    }

    /// Tells the template how much the model should reason.
    pub(crate) fn set_effort(&self, effort: Effort, variables: &mut Map<String, Value>) {
        effort.set(&self.efforts, variables);
    }

    /// The prompt for a conversation. `extra` are further variables for the template. It is `None`
    /// if it would be longer than `max_bytes`.
    pub(crate) fn render(
        &self,
        tokenizer: &Tokenizer,
        mut messages: Vec<Value>,
        mut tools: Vec<Value>,
        end: PromptEnd,
        extra: Map<String, Value>,
        max_bytes: usize,
    ) -> Result<Option<String>, TokenizerError> {
        if let Some(last) = messages.last_mut().filter(|_| end == PromptEnd::Continued) {
            turns::append(last, "", CUT_HERE);
        }
        if self.needs_short_ids {
            call_ids::shorten(&mut messages);
        }
        if !self.writes_calls {
            messages.iter_mut().for_each(|message| described::write_calls(self.calls, message));
        }
        if !self.writes_results {
            messages = described::write_results(messages);
        }
        messages = self.turns.apply(messages);
        if !self.knows_tools && !tools.is_empty() {
            let tools = std::mem::take(&mut tools);
            described::list_tools(self.calls, &tools, &mut messages, self.turns.takes_system);
        }
        if self.takes_one_call {
            messages = history::one_call_each(messages);
        }
        match self.template_format {
            Some(CallFormat::Harmony) => {
                messages.iter_mut().for_each(history::message_for_harmony);
                tools.iter_mut().for_each(history::tool_for_harmony);
            }
            Some(CallFormat::Gemma4) => messages = history::for_gemma(messages, self.joins_answers),
            _ => {}
        }
        let tools = if tools.is_empty() { Value::Null } else { tools.into() };
        let variables = variables(extra, messages.into(), tools, end == PromptEnd::NewAnswer);
        let mut prompt = tokenizer.render_template(&variables, max_bytes)?;
        if let Some(text) = prompt.as_mut().filter(|_| end == PromptEnd::Continued) {
            let dropped = || TokenizerError::new("the chat template drops the message to continue");
            text.truncate(text.rfind(CUT_HERE).ok_or_else(dropped)?);
        }
        Ok(prompt)
    }

    /// How the answer to a prompt begins.
    pub(crate) fn thinking(&self, prompt: &str, end: PromptEnd) -> Thinking {
        match (end, self.reasoning.tags()) {
            (PromptEnd::Continued, Some(tags))
                if prompt
                    .rsplit_once(tags.open)
                    .is_some_and(|(_, rest)| !rest.contains(tags.close)) =>
            {
                Thinking::Open(tags)
            }
            (PromptEnd::Continued, _) => Thinking::Never,
            _ => self.reasoning.after(prompt),
        }
    }
}
