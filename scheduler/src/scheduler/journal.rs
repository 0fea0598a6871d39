//! What a driver needs in order to tell others which prompts are cached.

use terrace_kvcache::Residency;

use super::Scheduler;
use crate::RequestId;

impl Scheduler {
    /// Has the cache note from now on which blocks each pool gains and loses.
    pub fn keep_journal(&mut self) {
        self.shared.cache.keep_journal();
    }

    /// Takes the state of each block that may have changed since the last call.
    pub fn take_journal(&mut self) -> Vec<Residency> {
        self.shared.cache.take_journal()
    }

    /// Whether a request may still add blocks to the cache. One that has finished may, until its
    /// last step has ended.
    pub fn has_request(&self, id: RequestId) -> bool {
        self.placed.contains_key(&id)
    }
}
