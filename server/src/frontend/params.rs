//! How the answers to one request are sampled, and where they end.

use terrace_scheduler::{Sampling, TokenId};

use super::handover::Handover;
use super::retention::Retention;

pub(crate) struct Params {
    pub(crate) sampling: Sampling,
    /// Choices for each prompt.
    pub(crate) n: usize,
    /// The limit, and the field that gave it. A request that has no room for it is refused.
    pub(crate) max_tokens: Option<(usize, &'static str)>,
    /// The limit if there is no other. It shrinks to the room that is left.
    pub(crate) default_max_tokens: usize,
    pub(crate) min_tokens: usize,
    pub(crate) stops: Vec<String>,
    pub(crate) stop_tokens: Vec<TokenId>,
    pub(crate) skip_special_tokens: bool,
    pub(crate) shows_reasoning: bool,
    pub(crate) cache_salt: Option<String>,
    /// Marks its blocks as those of an API key.
    pub(crate) tenant: u32,
    pub(crate) retention: Option<Retention>,
    /// Whether the cache is to take the answer for a tool call, whatever it is.
    pub(crate) calls_tool: bool,
    pub(crate) transfer: Handover,
    /// Whether the client reads the answer as it is written.
    pub(crate) is_streamed: bool,
}
