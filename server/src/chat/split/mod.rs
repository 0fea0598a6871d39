//! Splits the text of an answer, as it grows, into reasoning, content and tool calls.
//!
//! It goes one character at a time, so the result does not depend on where the tokens end. What
//! looks like a call and is none comes out as content: only markers and the blanks around them
//! are ever dropped.

mod harmony;
mod parts;
mod rules;
mod tagged;

use self::harmony::HarmonySplit;
use self::parts::Sorted;
pub(crate) use self::parts::{AnswerParts, CallPart};
pub(crate) use self::rules::{Calls, Splitter};
use self::tagged::TaggedSplit;

#[derive(Debug)]
enum Syntax {
    Tagged(TaggedSplit),
    Harmony(HarmonySplit),
}

/// One answer that is being split.
#[derive(Debug)]
pub(crate) struct Split {
    syntax: Syntax,
    sorted: Sorted,
}

impl Split {
    pub(crate) fn new(rules: &Splitter) -> Self {
        let syntax = match rules.is_harmony() {
            true => Syntax::Harmony(HarmonySplit::new(rules.clone())),
            false => Syntax::Tagged(TaggedSplit::new(rules.clone())),
        };
        Self { syntax, sorted: Sorted::new(rules) }
    }

    /// Takes more text, and gives the content and the rest that are certain now.
    pub(crate) fn push(&mut self, text: &str, last: bool) -> (String, AnswerParts) {
        match &mut self.syntax {
            Syntax::Tagged(split) => split.push(text, last, &mut self.sorted),
            Syntax::Harmony(split) => split.push(text, last, &mut self.sorted),
        }
        self.sorted.take()
    }

    /// Whether it has calls, and the arguments of each are a whole JSON object.
    pub(crate) fn has_whole_calls(&self) -> bool {
        self.sorted.has_whole_calls()
    }

    /// Whether it has had the one call that was allowed.
    pub(crate) fn is_complete(&self) -> bool {
        self.sorted.is_complete()
    }
}

#[cfg(test)]
mod tests;
