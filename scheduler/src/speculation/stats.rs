//! Counts drafts, as vLLM's metrics do.

use super::settings::MAX_DRAFT_TOKENS;

/// The drafts that have been verified so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DraftStats {
    /// How many they are.
    pub drafts: u64,
    /// Their tokens.
    pub draft_tokens: u64,
    /// The accepted tokens, by their position in the draft.
    pub accepted_at: [u64; MAX_DRAFT_TOKENS],
}

impl DraftStats {
    /// The accepted tokens.
    pub fn accepted_tokens(&self) -> u64 {
        self.accepted_at.iter().sum()
    }

    pub(crate) fn count(&mut self, drafted: usize, accepted: usize) {
        self.drafts += 1;
        self.draft_tokens += drafted as u64;
        self.accepted_at[..accepted].iter_mut().for_each(|count| *count += 1);
    }
}
