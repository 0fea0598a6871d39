//! Makes prompts that have a trace's lengths and share exactly the prefixes that it names.
//!
//! A prompt is drawn from a [`Lexicon`] of entries that are one token each, so its length is known
//! without tokenizing it. Each block's entries follow from its id, its pass and the run's seed.

mod format;
mod lexicon;
mod text;

use std::sync::Arc;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use terrace_traces::{BlockId, Request, Trace};

pub(crate) use lexicon::{Counter, Lexicon};

pub use self::format::{PromptFormat, Tokenizer};
pub use self::text::SendText;
pub(crate) use self::text::Texts;

/// The prompts of one run.
pub(crate) struct Prompts {
    lexicon: Arc<Lexicon>,
    seed: u64,
    block_size: u32,
    /// Each block's number among all that continue the same prefix.
    block_ranks: Vec<u32>,
    /// The same for each request's tokens past its last block.
    tail_ranks: Vec<u32>,
}

/// What a stream of random numbers is for.
#[derive(Clone, Copy)]
enum Stream {
    Block(BlockId),
    Tail(usize),
    /// Where the ranks of a prefix's continuations start in the lexicon.
    After(Option<BlockId>),
}

impl Prompts {
    /// Runs with different `seed` share no block.
    pub(crate) fn new(lexicon: Arc<Lexicon>, trace: &Trace, seed: u64) -> Self {
        let mut continuations = vec![0_u32; trace.distinct_blocks() + 1];
        let mut next_rank = |before: Option<BlockId>| {
            let count = &mut continuations[slot(before)];
            std::mem::replace(count, *count + 1)
        };
        let mut block_ranks = Vec::with_capacity(trace.distinct_blocks());
        let mut tail_ranks = Vec::with_capacity(trace.requests().len());
        for request in trace.requests() {
            let mut before = None;
            for &block in &request.blocks {
                // Ids count up in order of first use.
                if block.index() == block_ranks.len() {
                    block_ranks.push(next_rank(before));
                }
                before = Some(block);
            }
            tail_ranks.push(next_rank(before));
        }
        Self { lexicon, seed, block_size: trace.block_size().unwrap_or(1), block_ranks, tail_ranks }
    }

    /// Appends the prompt of `request`, which is at `position` in the trace, as a JSON value.
    pub(crate) fn write(&self, pass: usize, position: usize, request: &Request, out: &mut Vec<u8>) {
        // The server's frame takes the place of the first and the last tokens, so that every other
        // token stands where the trace has it.
        let frame = self.lexicon.frame;
        let end = request.input_tokens.saturating_sub(frame.after).max(frame.before + 1);
        let entries = self.entries(pass_salt(self.seed, pass), position, request);
        self.lexicon.write(entries.take(end as usize).skip(frame.before as usize), out);
    }

    /// The positions in the lexicon of the request's tokens, and of as many more as are asked for.
    fn entries(&self, salt: u64, position: usize, request: &Request) -> impl Iterator<Item = u32> {
        let befores = std::iter::once(None).chain(request.blocks.iter().copied().map(Some));
        let blocks = request.blocks.iter().zip(befores).flat_map(move |(&block, before)| {
            let rank = self.block_ranks[block.index()];
            self.run(salt, Stream::Block(block), before, rank).take(self.block_size as usize)
        });
        let last = request.blocks.last().copied();
        blocks.chain(self.run(salt, Stream::Tail(position), last, self.tail_ranks[position]))
    }

    /// Endless entries. The first is set by `rank`, so that what follows one prefix differs from
    /// its very first token and not just probably.
    fn run(
        &self,
        salt: u64,
        stream: Stream,
        before: Option<BlockId>,
        rank: u32,
    ) -> impl Iterator<Item = u32> {
        let size = self.lexicon.size();
        let first = (Stream::After(before).rng(salt).random_range(0..size) + rank % size) % size;
        let mut rng = stream.rng(salt);
        std::iter::once(first).chain(std::iter::repeat_with(move || rng.random_range(0..size)))
    }
}

impl Stream {
    fn rng(self, salt: u64) -> SmallRng {
        let (index, kind) = match self {
            Stream::Block(block) => (block.index(), 0),
            Stream::Tail(position) => (position, 1),
            Stream::After(before) => (slot(before), 2),
        };
        SmallRng::seed_from_u64(salt ^ ((index as u64) << 2 | kind))
    }
}

/// What sets the prompts of one pass apart from those of every other pass and seed.
fn pass_salt(seed: u64, pass: usize) -> u64 {
    SmallRng::seed_from_u64(seed ^ (pass as u64).wrapping_mul(0xd6e8_feb8_6659_fd93)).random()
}

/// Zero for the start of a prompt, and a block's index plus one.
fn slot(before: Option<BlockId>) -> usize {
    before.map_or(0, |block| block.index() + 1)
}
