//! What a process tells its peers about itself.

use serde::{Deserialize, Serialize};
use terrace_model::ModelInfo;

/// What two processes must agree on to exchange blocks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Identity {
    namespace: [u8; 32],
    pub(super) block_bytes: u64,
    /// The same in words.
    pub(super) description: String,
}

impl Identity {
    pub(crate) fn of(info: &ModelInfo) -> Self {
        let digest = blake3::Hash::from(info.weights.digest).to_hex();
        let description = format!(
            "model {} in {}, with blocks of {} tokens in {}",
            &digest[..8],
            info.weights.format.name(),
            info.block_size,
            info.kv_format
        );
        Self { namespace: info.namespace().digest(), block_bytes: info.block_bytes.0, description }
    }
}

/// What both ends of a connection know of their own process.
#[derive(Clone)]
pub(super) struct Credentials {
    pub(super) engine: String,
    pub(super) identity: Identity,
    pub(super) key: [u8; 32],
}
