//! The copies that the cache asks its driver for, as plain data.

use std::ops::Range;

use crate::{BlockHash, BlockId, Owner};

/// A unit with a device pool of its own: a worker, or one attention-data-parallel rank of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RankId(pub u32);

impl RankId {
    /// Its position among the ranks.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// Another process, which has books of its own. The driver numbers them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PeerId(pub u32);

/// Identifies a transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TransferId(pub u64);

/// One end of a transfer. Block ids count from the start of the place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Place {
    /// A rank's device pool.
    Device(RankId),
    /// Its host pool.
    Host(RankId),
    /// Its disk pool, which other servers may share. It finds blocks by hash.
    Disk(RankId),
    /// The device memory that it lends to the remote tier.
    Lent(RankId),
    /// The device memory that a peer lends to the remote tier.
    Borrowed(PeerId),
    /// A peer's own cache. It finds blocks by hash, so their ids there mean nothing.
    Peer(PeerId),
}

/// Why blocks move.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// An admitted request waits for them.
    Load,
    /// A request is expected to need them.
    Prefetch,
    /// They are to outlive their place.
    Offload,
    /// A decode worker gets them from the worker that computed them.
    Handoff,
}

/// One block of a transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockCopy {
    /// What it holds.
    pub hash: BlockHash,
    /// Whose it is.
    pub owner: Owner,
    /// Where it is.
    pub from: BlockId,
    /// Where it goes.
    pub to: BlockId,
}

/// Blocks to copy, in order. Until the driver reports its end, which it must do once even if the
/// copy fails, nothing else writes the sources or uses the targets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Transfer {
    /// Its id.
    pub id: TransferId,
    /// Why.
    pub purpose: Purpose,
    /// The source.
    pub from: Place,
    /// The target.
    pub to: Place,
    /// At least one block.
    pub blocks: Vec<BlockCopy>,
    /// The layers to copy, if not all. A step may still be writing the later ones.
    pub layers: Option<Range<usize>>,
    /// The blocks that a disk pool no longer counts on, if that is the target. These take their slots.
    pub evicted: Vec<BlockHash>,
    /// The blocks of the same chain that such a pool had already, and that count as just used.
    pub reused: Vec<BlockHash>,
}

/// News of a disk pool that its own transfers did not cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DiskChange {
    /// It has this block.
    Added(BlockHash, Owner),
    /// It no longer has this one.
    Removed(BlockHash),
    /// Another server has used this one again.
    Used(BlockHash),
}
