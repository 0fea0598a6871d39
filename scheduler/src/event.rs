//! What the scheduler reports about requests, and what it asks its driver to do.

use std::sync::Arc;

use terrace_kvcache::{BlockHash, OverQuota, PeerId, PerTier, Transfer};

use crate::{HintId, RequestId, SampledToken};

/// Work for the driver, other than batches.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Command {
    /// Copy blocks, and report the end with [`transfer_done`](crate::Scheduler::transfer_done).
    Copy(Transfer),
    /// Tell a peer that it need not keep the blocks of a
    /// [`RequestPart::Decode`](crate::RequestPart::Decode).
    EndLease {
        /// The peer.
        peer: PeerId,
        /// Its number for the lease.
        lease: u64,
    },
    /// Ask each peer how many of these rows it has, and report each answer with
    /// [`peer_has`](crate::Scheduler::peer_has).
    FindPrefix {
        /// Whose they are.
        request: RequestId,
        /// Their hashes.
        rows: Arc<[BlockHash]>,
    },
    /// A hint has been carried out as far as it can be.
    HintDone {
        /// The hint.
        id: HintId,
        /// The rows that it holds.
        held: Result<usize, OverQuota>,
    },
}

/// One step in a request's life. `Finished` comes exactly once, and last.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// Its prompt began to be computed, on whichever rank does that.
    Started {
        /// Prompt tokens found in the cache.
        cached_tokens: usize,
        /// The same by the tier that had them when the request arrived.
        hit_tokens: PerTier<usize>,
        /// Further prompt tokens that came from a peer.
        pulled_tokens: usize,
    },
    /// The logprobs of further prompt tokens, from the second one on.
    PromptLogprobs(Vec<SampledToken>),
    /// A new token.
    Token(SampledToken),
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
