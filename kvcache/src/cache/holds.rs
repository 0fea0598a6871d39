//! Keeps device blocks in place for something other than a running request.

use rustc_hash::FxHashSet;

use super::Cache;
use crate::pool::Holder;
use crate::{BlockHash, BlockId, RankId};

/// The most holds that hints may have on one rank.
const MAX_HINT_HOLDS: usize = 1024;

/// Identifies a hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HoldId(u64);

#[derive(Debug)]
pub(super) struct Hold {
    pub(super) rank: RankId,
    pub(super) blocks: Vec<BlockId>,
    /// A hint's hold counts against the prefetch budget, and can be revoked.
    hinted: bool,
}

impl Cache {
    /// Keeps device blocks, which are held or cached, until [`let_go`](Self::let_go).
    pub fn hold(&mut self, rank: RankId, blocks: Vec<BlockId>) -> HoldId {
        self.insert_hold(Hold { rank, blocks, hinted: false })
    }

    /// Holds as much of a prefix on the device as the prefetch budget allows, and says how much.
    pub fn hold_for_hint(&mut self, rank: RankId, hashes: &[BlockHash]) -> Option<(HoldId, usize)> {
        let hinted = self.hinted_blocks(rank);
        let mut room = self.prefetch_budget(rank).saturating_sub(hinted.len());
        let fits = |id: &BlockId| {
            hinted.contains(id) || room.checked_sub(1).inspect(|&left| room = left).is_some()
        };
        let blocks: Vec<_> = self.prefix(rank, hashes).into_iter().take_while(fits).collect();
        let count = blocks.len();
        // The latest hint about a chain decides how long it stays.
        let earlier = self.hinted(rank).find(|(_, hold)| hold.blocks == blocks);
        earlier.map(|(id, _)| id).into_iter().for_each(|id| self.let_go(id));
        let allowed = count > 0 && self.hinted(rank).count() < MAX_HINT_HOLDS;
        allowed.then(|| (self.insert_hold(Hold { rank, blocks, hinted: true }), count))
    }

    /// The blocks of a hold; none if it has ended.
    pub fn held(&self, id: HoldId) -> &[BlockId] {
        self.holds.get(&id).map_or(&[], |hold| &hold.blocks)
    }

    /// How many of a rank's blocks hints hold.
    pub fn hinted_count(&self, rank: RankId) -> usize {
        self.hinted_blocks(rank).len()
    }

    /// Ends a hold, unless it has ended.
    pub fn let_go(&mut self, id: HoldId) {
        if let Some(Hold { rank, blocks, .. }) = self.holds.remove(&id) {
            self.release(rank, &blocks);
            self.changed.push(rank);
        }
    }

    /// Ends the oldest hold of a hint, for a request that needs the room. Says whether
    /// there was one.
    pub fn revoke_hint(&mut self, rank: RankId) -> bool {
        let oldest = self.hinted(rank).next().map(|(id, _)| id);
        oldest.inspect(|&id| self.let_go(id)).is_some()
    }

    /// Ends the holds of hints that end within `blocks`.
    pub(super) fn revoke_hints_on(&mut self, rank: RankId, blocks: &[BlockId]) {
        let within = self.hinted(rank).filter(|(_, hold)| blocks.starts_with(&hold.blocks));
        within.map(|(id, _)| id).collect::<Vec<_>>().into_iter().for_each(|id| self.let_go(id));
    }

    pub(super) fn prefetch_budget(&self, rank: RankId) -> usize {
        (self.device(rank).occupancy().total() as f64 * self.policy.prefetch_budget) as usize
    }

    pub(super) fn hinted_blocks(&self, rank: RankId) -> FxHashSet<BlockId> {
        self.hinted(rank).flat_map(|(_, hold)| hold.blocks.iter().copied()).collect()
    }

    fn hinted(&self, rank: RankId) -> impl Iterator<Item = (HoldId, &Hold)> {
        let holds = self.holds.iter().map(|(&id, hold)| (id, hold));
        holds.filter(move |(_, hold)| hold.hinted && hold.rank == rank)
    }

    fn insert_hold(&mut self, hold: Hold) -> HoldId {
        let id = HoldId(self.new_id());
        self.device_mut(hold.rank).hold(&hold.blocks, Holder::User);
        self.holds.insert(id, hold);
        id
    }
}
