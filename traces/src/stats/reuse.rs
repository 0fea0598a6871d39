//! The hit ratio of an LRU prefix cache at every size, from one pass over the prompts.
//!
//! Requests are taken one at a time and finish at once. Each refreshes its blocks from last to
//! first, so a block is always more recent than those after it. A cache of N slots then holds the
//! N most recent blocks (Mattson's stack property), and a block hits if it is among them.

use crate::{BlockId, Trace};

/// The hit ratio at one size of cache.
#[derive(Debug, Clone, Copy, PartialEq, serde::Serialize)]
pub struct CachePoint {
    /// The size of the cache.
    pub cache_tokens: u64,
    /// The share of prompt tokens found in it.
    pub hit_ratio: f64,
}

/// How much of a trace's prompts a cache would hold.
#[derive(Debug, Clone)]
pub struct Reuse {
    block_size: u32,
    input_tokens: u64,
    /// The tokens that hit in a cache of N slots, for N from zero to the number of blocks.
    hit_tokens: Vec<u64>,
}

impl Reuse {
    /// Measures `trace`, if it has block ids.
    pub fn of(trace: &Trace) -> Option<Self> {
        let requests = trace.requests().iter();
        let input_tokens = requests.clone().map(|request| u64::from(request.input_tokens)).sum();
        let prompts = requests.map(|request| (request.input_tokens, &request.blocks[..]));
        Some(Self::measure(prompts, trace.block_size()?, input_tokens))
    }

    /// Measures prompts, each a length and its blocks, in order of arrival.
    pub(super) fn measure<'a>(
        prompts: impl Iterator<Item = (u32, &'a [BlockId])> + Clone,
        block_size: u32,
        input_tokens: u64,
    ) -> Self {
        let uses = prompts.clone().flat_map(|(_, blocks)| blocks);
        let distinct = uses.clone().max().map_or(0, |highest| highest.index() + 1);
        let mut recency = Recency::new(distinct, uses.count());
        let mut hit_tokens = vec![0; distinct + 1];
        for (input, blocks) in prompts {
            let starts = (0..input).step_by(block_size as usize);
            for (&block, start) in blocks.iter().zip(starts) {
                let Some(depth) = recency.depth(block) else { break };
                hit_tokens[depth] += u64::from(block_size.min(input - start));
            }
            blocks.iter().rev().for_each(|&block| recency.touch(block));
        }
        for slots in 1..hit_tokens.len() {
            hit_tokens[slots] += hit_tokens[slots - 1];
        }
        Self { block_size, input_tokens, hit_tokens }
    }

    /// The number of different blocks.
    pub fn distinct_blocks(&self) -> usize {
        self.hit_tokens.len() - 1
    }

    /// The share of prompt tokens that hit in a cache without limit.
    pub fn ideal_hit_ratio(&self) -> f64 {
        self.lru_hit_ratio(u64::MAX)
    }

    /// The share of prompt tokens that hit in a cache of `cache_tokens`.
    pub fn lru_hit_ratio(&self, cache_tokens: u64) -> f64 {
        let slots = (cache_tokens / u64::from(self.block_size)).min(self.distinct_blocks() as u64);
        self.hit_tokens[slots as usize] as f64 / self.input_tokens.max(1) as f64
    }

    /// The hit ratio at 1,000, 3,000, 10,000 tokens and so on, until it reaches the ideal.
    pub fn curve(&self) -> Vec<CachePoint> {
        let sizes = (3..19).flat_map(|power| [10_u64.pow(power), 3 * 10_u64.pow(power)]);
        let mut curve = Vec::new();
        for cache_tokens in sizes {
            let hit_ratio = self.lru_hit_ratio(cache_tokens);
            curve.push(CachePoint { cache_tokens, hit_ratio });
            if hit_ratio >= self.ideal_hit_ratio() {
                break;
            }
        }
        curve
    }
}

/// Ranks blocks by their last use, with a Fenwick tree over the ticks at which one was last used.
struct Recency {
    /// Zero for a block that was never used.
    last_tick: Vec<usize>,
    tree: Vec<u32>,
    tick: usize,
    used_blocks: usize,
}

impl Recency {
    fn new(blocks: usize, uses: usize) -> Self {
        Self { last_tick: vec![0; blocks], tree: vec![0; uses + 1], tick: 0, used_blocks: 0 }
    }

    /// One for the most recent block, two for the one before, and so on.
    fn depth(&self, block: BlockId) -> Option<usize> {
        let mut node = self.last_tick[block.index()].checked_sub(1)?;
        let mut older = 0;
        while node > 0 {
            older += self.tree[node] as usize;
            node &= node - 1;
        }
        Some(self.used_blocks - older)
    }

    fn touch(&mut self, block: BlockId) {
        self.tick += 1;
        match std::mem::replace(&mut self.last_tick[block.index()], self.tick) {
            0 => self.used_blocks += 1,
            earlier => self.add(earlier, -1),
        }
        self.add(self.tick, 1);
    }

    fn add(&mut self, mut node: usize, change: i32) {
        while let Some(count) = self.tree.get_mut(node) {
            *count = count.wrapping_add_signed(change);
            node += 1 << node.trailing_zeros();
        }
    }
}
