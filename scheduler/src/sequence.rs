//! The progress of one request.
//!
//! A request has no phases. Its positions are *computed* (their step has finished), *scheduled*
//! (their step was handed out) or neither, and they catch up with its tokens, which are *known* or
//! still being drawn by a step in flight: `computed <= scheduled <= known + drawing`.

use std::sync::Arc;
use std::time::Duration;

use terrace_kvcache::{BlockId, BlockName, Cache, JobId, PerTier, RankId};

use crate::legs::Duty;
use crate::{
    Chunk, Content, Draw, FinishReason, Input, Request, RequestId, Sampling, Score, Stopping,
    TokenId, TokenMask,
};

/// What limits the next draw.
#[derive(Debug)]
enum Mask {
    None,
    /// Bans the stop tokens until `min_tokens` are out.
    Early(Arc<TokenMask>),
    /// The driver's mask for this one draw.
    Given(Arc<TokenMask>),
    /// The driver has yet to give it.
    Awaited,
}

#[derive(Debug)]
pub(crate) struct Sequence {
    pub(crate) id: RequestId,
    content: Content,
    sampling: Arc<Sampling>,
    stopping: Stopping,
    mask: Mask,
    prompt_len: usize,
    blocks: Arc<Vec<BlockId>>,
    computed: usize,
    scheduled: usize,
    drawing: usize,
    /// The prompt positions before this one need no scoring, or were scheduled for it.
    scored: usize,
    /// The blocks that were offered to the lower tiers.
    written: usize,
    /// Its place in the order in which requests came to its rank.
    pub(crate) arrival: u64,
    /// Its part in a handoff.
    pub(crate) duty: Duty,
    /// The prompt tokens that routing expected it to compute, until it has.
    pub(crate) backlog: usize,
    /// Whether [`Event::Started`](crate::Event::Started) has been sent.
    pub(crate) started: bool,
    /// Whether its blocks were sent for while it waited.
    pub(crate) prefetched: bool,
    /// It has its blocks, but this job is still filling some.
    pub(crate) loading: Option<JobId>,
    /// Since when only blocks that are on their way have kept it from running.
    pub(crate) stalled: Option<Duration>,
    /// The blocks that it last started with, by tier.
    pub(crate) hits: PerTier<usize>,
    pub(crate) cancelled: bool,
    /// It has finished, and holds its blocks only because a step in flight still writes to them.
    pub(crate) ended: bool,
}

impl Sequence {
    pub(crate) fn new(Request { id, content, sampling, stopping }: Request, duty: Duty) -> Self {
        let prompt_len = content.known();
        let mask = match &sampling.first_mask {
            Some(first) => Mask::Given(first.clone()),
            None if stopping.min_tokens == 0 || stopping.stop_tokens.is_empty() => Mask::None,
            None => Mask::Early(Arc::new(TokenMask::banning(&stopping.stop_tokens))),
        };
        Self {
            id,
            mask,
            scored: if sampling.prompt_logprobs.is_some() { 0 } else { prompt_len - 1 },
            content,
            sampling,
            stopping,
            prompt_len,
            blocks: Arc::default(),
            computed: 0,
            scheduled: 0,
            drawing: 0,
            written: 0,
            arrival: 0,
            duty,
            backlog: 0,
            started: false,
            prefetched: false,
            loading: None,
            stalled: None,
            hits: PerTier::default(),
            cancelled: false,
            ended: false,
        }
    }

    pub(crate) fn blocks(&self) -> &[BlockId] {
        &self.blocks
    }

    pub(crate) fn names(&self) -> &Arc<Vec<BlockName>> {
        self.content.names()
    }

    pub(crate) fn prompt_len(&self) -> usize {
        self.prompt_len
    }

    /// The blocks that will be full once `ahead` more positions are computed.
    pub(crate) fn full_blocks(&self, ahead: usize, block_size: usize) -> &[BlockId] {
        &self.blocks[..(self.computed + ahead) / block_size]
    }

    pub(crate) fn known(&self) -> usize {
        self.content.known()
    }

    /// The first position that no step has been given.
    pub(crate) fn scheduled(&self) -> usize {
        self.scheduled
    }

    /// Whether it is past its prompt, so that a client waits for a token from each step.
    pub(crate) fn is_streaming(&self) -> bool {
        !self.ended && self.scheduled >= self.prompt_len && self.scheduled + 1 >= self.known()
    }

    pub(crate) fn in_flight(&self) -> bool {
        self.scheduled > self.computed
    }

    /// The positions that could be scheduled now.
    pub(crate) fn remaining(&self) -> usize {
        if self.ended || self.loading.is_some() || self.drawn() >= self.stopping.max_tokens {
            return 0;
        }
        match self.mask {
            // The last known position draws, so only those before it can be computed.
            Mask::Awaited => (self.known() - 1).saturating_sub(self.scheduled),
            _ => self.known() + self.drawing - self.scheduled,
        }
    }

    /// Takes the mask of its next draw, if it is waiting for one.
    pub(crate) fn guide(&mut self, mask: Arc<TokenMask>) {
        if matches!(self.mask, Mask::Awaited) && self.drawing == 0 {
            self.mask = Mask::Given(mask);
        }
    }

    /// The names of the blocks that may come from the cache. A position whose output is needed
    /// must be computed, as only its keys and values are cached.
    pub(crate) fn reusable(&self, block_size: usize) -> &[BlockName] {
        let scoring = self.scored + 1 < self.prompt_len;
        let first_needed = if scoring { self.scored } else { self.known() - 1 };
        let names = self.content.names();
        &names[..names.len().min(first_needed / block_size)]
    }

    /// Whether it will soon publish a block at this index under this name.
    pub(crate) fn is_computing(&self, index: usize, name: &BlockName, block_size: usize) -> bool {
        let end = (index + 1) * block_size;
        (self.computed + 1..=self.known()).contains(&end)
            && !self.ended
            && self.content.names().get(index) == Some(name)
    }

    /// Begins to run with `blocks`, whose first `cached` positions are already computed.
    pub(crate) fn start(&mut self, blocks: Vec<BlockId>, cached: usize) {
        self.blocks = Arc::new(blocks);
        (self.computed, self.scheduled) = (cached, cached);
    }

    /// Passes over positions whose keys and values have been copied in.
    pub(crate) fn skip(&mut self, positions: usize) {
        self.computed += positions;
        self.scheduled += positions;
    }

    /// Offers its full blocks to the lower tiers, if any is new since it last did.
    pub(crate) fn write_through(&mut self, block_size: usize, rank: RankId, cache: &mut Cache) {
        let full = (self.computed / block_size).min(self.names().len());
        if full > std::mem::replace(&mut self.written, full) {
            cache.write_through(rank, &self.names()[..full], &self.blocks[..full]);
        }
    }

    /// Whether its blocks have a place for `len` more positions.
    pub(crate) fn has_room(&self, len: usize, block_size: usize) -> bool {
        self.scheduled + len <= self.blocks.len() * block_size
    }

    pub(crate) fn grow(&mut self, block: BlockId) {
        Arc::make_mut(&mut self.blocks).push(block);
    }

    /// Gives its blocks back. It can be started again, from what the cache still holds by then.
    pub(crate) fn release(&mut self, block_size: usize, rank: RankId, cache: &mut Cache) {
        assert!(!self.in_flight(), "a step still writes to these blocks");
        self.write_through(block_size, rank, cache);
        cache.release(rank, &self.blocks);
        self.start(Vec::new(), 0);
    }

    /// Hands out the next `len` positions.
    pub(crate) fn take(&mut self, len: usize) -> Chunk {
        let (start, end) = (self.scheduled, self.scheduled + len);
        let input = match self.content.tokens() {
            None => Input::Opaque,
            Some(tokens) if start == tokens.len() => Input::Drawn,
            Some(tokens) => Input::Tokens(tokens[start..end].to_vec()),
        };
        let draw = (end == self.known() + self.drawing).then(|| Draw {
            sampling: self.sampling.clone(),
            prompt_len: self.prompt_len,
            history: self.content.tokens().filter(|_| self.sampling.has_penalty()).cloned(),
            mask: self.take_mask(),
        });
        self.scheduled = end;
        self.drawing += usize::from(draw.is_some());
        let (blocks, score) = (self.blocks.clone(), self.take_score(end));
        Chunk { request: self.id, start, len, input, blocks, score, draw }
    }

    /// The output that is left after its step in flight, if it decodes and has no real tokens.
    pub(crate) fn leap_room(&self) -> Option<usize> {
        let decodes = self.drawing == 1 && self.known() > self.prompt_len && !self.ended;
        let is_plain = self.scheduled == self.computed + 1 && self.content.tokens().is_none();
        (decodes && is_plain).then(|| self.stopping.max_tokens - self.drawn())
    }

    /// Adds up to `tokens` to its step in flight, as if they had been drawn, and says how many fit.
    pub(crate) fn leap(&mut self, tokens: usize, block_size: usize) -> usize {
        let tokens = tokens.min(self.blocks.len() * block_size - self.scheduled);
        self.content.lengthen(tokens);
        self.scheduled += tokens;
        tokens
    }

    /// Notes that a step computed `len` more positions, and publishes the blocks that they fill.
    pub(crate) fn advance(
        &mut self,
        len: usize,
        block_size: usize,
        rank: RankId,
        cache: &mut Cache,
    ) {
        let filled = self.computed / block_size..(self.computed + len) / block_size;
        self.computed += len;
        for index in filled {
            if let Some(&name) = self.content.names().get(index) {
                cache.publish(rank, self.blocks[index], name);
            }
        }
    }

    /// Appends a drawn token, and says whether it is the last.
    pub(crate) fn push(&mut self, token: TokenId) -> Option<FinishReason> {
        self.drawing -= 1;
        self.content.push(token);
        if self.stopping.stop_tokens.contains(&token) {
            return Some(FinishReason::Stop);
        }
        (self.known() - self.prompt_len >= self.stopping.max_tokens).then_some(FinishReason::Length)
    }

    /// Output tokens, with those still being drawn.
    fn drawn(&self) -> usize {
        self.known() - self.prompt_len + self.drawing
    }

    fn take_mask(&mut self) -> Option<Arc<TokenMask>> {
        match &self.mask {
            Mask::Early(mask) if self.drawn() < self.stopping.min_tokens => Some(mask.clone()),
            Mask::Given(mask) => {
                let mask = mask.clone();
                self.mask = Mask::Awaited;
                Some(mask)
            }
            _ => None,
        }
    }

    fn take_score(&mut self, chunk_end: usize) -> Option<Score> {
        let (start, end) = (self.scored, chunk_end.min(self.prompt_len - 1));
        if start >= end {
            return None;
        }
        self.scored = end;
        let targets = self.content.tokens()?[start + 1..=end].to_vec();
        Some(Score { start, targets, top: self.sampling.prompt_logprobs? })
    }
}
