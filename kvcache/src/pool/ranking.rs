//! Finds the segment that a pool evicts next.
//!
//! Keys drift with time, so all segments are ranked again whenever enough of them have changed.
//! In between, a changed segment is entered anew, and one that comes up is checked once more.

use std::cmp::Ordering;
use std::collections::BinaryHeap;

use rustc_hash::FxHashMap;

use super::order::{EvictionOrder, List};
use crate::reuse::{Judge, SegmentId};
use crate::{BlockHash, BlockId};

/// All are ranked again once one in this many has changed, or one in the second number if a parent
/// comes up. Only a whole ranking knows all that follows a parent.
const STALE_SHARE: usize = 8;
const STALE_SHARE_FOR_PARENT: usize = 256;

/// The greatest is evicted first: that with the highest key, then the deepest, and then the least
/// recently used.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Entry {
    key: f64,
    /// The first row of a parent. All others are deepest.
    depth: usize,
    stamp: u64,
    segment: SegmentId,
    len: usize,
}

impl Eq for Entry {}

impl PartialOrd for Entry {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Entry {
    fn cmp(&self, other: &Self) -> Ordering {
        self.key
            .total_cmp(&other.key)
            .then((self.depth, other.stamp).cmp(&(other.depth, self.stamp)))
    }
}

/// A pool's queues, and how to rank them.
pub(super) struct Candidates<'a, F> {
    pub(super) order: &'a mut EvictionOrder,
    pub(super) judge: &'a Judge<'a>,
    /// The hash of a cached block.
    pub(super) hash: F,
}

impl<F: Fn(BlockId) -> BlockHash> Candidates<'_, F> {
    fn entry(&self, list: &List) -> Entry {
        let key = self.judge.key(list.segment, &(self.hash)(list.first()));
        let depth = self.judge.start_of_parent(list.segment).unwrap_or(usize::MAX);
        Entry { key, depth, stamp: list.stamp, segment: list.segment, len: list.len }
    }

    /// A block is of no use without those before it, so a parent gets the lowest key that follows it.
    fn protect_parents(&self, entries: &mut [Entry]) {
        let children =
            entries.iter().filter_map(|it| Some((it.key, self.judge.parent(it.segment)?)));
        let mut children: Vec<_> = children.collect();
        children.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
        let mut lowest = FxHashMap::default();
        for (key, parent) in children {
            let mut next = Some(parent);
            while let Some(parent) = next.filter(|parent| !lowest.contains_key(parent)) {
                lowest.insert(parent, key);
                next = self.judge.parent(parent);
            }
        }
        for entry in entries {
            entry.key = lowest.get(&entry.segment).map_or(entry.key, |key| key.min(entry.key));
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Ranking {
    heap: BinaryHeap<Entry>,
    /// The entries that were added or changed since all were ranked.
    changed: usize,
}

impl Ranking {
    /// The segment to evict from, and its key.
    pub(super) fn first(
        &mut self,
        candidates: &mut Candidates<impl Fn(BlockId) -> BlockHash>,
    ) -> Option<(SegmentId, f64)> {
        let lists: Vec<_> = std::iter::from_fn(|| candidates.order.next_changed()).collect();
        let mut entries: Vec<_> = lists.iter().map(|list| candidates.entry(list)).collect();
        candidates.protect_parents(&mut entries);
        self.changed += entries.len();
        self.heap.extend(entries);
        let segments = candidates.order.segment_count();
        if STALE_SHARE * self.changed > segments {
            self.rank_all(candidates);
        }
        loop {
            let top = *self.heap.peek()?;
            let list = candidates.order.list(top.segment).filter(|list| list.stamp == top.stamp);
            match list.map(|list| candidates.entry(list)) {
                None => _ = self.heap.pop(),
                Some(now) if now.key < top.key => {
                    *self.heap.peek_mut()? = now;
                    self.changed += 1;
                }
                Some(_)
                    if top.depth < usize::MAX
                        && STALE_SHARE_FOR_PARENT * self.changed > segments =>
                {
                    self.rank_all(candidates);
                }
                Some(_) => return Some((top.segment, top.key)),
            }
        }
    }

    /// The blocks that would be evicted before any segment that is to be `kept`.
    pub(super) fn blocks_before(
        &mut self,
        candidates: &mut Candidates<impl Fn(BlockId) -> BlockHash>,
        kept: impl Fn(SegmentId) -> bool,
    ) -> usize {
        self.rank_all(candidates);
        let first_kept = self.heap.iter().filter(|entry| kept(entry.segment)).max();
        self.heap.iter().filter(|&entry| Some(entry) > first_kept).map(|entry| entry.len).sum()
    }

    fn rank_all(&mut self, candidates: &mut Candidates<impl Fn(BlockId) -> BlockHash>) {
        while candidates.order.next_changed().is_some() {}
        let mut entries: Vec<_> =
            candidates.order.segments().map(|list| candidates.entry(list)).collect();
        candidates.protect_parents(&mut entries);
        (self.heap, self.changed) = (entries.into(), 0);
    }
}
