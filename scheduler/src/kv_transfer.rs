//! The prefill request and the decode request of a split request, and the KV transfer between them.

use terrace_kvcache::{HoldId, JobId, Origin, PeerId};

/// The part of a request that this process has, when a router outside splits it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RequestPart {
    /// All of it.
    Whole,
    /// Its blocks are kept afterwards, until [`end_lease`](crate::Scheduler::end_lease), the
    /// lease's end, or another request needs their room.
    Prefill,
    /// Its prompt's blocks are pulled from the peer that had the prefill request.
    Decode {
        /// The peer.
        peer: PeerId,
        /// Its number for the lease.
        lease: u64,
    },
}

/// What a sequence does in a KV transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum KvTransfer {
    /// Nothing, or nothing any more.
    None,
    /// Answers, and leaves its blocks for a peer.
    Lease,
    /// Prefills, and leaves its blocks for a decode rank.
    Keep,
    /// Prefills, and sends its blocks through a job.
    Feed(JobId),
    /// Answers with the blocks that a prefill rank kept.
    Pull(HoldId),
    /// Answers with the blocks that a peer kept.
    PullFrom(PeerId, u64),
    /// Answers with the blocks that it will be fed.
    Await,
}

impl KvTransfer {
    /// Whether the client gets its tokens.
    pub(crate) fn answers(self) -> bool {
        !matches!(self, Self::Keep | Self::Feed(_))
    }

    /// Whether a decode request waits for its blocks.
    pub(crate) fn hands_over(self) -> bool {
        matches!(self, Self::Lease | Self::Keep | Self::Feed(_))
    }

    pub(crate) fn origin(self) -> Origin {
        match self {
            Self::None | Self::Lease | Self::Keep | Self::Feed(_) => Origin::Tiers,
            Self::Pull(hold) => Origin::Held(hold),
            Self::PullFrom(peer, _) => Origin::Peer(peer),
            Self::Await => Origin::Push,
        }
    }
}
