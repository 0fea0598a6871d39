//! vLLM's events, and the MessagePack of a batch of them.

use std::time::{SystemTime, UNIX_EPOCH};

use serde::Serialize;
use terrace_kvcache::{BlockHash, Tier, TokenId};

/// The one cache group that is published: the one whose blocks have the hashes of their rows.
/// vllm-router forgets all that it knows of a worker when it hears of a window or a state.
pub(super) const GROUP: u32 = 0;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "type")]
pub(super) enum KvEvent {
    /// A run of blocks, each the parent of the next.
    BlockStored(Stored),
    BlockRemoved {
        block_hashes: Vec<u64>,
        medium: &'static str,
        group_idx: u32,
    },
    AllBlocksCleared,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub(super) struct Stored {
    pub(super) block_hashes: Vec<u64>,
    pub(super) parent_block_hash: Option<u64>,
    pub(super) token_ids: Vec<TokenId>,
    pub(super) block_size: usize,
    /// Consumers require both fields of an adapter, as nil.
    pub(super) lora_id: Option<u32>,
    pub(super) medium: &'static str,
    pub(super) lora_name: Option<&'static str>,
    pub(super) group_idx: u32,
}

/// vLLM has no name for memory that others lend.
pub(super) fn medium(tier: Tier) -> Option<&'static str> {
    match tier {
        Tier::Device => Some("GPU"),
        Tier::Host => Some("CPU"),
        Tier::Disk => Some("STORAGE"),
        Tier::Remote => None,
    }
}

pub(super) fn short_hash(hash: BlockHash) -> u64 {
    u64::from_le_bytes(*hash.to_bytes().first_chunk().expect("a hash has 32 bytes"))
}

pub(super) fn encode(events: &[KvEvent], rank: usize) -> Vec<u8> {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    rmp_serde::to_vec_named(&(now.as_secs_f64(), events, rank)).expect("events are plain data")
}
