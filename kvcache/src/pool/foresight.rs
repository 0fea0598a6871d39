//! Eviction by Belady's rule, for a driver that knows the future.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::sync::Arc;

use crate::{BlockHash, BlockId};

/// Knows which blocks are yet to be asked for.
pub trait Oracle: Debug + Send + Sync {
    /// When a block is next needed, on any scale; `u64::MAX` if never. It only grows, and is later
    /// for a block than for its parent.
    fn next_use(&self, hash: &BlockHash) -> u64;
}

/// A pool's blocks by their next use. Entries are checked only when they come up.
#[derive(Debug)]
pub(crate) struct Foresight {
    oracle: Arc<dyn Oracle>,
    by_use: BTreeSet<(u64, BlockId)>,
    /// What each block was last entered under.
    uses: Vec<u64>,
}

impl Foresight {
    pub(crate) fn new(oracle: Arc<dyn Oracle>) -> Self {
        Self { oracle, by_use: BTreeSet::new(), uses: Vec::new() }
    }

    /// Enters a block that can now be evicted.
    pub(super) fn note(&mut self, id: BlockId, hash: &BlockHash) {
        self.uses.resize(self.uses.len().max(id.index() + 1), 0);
        let next = self.oracle.next_use(hash);
        self.by_use.remove(&(std::mem::replace(&mut self.uses[id.index()], next), id));
        self.by_use.insert((next, id));
    }

    /// Takes the block that is needed last, of those that `cached` gives a hash.
    pub(super) fn victim(
        &mut self,
        cached: impl Fn(BlockId) -> Option<BlockHash>,
    ) -> Option<BlockId> {
        // A use that another pool served has passed without this one hearing of it.
        while let Some(&(next, id)) = self.by_use.first() {
            match cached(id) {
                Some(hash) if self.oracle.next_use(&hash) == next => break,
                Some(hash) => self.note(id, &hash),
                None => _ = self.by_use.pop_first(),
            }
        }
        let latest_first = std::iter::from_fn(|| self.by_use.pop_last());
        latest_first.map(|(_, id)| id).find(|&id| cached(id).is_some())
    }
}
