//! The parameters by which a backend chooses tokens.

use std::sync::Arc;

use terrace_kvcache::TokenId;

use crate::TokenMask;

/// The most alternatives that can be listed beside a token.
pub const MAX_TOP_LOGPROBS: usize = 20;

/// How to choose a request's tokens. The fields apply in the order in which they stand here.
#[derive(Clone, Debug, PartialEq)]
pub struct Sampling {
    /// Divides the positive logits, and multiplies the negative ones, of tokens in the prompt or
    /// the output.
    pub repetition_penalty: f32,
    /// Subtracted from a logit for each time that its token is in the output.
    pub frequency_penalty: f32,
    /// Subtracted once from the logit of a token that is in the output.
    pub presence_penalty: f32,
    /// Added to the logits of these tokens.
    pub logit_bias: Vec<(TokenId, f32)>,
    /// For structured output: this masks the first token, and each later one waits for its
    /// own mask from [`set_mask`](crate::Scheduler::set_mask). `min_tokens` then has no effect.
    pub first_mask: Option<Arc<TokenMask>>,
    /// Divides all logits. 0 takes the likeliest token.
    pub temperature: f32,
    /// Keeps the tokens that are at least this likely, relative to the likeliest.
    pub min_p: f32,
    /// Keeps this many of the likeliest tokens.
    pub top_k: Option<usize>,
    /// Keeps the fewest likeliest tokens that make up this share of what is left.
    pub top_p: f32,
    /// With the position, decides the sampled token, so neither batching nor preemption changes it.
    pub seed: u64,
    /// Report the logprob of each output token, and this many alternatives.
    pub logprobs: Option<usize>,
    /// The same for the prompt, which is then computed even if it is cached.
    pub prompt_logprobs: Option<usize>,
}

impl Default for Sampling {
    /// Greedy, with nothing else set.
    fn default() -> Self {
        Self {
            repetition_penalty: 1.0,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
            logit_bias: Vec::new(),
            first_mask: None,
            temperature: 0.0,
            min_p: 0.0,
            top_k: None,
            top_p: 1.0,
            seed: 0,
            logprobs: None,
            prompt_logprobs: None,
        }
    }
}

impl Sampling {
    /// Whether the choice depends on the tokens so far.
    pub fn has_penalty(&self) -> bool {
        self.repetition_penalty != 1.0
            || self.frequency_penalty != 0.0
            || self.presence_penalty != 0.0
    }
}
