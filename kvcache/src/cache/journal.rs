//! A record of the blocks that each pool gains and loses, for those who mirror the cache.

use super::{Cache, PoolId};
use crate::{BlockHash, RankId, Tier};

/// Whether a pool has a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    /// It does not.
    Absent,
    /// The contents are on their way.
    Arriving,
    /// The block can be matched.
    Present,
}

/// The state of one block in one pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Residency {
    /// The rank of the pool; the first for the remote pool, which all share.
    pub rank: RankId,
    /// Its tier.
    pub tier: Tier,
    /// The block.
    pub hash: BlockHash,
    /// Whether it is there.
    pub presence: Presence,
}

impl Cache {
    /// Has every pool note its changes from now on, until they are [taken](Self::take_journal).
    pub fn keep_journal(&mut self) {
        for pool in self.pools().collect::<Vec<_>>() {
            self.pool_mut(pool).journal.get_or_insert_default();
        }
    }

    /// The present state of each block that may have changed since the last call. One may be listed
    /// several times.
    pub fn take_journal(&mut self) -> Vec<Residency> {
        let mut changes = Vec::new();
        for pool in self.pools() {
            let touched = self.pool_mut(pool).journal.as_mut().map(std::mem::take);
            changes.extend(touched.into_iter().flatten().map(|hash| self.residency(pool, hash)));
        }
        changes
    }

    /// Every block that a pool has or is getting, which is what the journal adds up to.
    pub fn contents(&self) -> impl Iterator<Item = Residency> + '_ {
        let of = move |pool| self.pool(pool).hashes().map(move |hash| self.residency(pool, hash));
        self.pools().flat_map(of)
    }

    fn residency(&self, (rank, tier): PoolId, hash: BlockHash) -> Residency {
        let pool = self.pool((rank, tier));
        let presence = match pool.claimant(&hash) {
            None => Presence::Absent,
            Some(block) if pool.is_complete(block) => Presence::Present,
            Some(_) => Presence::Arriving,
        };
        Residency { rank, tier, hash, presence }
    }
}
