//! KV blocks, their hashes, and the tiers that hold them.
//!
//! The [`Cache`] only keeps the books: it has no tensors, threads or clock, and the same calls in
//! the same order give the same answers. It asks for [`Transfer`]s, and a driver moves the bytes.

mod block_hash;
mod cache;
mod cost;
mod groups;
mod lenders;
mod owner;
mod policy;
mod pool;
mod reuse;
mod size;
mod stats;
pub mod store;
mod tier;
mod transfer;

pub use block_hash::{BlockHash, BlockHasher, Namespace, TokenId};
pub use cache::{
    Admission, Cache, HoldId, JobId, Landed, Need, Origin, OverQuota, Paused, Prefetching,
    Presence, Quota, RankTiers, Residency, Resume, share_rows,
};
pub use cost::ComputeTime;
pub use groups::CacheGroups;
pub use owner::{Owner, Selection};
pub use policy::{Eviction, LoadPolicy, Policy, WritePolicy};
pub use pool::{BlockId, Occupancy};
pub use reuse::{NextUse, Oracle, PrefixTree, SegmentId, TurnId};
pub use size::{Bytes, HostSize, Size, SizeError};
pub use stats::{CacheStats, TierStats, Traffic};
pub use tier::{PerTier, Tier};
pub use transfer::{BlockCopy, DiskChange, PeerId, Place, Purpose, RankId, Transfer, TransferId};
