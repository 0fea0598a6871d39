//! The bounds that a scheduler keeps, and the requests that they rule out.

use terrace_kvcache::CacheGroups;

/// The sizes of one rank. All must be at least 1.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Tokens in a block.
    pub block_size: usize,
    /// The cache groups of the model.
    pub groups: CacheGroups,
    /// Blocks in the device pool.
    pub device_blocks: u32,
    /// The longest sequence, prompt and output together.
    pub max_model_len: usize,
    /// Requests that run at once.
    pub max_num_seqs: usize,
    /// Tokens computed in one step.
    pub max_num_batched_tokens: usize,
    /// Requests that may wait, beyond those that all ranks together can run.
    pub max_queued: usize,
}

/// Why a request was not accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "each message says what its fields are")]
pub enum Refusal {
    #[error("a request needs at least one prompt token and one output token")]
    Empty,
    #[error(
        "the prompt has {prompt} tokens, but the model's maximum context length is {context} \
         tokens, including at least one of output"
    )]
    PromptTooLong { prompt: usize, context: usize },
    #[error(
        "the prompt has {prompt} tokens and {output} more were requested, but the model's maximum \
         context length is {context} tokens"
    )]
    OutputTooLong { prompt: usize, output: usize, context: usize },
    #[error(
        "a prompt of {prompt} tokens with {output} of output does not fit the KV cache, which \
         holds {capacity} tokens (see --kv-device)"
    )]
    CacheTooSmall { prompt: usize, output: usize, capacity: usize },
    #[error("the queue is full: {limit} requests are waiting")]
    QueueFull { limit: usize },
    #[error("a request with this id is still in progress")]
    DuplicateId,
}

impl Limits {
    /// The tokens that the device pool holds.
    pub fn cache_tokens(&self) -> usize {
        self.groups.rows_in(self.device_blocks as usize) * self.block_size
    }

    /// The tokens of the longest request that the device pool can run. There is no limit if every
    /// layer has a window that fits.
    pub fn longest_request(&self) -> usize {
        self.groups.longest(self.device_blocks as usize).saturating_mul(self.block_size)
    }

    /// The most tokens at the end of a prompt that a handoff leaves to the decode rank.
    pub fn handoff_remainder(&self) -> usize {
        self.block_size - 1 + self.groups.least_computed()
    }

    /// The rows of a prompt that a handoff moves. A hybrid model keeps a checkpoint after them.
    pub(crate) fn prompt_end(&self, prompt: usize) -> usize {
        prompt.saturating_sub(self.handoff_remainder()).div_ceil(self.block_size)
    }

    /// The rows that one step can compute.
    pub(crate) fn step_rows(&self) -> usize {
        self.max_num_batched_tokens.div_ceil(self.block_size)
    }

    /// The most blocks that a request with this many known tokens needs to start.
    pub(crate) fn blocks_to_start(&self, known: usize) -> usize {
        let blocks = self.groups.peak_blocks(known.div_ceil(self.block_size), self.step_rows());
        blocks.min(self.device_blocks as usize)
    }

    /// The most output that can follow a prompt of this length.
    pub fn room_after(&self, prompt: usize) -> usize {
        // The last token is sampled but never computed, so it needs no place in the cache.
        self.max_model_len.min(self.longest_request().saturating_add(1)).saturating_sub(prompt)
    }

    /// Whether a request of this size could ever finish. Every accepted request fits the pool
    /// alone, which is why preemption always makes progress.
    pub fn check(&self, prompt: usize, output: usize) -> Result<(), Refusal> {
        let context = self.max_model_len;
        if prompt == 0 || output == 0 {
            Err(Refusal::Empty)
        } else if prompt >= context {
            Err(Refusal::PromptTooLong { prompt, context })
        } else if output > context - prompt {
            Err(Refusal::OutputTooLong { prompt, output, context })
        } else if output > self.room_after(prompt) {
            Err(Refusal::CacheTooSmall { prompt, output, capacity: self.longest_request() })
        } else {
            Ok(())
        }
    }
}
