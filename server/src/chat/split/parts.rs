//! The parts of an answer, and what is known of its calls so far.

use std::mem::take;

use super::rules::Splitter;
use crate::chat::read::is_object;

/// The start of a call, or more of its arguments.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct CallPart {
    pub(crate) index: usize,
    /// Only in the first part of a call.
    pub(crate) name: Option<String>,
    pub(crate) arguments: String,
}

/// What a stretch of an answer holds, beside its content.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct AnswerParts {
    pub(crate) reasoning: String,
    pub(crate) calls: Vec<CallPart>,
}

impl AnswerParts {
    pub(crate) fn append(&mut self, next: Self) {
        self.reasoning += &next.reasoning;
        next.calls.into_iter().for_each(|part| self.add(part));
    }

    fn add(&mut self, part: CallPart) {
        match self.calls.last_mut().filter(|last| last.index == part.index) {
            Some(last) => last.arguments += &part.arguments,
            None => self.calls.push(part),
        }
    }
}

/// Takes the text of an answer once its kind is known.
#[derive(Debug, Default)]
pub(super) struct Sorted {
    shows_reasoning: bool,
    allows_several: bool,
    content: String,
    parts: AnswerParts,
    pub(super) has_content: bool,
    pub(super) has_reasoning: bool,
    pub(super) called: usize,
    /// The arguments of the call that is being written.
    open_call: Option<String>,
    has_broken_call: bool,
}

impl Sorted {
    pub(super) fn new(rules: &Splitter) -> Self {
        let allows_several = rules.calls.as_ref().is_none_or(|calls| calls.several);
        Self { shows_reasoning: rules.shows_reasoning, allows_several, ..Self::default() }
    }

    pub(super) fn content(&mut self, text: &str) {
        self.content += text;
        self.has_content |= !text.is_empty();
    }

    pub(super) fn reasoning(&mut self, text: &str) {
        self.parts.reasoning += if self.shows_reasoning { text } else { "" };
        self.has_reasoning |= !text.is_empty();
    }

    pub(super) fn start_call(&mut self, name: String) {
        self.parts.add(CallPart { index: self.called, name: Some(name), arguments: String::new() });
        (self.called, self.open_call) = (self.called + 1, Some(String::new()));
    }

    pub(super) fn arguments(&mut self, arguments: String) {
        if let Some(all) = self.open_call.as_mut().filter(|_| !arguments.is_empty()) {
            *all += &arguments;
            self.parts.add(CallPart { index: self.called - 1, name: None, arguments });
        }
    }

    pub(super) fn end_call(&mut self) {
        self.has_broken_call |= self.open_call.take().is_some_and(|all| !is_object(&all));
    }

    pub(super) fn has_whole_calls(&self) -> bool {
        self.called > 0 && self.open_call.is_none() && !self.has_broken_call
    }

    pub(super) fn is_complete(&self) -> bool {
        !self.allows_several && self.called > 0 && self.open_call.is_none()
    }

    pub(super) fn take(&mut self) -> (String, AnswerParts) {
        (take(&mut self.content), take(&mut self.parts))
    }
}
