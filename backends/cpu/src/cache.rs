//! The KV pool in main memory, and its layout.
//!
//! A block is one contiguous run over all layers. Within it, each layer and head has a *page* for
//! every [`LANES`] tokens, holding `f16` panels (see [`crate::tile`]): one of keys, whose lanes are
//! the tokens, and then those of values, whose lanes are dimensions.

use half::f16;
use half::slice::HalfFloatSliceExt;
use memmap2::{MmapMut, MmapOptions};
use terrace_kvcache::{BlockId, Bytes};
use terrace_shape::Shape;

use crate::simd::LANES;

/// Names this layout in block names.
pub(crate) const KV_FORMAT: &str = "f16, cpu pages";

/// Sizes, in `f16` values.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    pub(crate) block_size: usize,
    /// Pages in a block, for one layer and head. The last has unused slots if the block size is
    /// not a multiple of [`LANES`].
    pub(crate) block_pages: usize,
    pub(crate) value_panels: usize,
    head_dim: usize,
    kv_heads: usize,
    page: usize,
    block: usize,
}

impl Layout {
    pub(crate) fn new(shape: &Shape, block_size: usize) -> Self {
        let (head_dim, kv_heads) = (shape.head_dim, shape.kv_heads);
        let (block_pages, value_panels) = (block_size.div_ceil(LANES), head_dim.div_ceil(LANES));
        let page = LANES * (head_dim + value_panels * LANES);
        let block = shape.layers * kv_heads * block_pages * page;
        Self { block_size, block_pages, value_panels, head_dim, kv_heads, page, block }
    }

    pub(crate) fn block_bytes(&self) -> Bytes {
        Bytes((self.block * size_of::<f16>()) as u64)
    }

    /// Where a position falls among the slots of its sequence's pages.
    #[inline(always)]
    pub(crate) fn slot(&self, position: usize) -> usize {
        position / self.block_size * self.block_pages * LANES + position % self.block_size
    }

    /// The start of a sequence's `page`th page.
    pub(crate) fn page_start(
        &self,
        blocks: &[BlockId],
        layer: usize,
        head: usize,
        page: usize,
    ) -> usize {
        let within = (layer * self.kv_heads + head) * self.block_pages + page % self.block_pages;
        blocks[page / self.block_pages].index() * self.block + within * self.page
    }

    /// The start of a panel of values within its page.
    #[inline(always)]
    pub(crate) fn value_offset(&self, panel: usize) -> usize {
        LANES * (self.head_dim + panel * LANES)
    }
}

/// Every value in it is finite, so a stale one times a weight of zero is zero.
pub(crate) struct KvCache {
    pub(crate) layout: Layout,
    memory: MmapMut,
    halves: Vec<f16>,
}

impl KvCache {
    /// Memory becomes resident only as blocks are first written.
    pub(crate) fn new(layout: Layout, blocks: u32) -> std::io::Result<Self> {
        let bytes = (layout.block_bytes().0 as usize).saturating_mul(blocks as usize);
        let memory = MmapOptions::new().len(bytes).map_anon()?;
        Ok(Self { layout, memory, halves: vec![f16::ZERO; layout.head_dim] })
    }

    /// All bytes from the value at `start` on.
    #[inline(always)]
    pub(crate) fn bytes_from(&self, start: usize) -> &[u8] {
        &self.memory[start * size_of::<f16>()..]
    }

    /// Stores one token's keys and values for all heads of a layer. Both are clamped in place.
    pub(crate) fn write(
        &mut self,
        blocks: &[BlockId],
        layer: usize,
        position: usize,
        keys: &mut [f32],
        values: &mut [f32],
    ) {
        let (layout, limit) = (self.layout, f16::MAX.to_f32());
        let (page, slot) = (layout.slot(position) / LANES, layout.slot(position) % LANES);
        for part in [&mut *keys, &mut *values] {
            part.iter_mut()
                .for_each(|x| *x = if x.is_nan() { 0.0 } else { x.clamp(-limit, limit) });
        }
        let memory: &mut [f16] = bytemuck::cast_slice_mut(&mut self.memory);
        let heads = keys.chunks(layout.head_dim).zip(values.chunks(layout.head_dim));
        for (head, (key, value)) in heads.enumerate() {
            let page = &mut memory[layout.page_start(blocks, layer, head, page)..][..layout.page];
            self.halves.convert_from_f32_slice(key);
            for (lanes, &half) in page.as_chunks_mut::<LANES>().0.iter_mut().zip(&self.halves) {
                lanes[slot] = half;
            }
            for (panel, value) in value.chunks(LANES).enumerate() {
                let start = layout.value_offset(panel) + slot * LANES;
                page[start..][..value.len()].convert_from_f32_slice(value);
            }
        }
    }
}
