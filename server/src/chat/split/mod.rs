//! Splits the text of an answer, as it grows, into reasoning, content and tool calls.
//!
//! It goes one character at a time, so the result does not depend on where the tokens end. What
//! looks like a call and is none comes out as content: only markers and the blanks around them
//! are ever dropped.

use std::mem::take;
use std::sync::Arc;

use super::call::{CallReader, Found};
use super::format::{CALL, CallFormat, END_CALL, GRANITE_CALLS, MISTRAL_CALLS, PYTHON_TAG};
use super::{END_THINK, THINK, Thinking};

/// The calls to look for.
#[derive(Clone, Debug)]
pub(crate) struct Calls {
    pub(crate) format: CallFormat,
    pub(crate) names: Arc<[String]>,
    /// Whether one may follow content. Granite's may then also do without their marker.
    pub(crate) anywhere: bool,
    /// Whether the answer goes on after the first.
    pub(crate) several: bool,
}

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

#[derive(Clone, Debug)]
pub(crate) struct Splitter {
    thinking: Thinking,
    calls: Option<Calls>,
    shows_reasoning: bool,
}

impl Splitter {
    /// `None` if all of an answer is content.
    pub(crate) fn new(
        thinking: Thinking,
        calls: Option<Calls>,
        shows_reasoning: bool,
    ) -> Option<Self> {
        (thinking != Thinking::Never || calls.is_some()).then_some(Self {
            thinking,
            calls,
            shows_reasoning,
        })
    }

    pub(crate) fn start(&self) -> Split {
        Split {
            rules: self.clone(),
            trims: self.thinking == Thinking::Open,
            gap: String::new(),
            partial: String::new(),
            reader: None,
            in_list: false,
            has_content: false,
            called: 0,
            content: String::new(),
            parts: AnswerParts::default(),
        }
    }
}

/// One answer that is being split.
#[derive(Debug)]
pub(crate) struct Split {
    rules: Splitter,
    /// Whether blanks before the next text are dropped.
    trims: bool,
    /// Blanks that a marker may yet follow, and then the marker of a call that may yet be none.
    gap: String,
    /// What may be the start of a marker.
    partial: String,
    reader: Option<CallReader>,
    /// Whether the last call was an item of a list that is still open.
    in_list: bool,
    has_content: bool,
    called: usize,
    content: String,
    parts: AnswerParts,
}

impl Split {
    /// Takes more text, and gives the content and the rest that are certain now.
    pub(crate) fn push(&mut self, text: &str, last: bool) -> (String, AnswerParts) {
        text.chars().for_each(|next| self.take_char(next));
        if last {
            // A call that is cut off in its arguments stays open, and so is not complete.
            if self.reader.as_ref().is_some_and(|reader| !reader.is_call()) {
                self.end_call();
            }
            let is_after_calls = self.called > 0 && !self.has_content;
            if !self.partial.is_empty() || !(self.is_reasoning() || is_after_calls) {
                let partial = take(&mut self.partial);
                self.release(&partial);
            }
        }
        (take(&mut self.content), take(&mut self.parts))
    }

    pub(crate) fn has_called(&self) -> bool {
        self.called > 0
    }

    /// Whether it has had the one call that was allowed.
    pub(crate) fn is_complete(&self) -> bool {
        let several = self.rules.calls.as_ref().is_none_or(|calls| calls.several);
        !several && self.called > 0 && self.reader.is_none()
    }

    fn is_reasoning(&self) -> bool {
        self.rules.thinking == Thinking::Open
    }

    /// The markers that mean something here.
    fn markers(&self) -> impl Iterator<Item = &'static str> + use<> {
        let calls = self.rules.calls.as_ref();
        let calls = calls.filter(|c| !self.is_reasoning() && (c.anywhere || !self.has_content));
        let may_be_bare = !self.has_content && calls.is_some_and(|calls| calls.anywhere);
        let markers: &[_] = match (calls.map(|calls| calls.format), self.called) {
            (None, _) => &[],
            _ if self.in_list => &[",", "]"],
            (Some(CallFormat::Hermes), 0) => &[CALL],
            (Some(CallFormat::Hermes), _) => &[CALL, END_CALL],
            (Some(CallFormat::Llama3), 0) => &["{", PYTHON_TAG],
            (Some(CallFormat::Llama3), _) => &["{", ";"],
            (Some(CallFormat::Granite), 0) if may_be_bare => &[GRANITE_CALLS, CALL, "["],
            (Some(CallFormat::Granite), 0) => &[GRANITE_CALLS, CALL],
            (Some(CallFormat::Granite), _) => &[GRANITE_CALLS, CALL, END_CALL],
            (Some(CallFormat::Mistral | CallFormat::MistralArgs), _) => &[MISTRAL_CALLS],
        };
        let thinking = match self.rules.thinking {
            Thinking::Never => None,
            Thinking::Optional => Some(THINK),
            Thinking::Open => Some(END_THINK),
        };
        markers.iter().copied().chain(thinking)
    }

    fn take_char(&mut self, next: char) {
        if self.reader.as_ref().is_some_and(|reader| reader.refuses(next)) {
            self.end_call();
        }
        if self.reader.is_some() {
            return self.read_call(next);
        } else if self.is_complete() {
            return;
        } else if next.is_whitespace() && self.partial.is_empty() {
            self.gap.push(next);
            return self.markers().next().map_or_else(|| self.release(""), drop);
        }
        self.partial.push(next);
        match self.markers().find(|marker| marker.starts_with(&self.partial)) {
            Some(marker) if marker.len() == self.partial.len() => {
                self.partial.clear();
                self.follow(marker);
            }
            Some(_) => {}
            None => {
                let partial = take(&mut self.partial);
                let (first, rest) = partial.split_at(partial.ceil_char_boundary(1));
                self.release(first);
                rest.chars().for_each(|next| self.take_char(next));
            }
        }
    }

    fn follow(&mut self, marker: &str) {
        match marker {
            THINK | END_THINK => {
                self.rules.thinking =
                    if marker == THINK { Thinking::Open } else { Thinking::Never };
                self.gap.clear();
                self.trims = true;
            }
            CALL | GRANITE_CALLS | MISTRAL_CALLS => {
                let format = self.rules.calls.as_ref().map(|calls| calls.format);
                self.reader = format.map(CallReader::after_marker);
                self.rules.thinking = Thinking::Never;
                self.gap.push_str(marker);
            }
            "{" | "[" => {
                (self.rules.thinking, self.reader) =
                    (Thinking::Never, Some(CallReader::unmarked()));
                marker.chars().for_each(|next| self.read_call(next));
            }
            "," => {
                self.reader = Some(CallReader::next_in_list());
                self.gap.push_str(marker);
            }
            _ => {
                self.in_list = false;
                self.gap.clear();
            }
        }
    }

    fn read_call(&mut self, next: char) {
        let (Some(reader), Some(calls)) = (&mut self.reader, &self.rules.calls) else { return };
        let (found, ended) = (reader.push(next, &calls.names), reader.ended);
        match found {
            Found::Nothing => {}
            Found::Argument => {
                let index = self.called - 1;
                self.parts.add(CallPart { index, name: None, arguments: next.into() });
            }
            Found::Call(name, arguments) => {
                self.parts.add(CallPart { index: self.called, name: Some(name), arguments });
                self.called += 1;
                self.in_list = reader.in_list;
                self.gap.clear();
                self.reader.take_if(|_| ended);
            }
        }
        if ended {
            self.end_call();
        }
    }

    fn end_call(&mut self) {
        if let Some(reader) = self.reader.take().filter(|reader| !reader.is_call()) {
            self.release(&reader.text);
        }
    }

    /// Lets the gap and `text` go, as reasoning or as content.
    fn release(&mut self, text: &str) {
        let held = take(&mut self.gap) + text;
        let text = if self.trims { held.trim_start() } else { &held };
        self.trims &= text.is_empty();
        if self.is_reasoning() {
            self.parts.reasoning += if self.rules.shows_reasoning { text } else { "" };
        } else {
            self.content += text;
            self.has_content |= !text.is_empty();
            self.in_list &= text.is_empty();
            self.rules.thinking = Thinking::Never;
        }
    }
}

#[cfg(test)]
mod tests;
