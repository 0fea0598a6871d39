//! Carries on without the ranks whose devices are lost, and takes their replacements in.

use terrace_kvcache::RankId;

use super::Scheduler;
use crate::Role;

impl Scheduler {
    /// Cancels the requests that need these ranks, and forgets their blocks. New requests go to the
    /// other ranks, or wait if no rank that decodes is left.
    ///
    /// The driver still ends their steps in flight. Until they are [restored](Self::restore), it
    /// reports every copy from or to them as failed.
    pub fn lose(&mut self, ranks: &[RankId]) {
        for &rank in ranks {
            self.ranks[rank.index()].lost = true;
            self.shared.cache.lose(rank);
        }
        let no_prefill = !self.can_prefill();
        let struck = self.placed.iter().filter(|(_, placed)| {
            placed.ranks.iter().any(|rank| ranks.contains(rank))
                || no_prefill && placed.other_part.is_some()
        });
        let mut struck: Vec<_> = struck.map(|(&id, _)| id).collect();
        struck.sort_unstable();
        struck.into_iter().for_each(|id| self.cancel(id));
    }

    /// Puts lost ranks back to work, with nothing cached. It does nothing and returns `false` while
    /// a step, a copy or a lease still refers to the memory that any of them had.
    pub fn restore(&mut self, ranks: &[RankId]) -> bool {
        let is_ready = ranks.iter().all(|&rank| self.shared.cache.is_abandoned(rank));
        for &rank in ranks.iter().filter(|_| is_ready) {
            self.shared.cache.restore(rank);
            self.ranks[rank.index()].lost = false;
            self.wake(rank);
        }
        self.settle();
        is_ready
    }

    /// Whether the prefill pool has a rank that is not lost.
    pub(crate) fn can_prefill(&self) -> bool {
        self.ranks.iter().any(|rank| rank.role == Role::Prefill && !rank.lost)
    }
}
