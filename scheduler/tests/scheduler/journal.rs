//! Checks, for every test, that the journal adds up to what the pools have.

use rustc_hash::FxHashMap;
use terrace_kvcache::{BlockHash, Presence, Residency, Tier};
use terrace_scheduler::{RankId, Scheduler};

/// `None` until the first check.
#[derive(Default)]
pub(crate) struct Mirror(Option<FxHashMap<(RankId, Tier, BlockHash), Presence>>);

impl Mirror {
    pub(crate) fn check(&mut self, scheduler: &mut Scheduler) {
        let entry = |it: Residency| ((it.rank, it.tier, it.hash), it.presence);
        let blocks = self.0.get_or_insert_with(|| {
            scheduler.keep_journal();
            scheduler.cache().contents().map(entry).collect()
        });
        for (block, presence) in scheduler.take_journal().into_iter().map(entry) {
            match presence {
                Presence::Absent => blocks.remove(&block),
                _ => blocks.insert(block, presence),
            };
        }
        let mut count = 0;
        for (block, presence) in scheduler.cache().contents().map(entry) {
            assert_eq!(blocks.get(&block), Some(&presence), "the journal lacks {block:?}");
            count += 1;
        }
        assert_eq!(blocks.len(), count, "the journal lacks a loss");
    }
}
