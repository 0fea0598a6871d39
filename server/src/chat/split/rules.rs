//! What to look for in the answers to one request.

use crate::chat::format::CallFormat;
use crate::chat::reasoning::Thinking;
use crate::chat::tool::Signatures;

/// The calls to look for.
#[derive(Clone, Debug)]
pub(crate) struct Calls {
    pub(crate) format: CallFormat,
    pub(crate) tools: Signatures,
    /// Whether one may follow content. Granite's may then also do without their marker.
    pub(crate) anywhere: bool,
    /// Whether the answer goes on after the first.
    pub(crate) several: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Splitter {
    pub(crate) thinking: Thinking,
    pub(crate) calls: Option<Calls>,
    pub(crate) shows_reasoning: bool,
    /// Whether a grammar holds the answer. A marker is then one only where the grammar has it, and
    /// text in a string or in reasoning.
    pub(crate) has_grammar: bool,
}

impl Splitter {
    /// `None` if all of an answer is content.
    pub(crate) fn if_needed(self) -> Option<Self> {
        (self.thinking != Thinking::Never || self.calls.is_some()).then_some(self)
    }

    pub(super) fn is_harmony(&self) -> bool {
        self.thinking == Thinking::Harmony
            || self.calls.as_ref().is_some_and(|calls| calls.format == CallFormat::Harmony)
    }
}
