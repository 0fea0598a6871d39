//! What the scheduler's thread tells the thread of the events.

use terrace_kvcache::Residency;
use terrace_scheduler::{Content, RequestId, TokenId};

/// Tokens that blocks may hold.
pub(super) enum Note {
    Arrived(RequestId, Content),
    Sampled(RequestId, TokenId),
    /// The request adds no more blocks.
    Left(RequestId),
    /// A client has named this prompt in a hint.
    Named(Content),
}

/// All that happened between two moments.
pub(super) struct Update {
    pub(super) notes: Vec<Note>,
    pub(super) journal: Vec<Residency>,
}
