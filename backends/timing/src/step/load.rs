//! What one rank computes in a step.

use crate::work::Attended;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Phase {
    pub(super) all: Attended,
    /// The same, as layers with a sliding window see it.
    pub(super) windowed: Attended,
}

/// What one rank computes in a step. A [`StepModel`](super::StepModel) fills it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Load {
    pub(super) prefill: Phase,
    pub(super) decode: Phase,
    pub(super) logits: f64,
}

impl Load {
    /// The tokens of prompts.
    pub fn prefill_tokens(&self) -> usize {
        self.prefill.all.queries as usize
    }

    /// The sequences that decode.
    pub fn decoding(&self) -> usize {
        self.decode.all.sequences as usize
    }

    /// The mean context of those that decode.
    pub fn mean_context(&self) -> usize {
        (self.decode.all.keys / self.decode.all.sequences.max(1.0)) as usize
    }

    /// Moves the sequences that decode on by `tokens` each.
    pub fn advance(&mut self, tokens: f64) {
        let all = &mut self.decode.all;
        all.keys += tokens * all.sequences;
        all.pairs += tokens * all.queries;
    }

    pub(super) fn tokens(&self) -> usize {
        (self.prefill.all.queries + self.decode.all.queries) as usize
    }
}
