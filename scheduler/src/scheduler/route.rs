//! Chooses the rank for a request.

use terrace_kvcache::{BlockHash, PerTier, RankId, Tier, TurnId};

use super::Scheduler;
use crate::rank::Rank;
use crate::routing::{PromptKind, RankLoad};
use crate::{Content, Role};

/// A token that a rank must load weighs at most this many times less than one that it must compute.
const LOAD_DISCOUNT: usize = 8;

impl Scheduler {
    /// The best rank of the prefill pool or of the others, and the prompt tokens that it lacks.
    pub(crate) fn route(&self, content: &Content, turn: TurnId, prefill: bool) -> (RankId, usize) {
        if self.ranks.len() == 1 {
            return (RankId(0), 0);
        }
        let (cache, hashes, size) =
            (&self.shared.cache, content.block_hashes(), self.limits.block_size);
        let remote = cache.lookup(RankId(0), &[Tier::Remote], hashes).total();
        // The tokens that a rank would compute, and as many as it could compute while it loads.
        let work = |rank: RankId| {
            let mut rows = cache.lookup(rank, &[Tier::Device, Tier::Host, Tier::Disk], hashes);
            rows[Tier::Remote] = remote.saturating_sub(rows.total());
            let loads = Tier::LOWER.into_iter().filter(|&tier| rows[tier] > 0).map(|tier| {
                let share = cache.load_share(rank, tier).clamp(1.0 / LOAD_DISCOUNT as f64, 1.0);
                (share * (rows[tier] * size) as f64) as usize
            });
            (content.known().saturating_sub(rows.total() * size), loads.sum::<usize>())
        };
        let kind = match !prefill && self.prefill_limits.is_some() {
            true => PromptKind::HandedOver,
            false => PromptKind::of(cache.turn_continues(turn)),
        };
        let cost = |rank: &&Rank| {
            let Rank { backlog, context, recent_tokens, .. } = **rank;
            let load = RankLoad { backlog, context, requests: rank.requests(), recent_tokens };
            self.strategy.routing.cost(load, kind, || match (kind, work(rank.id)) {
                // A rank that is handed its blocks saves only a copy by having them.
                (PromptKind::HandedOver, (computed, loaded)) => computed / LOAD_DISCOUNT + loaded,
                (_, (computed, loaded)) => computed + loaded,
            })
        };
        // Ties go to the rank that has waited longest for a request, which spreads the cache.
        let pool = self.ranks.iter().filter(|rank| (rank.role == Role::Prefill) == prefill);
        let best = pool.min_by_key(|rank| (rank.lost, cost(rank), rank.last_chosen));
        let best = best.expect("the pool has a rank").id;
        (best, work(best).0)
    }

    /// The tokens of a prompt that a rank is `lacking`, and those that it could compute while it loads.
    pub(crate) fn work(&self, content: &Content, (rank, lacking): (RankId, usize)) -> usize {
        let cache = &self.shared.cache;
        let rows = cache.lookup(rank, &Tier::ALL, content.block_hashes());
        let loads =
            Tier::LOWER.map(|tier| cache.load_share(rank, tier).min(1.0) * rows[tier] as f64);
        lacking + loads.iter().sum::<f64>() as usize * self.limits.block_size
    }

    /// Notes that a rank was given a prompt of this many tokens.
    pub(crate) fn note_routed(&mut self, rank: RankId, tokens: usize) {
        self.ranks[rank.index()].last_chosen = self.tick();
        self.ranks[rank.index()].recent_tokens += tokens;
        self.routed += 1;
        RankLoad::age(self.routed, self.ranks.iter_mut().map(|it| &mut it.recent_tokens));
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
