//! Splits an answer that is plain text, but for the markers around its reasoning and its calls.

use std::mem::take;

use super::parts::Sorted;
use super::rules::Splitter;
use crate::chat::format::{
    CALL, CallFormat, END_CALL, FUNCTION, GEMMA_CALL, GEMMA_END_CALL, GRANITE_CALLS, MISTRAL_CALLS,
    PYTHON_TAG,
};
use crate::chat::read::{CallReader, Found, GemmaReader, JsonReader, XmlReader};
use crate::chat::reasoning::{Tags, Thinking};

/// Where the answer stands to its reasoning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Before,
    /// Right after the opening tag.
    Opened,
    Reasoning,
    /// A call has ended it, and its closing tag may still come.
    Interrupted,
    After,
}

#[derive(Debug)]
pub(super) struct TaggedSplit {
    rules: Splitter,
    tags: Option<&'static Tags>,
    phase: Phase,
    /// Whether blanks before the next text are dropped.
    trims: bool,
    /// Blanks that a marker may yet follow, and then the marker of a call that may yet be none.
    gap: String,
    /// What may be the start of a marker.
    partial: String,
    reader: Option<Box<dyn CallReader>>,
    /// Whether the last call was an item of a list that is still open.
    in_list: bool,
}

impl TaggedSplit {
    pub(super) fn new(rules: Splitter) -> Self {
        let (tags, phase) = match rules.thinking {
            Thinking::Never | Thinking::Harmony => (None, Phase::After),
            Thinking::Unasked(tags) | Thinking::Optional(tags) => (Some(tags), Phase::Before),
            Thinking::Open(tags) => (Some(tags), Phase::Reasoning),
        };
        let (gap, partial, reader) = Default::default();
        let trims = phase == Phase::Reasoning;
        Self { rules, tags, phase, trims, gap, partial, reader, in_list: false }
    }

    pub(super) fn push(&mut self, text: &str, last: bool, out: &mut Sorted) {
        text.chars().for_each(|next| self.take_char(next, out));
        if last {
            while self.reader.is_some() {
                self.end_call(out);
            }
            let is_after_calls = out.called > 0 && !out.has_content;
            if !self.partial.is_empty() || !(self.is_reasoning() || is_after_calls) {
                let partial = take(&mut self.partial);
                self.release(&partial, out);
            }
        }
    }

    fn is_reasoning(&self) -> bool {
        matches!(self.phase, Phase::Opened | Phase::Reasoning)
    }

    fn format(&self) -> Option<CallFormat> {
        self.rules.calls.as_ref().map(|calls| calls.format)
    }

    fn call_markers(&self, out: &Sorted) -> &'static [&'static str] {
        let Some(calls) = &self.rules.calls else { return &[] };
        // Qwen3.5 and Gemma 4 at times call a tool without closing their reasoning.
        let may_interrupt = !calls.format.is_json() && !self.rules.has_grammar;
        let may_be_bare = !out.has_content && calls.anywhere;
        match (calls.format, out.called) {
            _ if self.is_reasoning() && !may_interrupt => &[],
            _ if out.has_content && !calls.anywhere => &[],
            _ if self.in_list => &[",", "]"],
            (CallFormat::Hermes, 0) => &[CALL],
            (CallFormat::Hermes, _) => &[CALL, END_CALL],
            (CallFormat::Llama3, 0) => &["{", PYTHON_TAG],
            (CallFormat::Llama3, _) => &["{", ";"],
            (CallFormat::Granite, 0) if may_be_bare => &[GRANITE_CALLS, CALL, "["],
            (CallFormat::Granite, 0) => &[GRANITE_CALLS, CALL],
            (CallFormat::Granite, _) => &[GRANITE_CALLS, CALL, END_CALL],
            (CallFormat::Mistral | CallFormat::MistralArgs, _) => &[MISTRAL_CALLS],
            (CallFormat::QwenXml, 0) => &[CALL, FUNCTION],
            (CallFormat::QwenXml, _) => &[CALL, FUNCTION, END_CALL],
            (CallFormat::Gemma4, 0) => &[GEMMA_CALL],
            (CallFormat::Gemma4, _) => &[GEMMA_CALL, GEMMA_END_CALL],
            (CallFormat::Harmony, _) => &[],
        }
    }

    fn reasoning_markers(&self) -> [Option<&'static str>; 2] {
        let Some(tags) = self.tags else { return [None, None] };
        match self.phase {
            Phase::Opened => [tags.label, Some(tags.close)],
            Phase::Reasoning => [None, Some(tags.close)],
            _ if tags.recur && !self.rules.has_grammar => [Some(tags.open), Some(tags.close)],
            Phase::Before => [Some(tags.open), None],
            Phase::Interrupted => [None, Some(tags.close)],
            Phase::After => [None, None],
        }
    }

    /// The markers that mean something here.
    fn markers(&self, out: &Sorted) -> impl Iterator<Item = &'static str> + use<> {
        self.call_markers(out).iter().copied().chain(self.reasoning_markers().into_iter().flatten())
    }

    fn take_char(&mut self, next: char, out: &mut Sorted) {
        while self.reader.as_ref().is_some_and(|reader| reader.refuses(next)) {
            self.end_call(out);
        }
        if self.reader.is_some() {
            return self.read_call(next, out);
        } else if out.is_complete() {
            return;
        } else if next.is_whitespace() && self.partial.is_empty() {
            self.gap.push(next);
            return self.markers(out).next().map_or_else(|| self.release("", out), drop);
        }
        self.partial.push(next);
        match self.markers(out).find(|marker| marker.starts_with(&self.partial)) {
            Some(marker) if marker.len() == self.partial.len() => {
                self.partial.clear();
                match self.tags.filter(|_| self.reasoning_markers().contains(&Some(marker))) {
                    Some(tags) => self.follow_tag(marker, tags, out),
                    None => self.follow_call_marker(marker, out),
                }
            }
            Some(_) => {}
            None => {
                let partial = take(&mut self.partial);
                let (first, rest) = partial.split_at(partial.ceil_char_boundary(1));
                self.release(first, out);
                rest.chars().for_each(|next| self.take_char(next, out));
            }
        }
    }

    fn follow_tag(&mut self, marker: &str, tags: &Tags, out: &mut Sorted) {
        if out.has_content && !self.is_reasoning() {
            self.release("", out);
        }
        self.gap.clear();
        self.phase = match marker {
            _ if marker == tags.open => Phase::Opened,
            _ if marker == tags.close => Phase::After,
            _ => Phase::Reasoning,
        };
        self.trims = self.is_reasoning() || !out.has_content;
    }

    fn follow_call_marker(&mut self, marker: &str, out: &mut Sorted) {
        let Some(calls) = &self.rules.calls else { return };
        let tools = calls.tools.clone();
        self.reader = Some(match (marker, calls.format) {
            (CALL | FUNCTION, CallFormat::QwenXml) => {
                Box::new(XmlReader::new(tools, marker == CALL))
            }
            (GEMMA_CALL, _) => Box::new(GemmaReader::default()),
            (CALL | GRANITE_CALLS | MISTRAL_CALLS, format) => {
                Box::new(JsonReader::after_marker(format))
            }
            (",", _) => Box::new(JsonReader::next_in_list()),
            ("{" | "[", _) => {
                self.reader = Some(Box::new(JsonReader::unmarked(tools)));
                return marker.chars().for_each(|next| self.read_call(next, out));
            }
            _ => {
                self.in_list = false;
                return self.gap.clear();
            }
        });
        self.gap.push_str(marker);
    }

    fn read_call(&mut self, next: char, out: &mut Sorted) {
        let Some(reader) = &mut self.reader else { return };
        let (found, has_ended) = (reader.push(next), reader.has_ended());
        match found {
            Found::Nothing => {}
            Found::Arguments(arguments) => out.arguments(arguments),
            Found::Call(name, arguments) => {
                out.start_call(name);
                out.arguments(arguments);
                self.in_list = reader.is_in_list();
                self.gap.clear();
                self.phase = match self.phase {
                    Phase::Before | Phase::After => Phase::After,
                    _ => Phase::Interrupted,
                };
            }
        }
        if has_ended {
            self.end_call(out);
        }
    }

    fn end_call(&mut self, out: &mut Sorted) {
        let Some(reader) = self.reader.take() else { return };
        match reader.undecided() {
            None => out.end_call(),
            Some(text) if self.format().is_some_and(CallFormat::is_json) => self.release(text, out),
            // Its last characters may be the start of another marker.
            Some(text) => {
                self.release("", out);
                text.chars().for_each(|next| self.take_char(next, out));
            }
        }
    }

    /// Lets the gap and `text` go, as reasoning or as content.
    fn release(&mut self, text: &str, out: &mut Sorted) {
        let held = take(&mut self.gap) + text;
        let text = if self.trims { held.trim_start() } else { &held };
        self.trims &= text.is_empty();
        if self.is_reasoning() {
            out.reasoning(text);
            self.phase = Phase::Reasoning;
        } else {
            out.content(text);
            self.in_list &= text.is_empty();
            self.phase = if self.phase == Phase::Before { Phase::After } else { self.phase };
        }
    }
}
