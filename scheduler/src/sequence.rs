//! The progress of one request.
//!
//! A request has no phases. Its positions are *computed* (their step has finished), *scheduled*
//! (their step was handed out) or neither, and they catch up with its tokens, which are *known* or
//! still being sampled by a step in flight: `computed <= scheduled <= known + placeholders`.

use std::sync::Arc;
use std::time::Duration;

use terrace_kvcache::{BlockHash, BlockId, Cache, JobId, PerTier, RankId};

use crate::kv_transfer::KvTransfer;
use crate::{
    Chunk, Content, FinishReason, Input, PromptLogprobsRequest, Request, RequestId, Sampling,
    SamplingMetadata, Stopping, TokenId, TokenMask,
};

/// What limits the next token.
#[derive(Debug)]
enum Mask {
    None,
    /// Bans the stop tokens until `min_tokens` are out.
    Early(Arc<TokenMask>),
    /// The driver's mask for this one token.
    Given(Arc<TokenMask>),
    /// The driver has yet to give it.
    Awaited,
}

#[derive(Debug)]
pub(crate) struct Sequence {
    pub(crate) id: RequestId,
    parent: Option<RequestId>,
    content: Content,
    sampling: Arc<Sampling>,
    stopping: Stopping,
    mask: Mask,
    prompt_len: usize,
    block_table: Arc<Vec<BlockId>>,
    computed: usize,
    scheduled: usize,
    /// Tokens that steps in flight are sampling.
    placeholders: usize,
    /// The prompt positions before this one need no logprobs, or a step has been asked for them.
    next_logprob: usize,
    /// The blocks that were offered to the lower tiers.
    written: usize,
    /// Its place in the order in which requests came to its rank.
    pub(crate) arrival: u64,
    /// What it does in a KV transfer.
    pub(crate) kv_transfer: KvTransfer,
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
    pub(crate) fn is_sibling_of(&self, other: &Self) -> bool {
        self.parent.is_some() && self.parent == other.parent
    }

    pub(crate) fn new(
        Request { id, parent, content, sampling, stopping }: Request,
        kv_transfer: KvTransfer,
    ) -> Self {
        let prompt_len = content.known();
        let mask = match &sampling.first_mask {
            Some(first) => Mask::Given(first.clone()),
            None if stopping.min_tokens == 0 || stopping.stop_tokens.is_empty() => Mask::None,
            None => Mask::Early(Arc::new(TokenMask::banning(&stopping.stop_tokens))),
        };
        Self {
            id,
            parent,
            mask,
            next_logprob: if sampling.prompt_logprobs.is_some() { 0 } else { prompt_len - 1 },
            content,
            sampling,
            stopping,
            prompt_len,
            block_table: Arc::default(),
            computed: 0,
            scheduled: 0,
            placeholders: 0,
            written: 0,
            arrival: 0,
            kv_transfer,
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

    pub(crate) fn block_table(&self) -> &[BlockId] {
        &self.block_table
    }

    pub(crate) fn block_hashes(&self) -> &Arc<Vec<BlockHash>> {
        self.content.block_hashes()
    }

    pub(crate) fn prompt_len(&self) -> usize {
        self.prompt_len
    }

    /// The blocks that will be full once `ahead` more positions are computed.
    pub(crate) fn full_blocks(&self, ahead: usize, block_size: usize) -> &[BlockId] {
        &self.block_table[..(self.computed + ahead) / block_size]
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
        if self.ended || self.loading.is_some() || self.output_len() >= self.stopping.max_tokens {
            return 0;
        }
        match self.mask {
            // The last known position yields a token, so without a mask only those before it can
            // run.
            Mask::Awaited => (self.known() - 1).saturating_sub(self.scheduled),
            _ => self.known() + self.placeholders - self.scheduled,
        }
    }

    /// Takes the mask of its next token, if it is waiting for one.
    pub(crate) fn set_mask(&mut self, mask: Arc<TokenMask>) {
        if matches!(self.mask, Mask::Awaited) && self.placeholders == 0 {
            self.mask = Mask::Given(mask);
        }
    }

    /// The hashes of the blocks that may come from the cache. A position whose output is needed
    /// must be computed, as only its keys and values are cached.
    pub(crate) fn reusable(&self, block_size: usize) -> &[BlockHash] {
        let owes_logprobs = self.next_logprob + 1 < self.prompt_len;
        let first_needed = if owes_logprobs { self.next_logprob } else { self.known() - 1 };
        let hashes = self.content.block_hashes();
        &hashes[..hashes.len().min(first_needed / block_size)]
    }

    /// Whether it will soon publish a block at this index under this hash.
    pub(crate) fn is_computing(&self, index: usize, hash: &BlockHash, block_size: usize) -> bool {
        let end = (index + 1) * block_size;
        (self.computed + 1..=self.known()).contains(&end)
            && !self.ended
            && self.content.block_hashes().get(index) == Some(hash)
    }

    /// Begins to run with `block_table`, whose first `cached` positions are already computed.
    pub(crate) fn start(&mut self, block_table: Vec<BlockId>, cached: usize) {
        self.block_table = Arc::new(block_table);
        (self.computed, self.scheduled) = (cached, cached);
    }

    /// Passes over positions whose keys and values have been copied in.
    pub(crate) fn skip(&mut self, positions: usize) {
        self.computed += positions;
        self.scheduled += positions;
    }

    /// Offers its full blocks to the lower tiers, if any is new since it last did.
    pub(crate) fn write_through(&mut self, block_size: usize, rank: RankId, cache: &mut Cache) {
        let full = (self.computed / block_size).min(self.block_hashes().len());
        if full > std::mem::replace(&mut self.written, full) {
            cache.write_through(rank, &self.block_hashes()[..full], &self.block_table[..full]);
        }
    }

    /// Whether its blocks have a place for `len` more positions.
    pub(crate) fn has_room(&self, len: usize, block_size: usize) -> bool {
        self.scheduled + len <= self.block_table.len() * block_size
    }

    pub(crate) fn grow(&mut self, block: BlockId) {
        Arc::make_mut(&mut self.block_table).push(block);
    }

    /// Gives its blocks back. It can be started again, from what the cache still holds by then.
    pub(crate) fn release(&mut self, block_size: usize, rank: RankId, cache: &mut Cache) {
        assert!(!self.in_flight(), "a step still writes to these blocks");
        self.write_through(block_size, rank, cache);
        cache.release(rank, &self.block_table);
        self.start(Vec::new(), 0);
    }

    /// Hands out the next `len` positions.
    pub(crate) fn take(&mut self, len: usize) -> Chunk {
        let (start, end) = (self.scheduled, self.scheduled + len);
        let input = match self.content.tokens() {
            None => Input::Opaque,
            Some(tokens) if start == tokens.len() => Input::Sampled,
            Some(tokens) => Input::Tokens(tokens[start..end].to_vec()),
        };
        let sample = (end == self.known() + self.placeholders).then(|| SamplingMetadata {
            sampling: self.sampling.clone(),
            prompt_len: self.prompt_len,
            history: self.content.tokens().filter(|_| self.sampling.has_penalty()).cloned(),
            mask: self.take_mask(),
        });
        self.scheduled = end;
        self.placeholders += usize::from(sample.is_some());
        let (block_table, prompt_logprobs) =
            (self.block_table.clone(), self.take_prompt_logprobs(end));
        Chunk { request: self.id, start, len, input, block_table, prompt_logprobs, sample }
    }

    /// The output that is left after its step in flight, if it decodes and has no real tokens.
    pub(crate) fn fast_forward_room(&self) -> Option<usize> {
        let decodes = self.placeholders == 1 && self.known() > self.prompt_len && !self.ended;
        let is_plain = self.scheduled == self.computed + 1 && self.content.tokens().is_none();
        (decodes && is_plain).then(|| self.stopping.max_tokens - self.output_len())
    }

    /// Adds up to `tokens` to its step in flight, as if they had been sampled, and says how many
    /// fit.
    pub(crate) fn fast_forward(&mut self, tokens: usize, block_size: usize) -> usize {
        let tokens = tokens.min(self.block_table.len() * block_size - self.scheduled);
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
            if let Some(&hash) = self.content.block_hashes().get(index) {
                cache.publish(rank, self.block_table[index], hash);
            }
        }
    }

    /// Appends a sampled token, and says whether it is the last.
    pub(crate) fn push(&mut self, token: TokenId) -> Option<FinishReason> {
        self.placeholders -= 1;
        self.content.push(token);
        if self.stopping.stop_tokens.contains(&token) {
            return Some(FinishReason::Stop);
        }
        (self.known() - self.prompt_len >= self.stopping.max_tokens).then_some(FinishReason::Length)
    }

    /// Output tokens, with those still being sampled.
    fn output_len(&self) -> usize {
        self.known() - self.prompt_len + self.placeholders
    }

    fn take_mask(&mut self) -> Option<Arc<TokenMask>> {
        match &self.mask {
            Mask::Early(mask) if self.output_len() < self.stopping.min_tokens => Some(mask.clone()),
            Mask::Given(mask) => {
                let mask = mask.clone();
                self.mask = Mask::Awaited;
                Some(mask)
            }
            _ => None,
        }
    }

    fn take_prompt_logprobs(&mut self, chunk_end: usize) -> Option<PromptLogprobsRequest> {
        let (start, end) = (self.next_logprob, chunk_end.min(self.prompt_len - 1));
        if start >= end {
            return None;
        }
        self.next_logprob = end;
        let targets = self.content.tokens()?[start + 1..=end].to_vec();
        Some(PromptLogprobsRequest { start, targets, top: self.sampling.prompt_logprobs? })
    }
}
