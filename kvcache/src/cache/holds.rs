//! Keeps blocks in place for something other than a running request.

use std::collections::hash_map::Entry;

use rustc_hash::FxHashSet;

use super::Cache;
use crate::pool::Holder;
use crate::{BlockHash, BlockId, RankId, Tier};

/// The most holds that hints may have on one rank.
const MAX_HINT_HOLDS: usize = 1024;

/// Identifies a hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HoldId(u64);

#[derive(Debug)]
pub(super) struct Hold {
    pub(super) rank: RankId,
    pub(super) tier: Tier,
    pub(super) blocks: Vec<BlockId>,
    pub(super) kind: HoldKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum HoldKind {
    /// For a decode request or a peer. Only its maker ends it.
    Firm,
    Hint,
    Pin {
        tenant: u32,
        /// The last row of the prompt, however much of it is pinned.
        prompt: BlockHash,
    },
}

impl Hold {
    /// Whether it counts against the prefetch budget, and ends for a request that needs the room.
    fn is_hinted(&self) -> bool {
        self.tier == Tier::Device && self.kind != HoldKind::Firm
    }
}

impl Cache {
    /// Keeps blocks, which are held or cached, until [`let_go`](Self::let_go).
    pub fn hold(&mut self, rank: RankId, tier: Tier, blocks: Vec<BlockId>) -> HoldId {
        self.insert_hold(Hold { rank, tier, blocks, kind: HoldKind::Firm })
    }

    /// Holds as much of a prefix on the device as the prefetch budget allows, and says how many rows.
    /// A resume set is held whole or not at all.
    pub fn hold_for_hint(&mut self, rank: RankId, hashes: &[BlockHash]) -> Option<(HoldId, usize)> {
        let hinted = &self.ranks[rank.index()].hinted;
        let mut room = self.prefetch_budget(rank).saturating_sub(hinted.len());
        let fits = |id: &BlockId| {
            hinted.contains_key(id) || room.checked_sub(1).inspect(|&left| room = left).is_some()
        };
        let rows = self.lookup(rank, &[Tier::Device], hashes).total();
        let wanted: Vec<_> = self.groups.resume_set(&hashes[..rows]).collect();
        let blocks: Vec<_> = self.prefix(rank, &wanted).into_iter().take_while(fits).collect();
        let count = match self.groups.is_hybrid() {
            true => usize::from(blocks.len() == wanted.len()) * rows,
            false => blocks.len(),
        };
        // The latest hint about a chain decides how long it stays.
        let kind = HoldKind::Hint;
        self.revoke_holds(|hold| hold.rank == rank && hold.kind == kind && hold.blocks == blocks);
        let allowed = count > 0 && self.hinted(rank).count() < MAX_HINT_HOLDS;
        allowed.then(|| (self.insert_hold(Hold { rank, tier: Tier::Device, blocks, kind }), count))
    }

    /// The blocks of a hold; none if it has ended.
    pub fn held(&self, id: HoldId) -> &[BlockId] {
        self.holds.get(&id).map_or(&[], |hold| &hold.blocks)
    }

    /// How many of a rank's blocks hints hold.
    pub fn hinted_count(&self, rank: RankId) -> usize {
        self.ranks[rank.index()].hinted.len()
    }

    /// Ends a hold, unless it has ended.
    pub fn let_go(&mut self, id: HoldId) {
        if let Some(hold) = self.holds.remove(&id) {
            let (hinted, Hold { rank, tier, blocks, .. }) = (hold.is_hinted(), hold);
            if hinted {
                let counts = &mut self.ranks[rank.index()].hinted;
                for &block in &blocks {
                    let Entry::Occupied(mut count) = counts.entry(block) else {
                        unreachable!("the blocks of a hint were counted when it took hold of them");
                    };
                    *count.get_mut() -= 1;
                    if *count.get() == 0 {
                        count.remove();
                    }
                }
            }
            self.pool_mut((rank, tier)).release(&blocks, Holder::User);
            self.changed.push(rank);
        }
    }

    /// Ends the oldest hold of a hint, or else the oldest pin on the device, for a request that needs
    /// the room. Says whether there was one.
    pub fn revoke_hint(&mut self, rank: RankId) -> bool {
        let oldest =
            self.hinted(rank).min_by_key(|(_, it)| it.kind != HoldKind::Hint).map(|(id, _)| id);
        oldest.inspect(|&id| self.let_go(id)).is_some()
    }

    /// Ends the holds of hints that have no block but `blocks`.
    pub(super) fn revoke_hints_on(&mut self, rank: RankId, blocks: FxHashSet<BlockId>) {
        let is_within = |hold: &Hold| hold.blocks.iter().all(|block| blocks.contains(block));
        self.revoke_holds(|hold| hold.rank == rank && hold.is_hinted() && is_within(hold));
    }

    /// Ends the holds of hints and pins that pass a test.
    pub(super) fn revoke_holds(&mut self, test: impl Fn(&Hold) -> bool) {
        let chosen = self.holds.iter().filter(|(_, it)| it.kind != HoldKind::Firm && test(it));
        chosen.map(|(&id, _)| id).collect::<Vec<_>>().into_iter().for_each(|id| self.let_go(id));
    }

    pub(super) fn prefetch_budget(&self, rank: RankId) -> usize {
        (self.device(rank).occupancy().total() as f64 * self.policy.prefetch_budget) as usize
    }

    fn hinted(&self, rank: RankId) -> impl Iterator<Item = (HoldId, &Hold)> {
        let holds = self.holds.iter().map(|(&id, hold)| (id, hold));
        holds.filter(move |(_, hold)| hold.is_hinted() && hold.rank == rank)
    }

    pub(super) fn insert_hold(&mut self, hold: Hold) -> HoldId {
        let id = HoldId(self.new_id());
        self.pool_mut((hold.rank, hold.tier)).hold(&hold.blocks, Holder::User);
        if hold.is_hinted() {
            let counts = &mut self.ranks[hold.rank.index()].hinted;
            hold.blocks.iter().for_each(|&block| *counts.entry(block).or_default() += 1);
        }
        self.holds.insert(id, hold);
        id
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{CacheGroups, Owner, Policy, RankTiers};

    const RANK: RankId = RankId(0);

    /// Two ranks of 16 blocks, of which hints may hold 4.
    fn cache() -> Cache {
        let policy = Policy { prefetch_budget: 0.25, ..Policy::default() };
        Cache::new(policy, CacheGroups::FULL, [(16, RankTiers::default()); 2])
    }

    /// Leaves a chain cached on the device, and gives its hashes.
    fn cached(cache: &mut Cache, ids: &[u8]) -> Vec<BlockHash> {
        let hashes: Vec<_> = ids.iter().map(|&id| BlockHash::from_bytes([id; 32])).collect();
        for &hash in &hashes[cache.prefix(RANK, &hashes).len()..] {
            let mut table = Vec::new();
            assert!(cache.grow(RANK, 1, &mut table));
            cache.publish(RANK, table[0], hash, Owner::default());
            cache.release(RANK, &table);
        }
        hashes
    }

    #[test]
    fn a_block_counts_once_until_the_last_hint_that_holds_it_ends() {
        let mut cache = cache();
        let (one, other) = (cached(&mut cache, &[1, 2, 3]), cached(&mut cache, &[1, 2, 4, 5]));
        let (first, held) = cache.hold_for_hint(RANK, &one).unwrap();
        assert_eq!((held, cache.hinted_count(RANK)), (3, 3));
        // The shared blocks are counted already, which leaves room for one more.
        let (_, held) = cache.hold_for_hint(RANK, &other).unwrap();
        assert_eq!((held, cache.hinted_count(RANK), cache.hinted_count(RankId(1))), (3, 4, 0));
        for _ in 0..2 {
            cache.let_go(first);
            assert_eq!(cache.hinted_count(RANK), 3);
        }
        assert!(cache.revoke_hint(RANK));
        assert_eq!(cache.hinted_count(RANK), 0);
    }

    #[test]
    fn a_repeated_hint_and_a_hold_of_another_kind_add_nothing_to_the_count() {
        let mut cache = cache();
        let chain = cached(&mut cache, &[1, 2, 3]);
        let for_peer = cache.hold(RANK, Tier::Device, cache.prefix(RANK, &chain));
        assert_eq!(cache.hinted_count(RANK), 0);
        cache.hold_for_hint(RANK, &chain[..2]).unwrap();
        let (latest, _) = cache.hold_for_hint(RANK, &chain[..2]).unwrap();
        cache.let_go(for_peer);
        assert_eq!(cache.hinted_count(RANK), 2);
        cache.let_go(latest);
        assert_eq!(cache.hinted_count(RANK), 0);
    }
}
