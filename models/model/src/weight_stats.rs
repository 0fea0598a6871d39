//! The formats, size and digest of the weights that were loaded.

use terrace_kvcache::Bytes;

use crate::Format;

/// What was loaded.
#[derive(Clone, Copy, Debug)]
pub struct WeightStats {
    /// The format of most weights of the layers' matrices.
    pub format: Format,
    /// Whether some of them have another.
    pub mixed: bool,
    /// The memory that all weights take in the backend.
    pub bytes: Bytes,
    /// The size of the layers' matrices with their scales, for each of their weights.
    pub bits_per_weight: f64,
    /// A hash of the spec and of every tensor as the backend was given it.
    pub digest: [u8; 32],
}

impl WeightStats {
    /// The name of the layers' format, or `mixed`.
    pub fn name(&self) -> &'static str {
        if self.mixed { "mixed" } else { self.format.name() }
    }
}
