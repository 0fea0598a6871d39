//! What a driver needs of speculation.

use super::Scheduler;
use crate::{DraftStats, RequestId, TokenId};

impl Scheduler {
    /// The draft that a request with structured output might get after its latest token. It gets as
    /// much of it as [`set_masks`](Self::set_masks) has masks for.
    pub fn likely_draft(&mut self, id: RequestId) -> Vec<TokenId> {
        let ranks = self.placed.get(&id).into_iter().flat_map(|placed| &placed.ranks);
        let mut drafts = ranks.filter_map(|rank| self.ranks[rank.index()].likely_draft(id));
        drafts.next().unwrap_or_default()
    }

    /// The drafts of all ranks.
    pub fn draft_stats(&self) -> &DraftStats {
        &self.shared.drafts
    }
}
