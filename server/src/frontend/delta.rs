//! What an answer is made of.

use std::collections::VecDeque;

use terrace_scheduler::{Logprobs, TokenId};

use crate::chat::{AnswerParts, CallPart};

/// Why an answer ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Finish {
    /// At a stop token, or at the end of its grammar.
    Stop,
    StopString(String),
    Length,
    /// It has calls, and all of them are whole.
    ToolCalls,
}

#[derive(Debug)]
pub(crate) enum AnswerEvent {
    Reasoning(String),
    Text(String),
    /// The start of a call of this tool.
    ToolCall(String),
    /// More JSON of the call that started last.
    Arguments(String),
    Finish(Finish),
}

/// A token for the `logprobs` of a reply.
#[derive(Debug)]
pub(crate) struct TokenLogprobs {
    pub(crate) token: TokenId,
    /// `None` for the first token of a prompt, which nothing predicts.
    pub(crate) logprobs: Option<Logprobs>,
    /// Where it starts in the choice's text, in characters.
    pub(crate) offset: usize,
}

/// The next part of an answer.
#[derive(Debug, Default)]
pub(crate) struct Delta {
    /// The content.
    pub(crate) text: String,
    pub(crate) parts: AnswerParts,
    pub(crate) token_logprobs: Vec<TokenLogprobs>,
    pub(crate) finish: Option<Finish>,
}

impl Delta {
    pub(crate) fn append(&mut self, next: Self) {
        self.text.push_str(&next.text);
        self.parts.append(next.parts);
        self.token_logprobs.extend(next.token_logprobs);
        self.finish = next.finish;
    }

    /// The same in deltas that each have the logprobs of at most `tokens`. The first has the text.
    pub(crate) fn split(mut self, tokens: usize) -> VecDeque<Self> {
        let mut parts = VecDeque::new();
        while self.token_logprobs.len() > tokens {
            let last = (self.token_logprobs.len() - 1) / tokens * tokens;
            let (token_logprobs, finish) =
                (self.token_logprobs.split_off(last), self.finish.take());
            parts.push_front(Self { token_logprobs, finish, ..Self::default() });
        }
        parts.push_front(self);
        parts
    }

    /// Its parts in order. Nothing comes between a call and the end of its arguments.
    pub(crate) fn into_events(self) -> impl Iterator<Item = AnswerEvent> {
        let AnswerParts { reasoning, calls } = self.parts;
        let (started, continued): (Vec<_>, Vec<_>) =
            calls.into_iter().partition(|part| part.name.is_some());
        let some = |text: String| Some(text).filter(|text| !text.is_empty());
        let call = move |CallPart { name, arguments, .. }| {
            name.map(AnswerEvent::ToolCall)
                .into_iter()
                .chain(some(arguments).map(AnswerEvent::Arguments))
        };
        (continued.into_iter().flat_map(call))
            .chain(some(reasoning).map(AnswerEvent::Reasoning))
            .chain(some(self.text).map(AnswerEvent::Text))
            .chain(started.into_iter().flat_map(call))
            .chain(self.finish.map(AnswerEvent::Finish))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.text.is_empty()
            && self.parts == AnswerParts::default()
            && self.token_logprobs.is_empty()
            && self.finish.is_none()
    }
}
