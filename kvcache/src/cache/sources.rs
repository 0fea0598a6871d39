//! Where a rank can get the blocks that its device lacks, and whether that is sooner than computing.

use std::ops::Range;

use super::{Cache, PoolId};
use crate::cost::Direction;
use crate::{BlockHash, BlockId, LoadPolicy, PerTier, RankId, Tier};

/// A block and the pool that has it.
pub(super) type Found = (PoolId, BlockId);

/// The tier that a pool is to a rank. All memory of other ranks is remote.
pub(super) fn tier_for(rank: RankId, (owner, tier): PoolId) -> Tier {
    if owner == rank { tier } else { Tier::Remote }
}

impl Cache {
    /// How long a rank takes to load a row from a tier, as a share of computing it; 0 until known.
    pub fn load_share(&self, rank: RankId, tier: Tier) -> f64 {
        let costs = &self.ranks[rank.index()].costs;
        costs.compute.map_or(0.0, |it| costs.block_time(Direction::Load, tier) / it.row)
    }

    /// Whether blocks from peers are worth waiting for. They count as the remote tier.
    pub fn peers_pay(&self, rank: RankId, blocks_per_row: f64) -> bool {
        let weight = self.ranks[rank.index()].costs.compute.map_or(1.0, |it| it.weight);
        self.policy.load == LoadPolicy::Always
            || self.load_share(rank, Tier::Remote) * blocks_per_row <= weight
    }

    /// The pools beside its device that may have blocks of a prompt for a rank, nearest first. If
    /// ranks share their memory, those of the rank that last ran a prefix of it are among them.
    pub(super) fn sources(&self, rank: RankId, rows: &[BlockHash]) -> Vec<PoolId> {
        let last = self.ranks_share.then(|| self.tree.last_rank(rows)).flatten();
        let neighbour = last.filter(|&other| other != rank);
        let pools = self.ranks[rank.index()].costs.order().into_iter().flat_map(|tier| {
            let others = neighbour.filter(|_| tier == Tier::Remote).into_iter();
            std::iter::once((rank, tier))
                .chain(others.flat_map(|other| [(other, Tier::Device), (other, Tier::Host)]))
        });
        pools.filter(|&pool| self.pool(pool).occupancy().total() > 0).collect()
    }

    /// The first of `pools` that has a block.
    pub(super) fn find_in(&self, pools: &[PoolId], hash: &BlockHash) -> Option<Found> {
        pools.iter().find_map(|&pool| Some((pool, self.pool(pool).find(hash)?)))
    }

    /// The same for the longest prefix of `hashes` that they have.
    pub(super) fn find_all(&self, pools: &[PoolId], hashes: &[BlockHash]) -> Vec<Found> {
        hashes.iter().map_while(|hash| self.find_in(pools, hash)).collect()
    }

    /// The blocks after the first `present` of a dense model's `rows` that are worth loading.
    pub(super) fn worth_loading(
        &self,
        rank: RankId,
        (rows, present): (&[BlockHash], usize),
        at_any_cost: bool,
    ) -> Vec<Found> {
        let mut found = self.find_all(&self.sources(rank, rows), &rows[present..]);
        if at_any_cost || self.policy.load == LoadPolicy::Always {
            return found;
        }
        let (end, mut blocks) = (present + found.len(), PerTier::<usize>::default());
        let mut best = (0, self.seconds_to_get(rank, blocks, present..end, 0.0));
        for run in found.chunk_by(|a, b| a.0 == b.0) {
            blocks[tier_for(rank, run[0].0)] += run.len();
            let seconds = self.seconds_to_get(rank, blocks, present + blocks.total()..end, 0.0);
            if seconds <= best.1 {
                best = (blocks.total(), seconds);
            }
        }
        found.truncate(best.0);
        found
    }

    /// How long a rank would take to load `blocks` and then compute `rows`, behind the copies and the
    /// prompts that it has begun. The first `free` seconds of loading do not count.
    pub(super) fn seconds_to_get(
        &self,
        rank: RankId,
        blocks: PerTier<usize>,
        rows: Range<usize>,
        free: f64,
    ) -> f64 {
        let costs = &self.ranks[rank.index()].costs;
        let Some(compute) = costs.compute else { return 0.0 };
        let used = Tier::LOWER.into_iter().filter(|&tier| blocks[tier] > 0);
        let loads = used.map(|tier| costs.copy_time(self.now, Direction::Load, tier, blocks[tier]));
        loads.map(|seconds| seconds - free).fold(compute.backlog, f64::max)
            + compute.weight * compute.seconds(rows)
    }
}
