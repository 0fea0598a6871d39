//! Chooses the rank for a request.

use terrace_kvcache::{BlockHash, PerTier, RankId, Tier};

use super::Scheduler;
use crate::rank::Rank;
use crate::routing::RankLoad;
use crate::{Content, Role};

/// A token that a rank must load weighs this many times less than one that it must compute.
const LOAD_DISCOUNT: usize = 8;

impl Scheduler {
    /// The best rank of the prefill pool or of the others, and the prompt tokens that it lacks.
    pub(crate) fn route(&self, content: &Content, prefill: bool) -> (RankId, usize) {
        if self.ranks.len() == 1 {
            return (RankId(0), 0);
        }
        let (cache, hashes, size) =
            (&self.shared.cache, content.block_hashes(), self.limits.block_size);
        let remote = cache.lookup(RankId(0), &[Tier::Remote], hashes).total();
        // The tokens that a rank would compute, and those that it would load.
        let work = |rank: RankId| {
            let own = cache.lookup(rank, &[Tier::Device, Tier::Host, Tier::Disk], hashes);
            let cached = own.total().max(remote);
            (content.known().saturating_sub(cached * size), (cached - own[Tier::Device]) * size)
        };
        // A rank that is handed its blocks saves only a copy by having them.
        let handed = !prefill && self.prefill_limits.is_some();
        let cost = |rank: &&Rank| {
            let Rank { backlog, context, .. } = **rank;
            self.strategy.routing.cost(
                RankLoad { backlog, context, requests: rank.requests() },
                || {
                    let (computed, loaded) = work(rank.id);
                    (if handed { computed / LOAD_DISCOUNT } else { computed })
                        + loaded / LOAD_DISCOUNT
                },
            )
        };
        // Ties go to the rank that has waited longest for a request, which spreads the cache.
        let pool = self.ranks.iter().filter(|rank| (rank.role == Role::Prefill) == prefill);
        let best = pool.min_by_key(|rank| (rank.lost, cost(rank), rank.last_chosen));
        let best = best.expect("the pool has a rank").id;
        (best, work(best).0)
    }

    /// The rank that would best compute what follows a chain, and its blocks in each tier there.
    pub fn lookup(&self, hashes: &[BlockHash]) -> (RankId, PerTier<usize>) {
        let decode = self.richest(hashes, false).expect("a rank decodes");
        let lacking =
            |found: PerTier<usize>| (hashes.len() - found.total()) * self.limits.block_size;
        let splits =
            |prefill: &(_, _)| self.pays_to_split(lacking(decode.1), || lacking(prefill.1));
        self.richest(hashes, true).filter(splits).unwrap_or(decode)
    }

    /// The rank of the prefill pool, or of the others, that has the most of a chain.
    pub(crate) fn richest(
        &self,
        hashes: &[BlockHash],
        prefill: bool,
    ) -> Option<(RankId, PerTier<usize>)> {
        let pool = self.ranks.iter().rev().filter(|rank| (rank.role == Role::Prefill) == prefill);
        let found =
            pool.map(|rank| (rank.id, self.shared.cache.lookup(rank.id, &Tier::ALL, hashes)));
        found.max_by_key(|(rank, blocks)| {
            (
                !self.ranks[rank.index()].lost,
                blocks.total(),
                blocks[Tier::Device],
                blocks[Tier::Host],
            )
        })
    }
}
