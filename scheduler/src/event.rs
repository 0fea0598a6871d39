//! What the scheduler reports about a request.

use crate::Pick;

/// One step in a request's life. `Finished` comes exactly once, and last.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// It left the queue for the first time.
    Started {
        /// Prompt tokens found in the prefix cache.
        cached_tokens: usize,
    },
    /// The logprobs of further prompt tokens, from the second one on.
    Scored(Vec<Pick>),
    /// A new token.
    Token(Pick),
    /// It ended.
    Finished(FinishReason),
}

/// Why a request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FinishReason {
    /// Its last token is a stop token.
    Stop,
    /// It reached its number of tokens.
    Length,
    /// The driver cancelled it.
    Cancelled,
}
