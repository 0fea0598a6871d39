//! Where each layer keeps its keys and values, or its state, in the blocks of the KV pool.

use terrace_kvcache::CacheGroups;
use terrace_model::KvDtype;
use terrace_spec::{CacheLayout, Heads, LayerCache, ModelSpec};

/// A model's [`CacheLayout`], with the pages of `cache.cu` in its blocks.
pub(crate) struct PoolLayout {
    pub(crate) groups: CacheGroups,
    pub(crate) block_size: usize,
    pub(crate) block_bytes: usize,
    pub(crate) dtype: KvDtype,
    /// The `f32`s of the State group in each of its blocks.
    pub(crate) state_per_block: usize,
    /// The group of each layer.
    pub(crate) layers: Vec<LayerCache>,
    /// The byte of its block at which each attention layer starts.
    pub(crate) offsets: Vec<usize>,
}

impl PoolLayout {
    pub(crate) fn new(spec: &ModelSpec, block_size: usize, dtype: KvDtype) -> Self {
        let layout = CacheLayout::new(spec, block_size, dtype.bytes(), 1);
        let page = |heads: Heads| 2 * heads.kv_width() * block_size * dtype.bytes();
        let (offsets, block_bytes) = layout.pack(spec, page);
        let CacheLayout { groups, layers, state_per_block, .. } = layout;
        Self { groups, block_size, block_bytes, dtype, state_per_block, layers, offsets }
    }

    /// Identifies the layout in block hashes.
    pub(crate) fn kv_format(&self) -> &'static str {
        match self.dtype {
            KvDtype::Auto => "f16, cuda rows",
            KvDtype::Fp8 => "e4m3, cuda rows",
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::tests::spec_with;

    /// Disk caches hold blocks of these families with all layers in turn.
    #[test]
    fn families_from_before_cache_groups_keep_their_blocks() {
        for config in [
            json!({}),
            json!({"model_type": "mistral", "sliding_window": 150}),
            json!({"model_type": "qwen2", "use_sliding_window": true, "sliding_window": 150, "max_window_layers": 2}),
        ] {
            let pool = PoolLayout::new(&spec_with(config), 16, KvDtype::Auto);
            let page = 2 * 3 * 16 * 64 * 2;
            assert_eq!(pool.offsets, [0, 1, 2, 3, 4, 5].map(|layer| layer * page));
            assert_eq!((pool.block_bytes, pool.groups.row_blocks()), (6 * page, 1));
        }
    }
}
