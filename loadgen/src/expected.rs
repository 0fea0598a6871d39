//! The cache hits that a trace predicts for a server with unlimited memory.
//!
//! The server is taken to match whole blocks of earlier prompts only, and always to compute a
//! prompt's last token, as vLLM and Terrace do.

use std::collections::HashSet;
use std::num::NonZeroU32;

use terrace_traces::{BlockId, Request, Trace};

/// The tokens that a server puts around every prompt: a chat template, or a start token.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Frame {
    /// Those in front, which all prompts therefore share.
    pub before: u32,
    /// Those behind, which a longer prompt with the same start does not repeat.
    pub after: u32,
}

/// Predicts the cached tokens of each prompt from the prompts before it.
#[derive(Debug, Clone)]
pub struct ExpectedHits {
    trace_block_size: u32,
    server_block_size: NonZeroU32,
    frame: Frame,
    /// For each block of the trace, the position in the prompt up to which it has been sent.
    sent_up_to: Vec<u32>,
    /// The last block and the length of prompts that can come again whole, frame included.
    whole: HashSet<(BlockId, u32)>,
    is_first: bool,
}

impl ExpectedHits {
    /// Starts with an empty cache.
    pub fn new(trace: &Trace, server_block_size: NonZeroU32, frame: Frame) -> Self {
        Self {
            trace_block_size: trace.block_size().unwrap_or(1),
            server_block_size,
            frame,
            sent_up_to: vec![0; trace.distinct_blocks()],
            whole: HashSet::new(),
            is_first: true,
        }
    }

    /// The cached tokens of `request`, a request of the trace, whose prompt is cached from now on.
    pub fn send(&mut self, request: &Request) -> u32 {
        let content_end = request.input_tokens.saturating_sub(self.frame.after);
        let mut shared = if std::mem::take(&mut self.is_first) { 0 } else { self.frame.before };
        let starts = (0..content_end).step_by(self.trace_block_size as usize);
        for (&block, start) in request.blocks.iter().zip(starts) {
            let end = content_end.min(start + self.trace_block_size);
            let sent_up_to = &mut self.sent_up_to[block.index()];
            shared = shared.max(end.min(*sent_up_to));
            *sent_up_to = end.max(*sent_up_to);
            let can_repeat = end == content_end && self.frame.after > 0;
            if can_repeat && !self.whole.insert((block, request.input_tokens)) {
                shared = request.input_tokens;
            }
        }
        let shared = shared.min(request.input_tokens.saturating_sub(1));
        shared - shared % self.server_block_size
    }
}
