//! The KV pool in main memory, and its layout.
//!
//! A block is one contiguous run over all layers. Within it, each layer and head has a *page* for
//! every [`LANES`] tokens, holding panels (see [`crate::tile`]) of `f16` or E4M3: one of keys, whose
//! lanes are the tokens, and then those of values, whose lanes are dimensions.

use half::f16;
use half::slice::HalfFloatSliceExt;
use terrace_kvcache::store::Memory;
use terrace_kvcache::{BlockId, Bytes};
use terrace_model::KvDtype;
use terrace_model::minifloat::encode_e4m3;
use terrace_spec::ModelSpec;

use crate::simd::LANES;

/// Sizes and offsets, in bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PageLayout {
    pub(crate) dtype: KvDtype,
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

impl PageLayout {
    pub(crate) fn new(spec: &ModelSpec, block_size: usize, dtype: KvDtype) -> Self {
        let (head_dim, kv_heads) = (spec.heads().dim, spec.heads().kv);
        let (block_pages, value_panels) = (block_size.div_ceil(LANES), head_dim.div_ceil(LANES));
        let page = LANES * (head_dim + value_panels * LANES) * dtype.bytes();
        let block = spec.layers.len() * kv_heads * block_pages * page;
        Self { dtype, block_size, block_pages, value_panels, head_dim, kv_heads, page, block }
    }

    /// Identifies this layout in block hashes.
    pub(crate) fn name(&self) -> &'static str {
        match self.dtype {
            KvDtype::Auto => "f16, cpu pages",
            KvDtype::Fp8 => "e4m3, cpu pages",
        }
    }

    pub(crate) fn block_bytes(&self) -> Bytes {
        Bytes(self.block as u64)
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
        LANES * (self.head_dim + panel * LANES) * self.dtype.bytes()
    }
}

/// Transfers use other blocks of it while a step runs. The scheduler sees to it that none writes a
/// block of the step's requests, or reads a layer that the step has yet to write.
pub(crate) struct KvCache {
    pub(crate) layout: PageLayout,
    pub(crate) memory: Memory,
    halves: Vec<f16>,
}

impl KvCache {
    /// Memory becomes resident only as blocks are first written.
    pub(crate) fn new(layout: PageLayout, blocks: u32) -> std::io::Result<Self> {
        let memory = Memory::anonymous(layout.block.saturating_mul(blocks as usize))?;
        Ok(Self { layout, memory, halves: vec![f16::ZERO; layout.head_dim] })
    }

    /// The page at `start`, of a request in the running step.
    #[inline(always)]
    pub(crate) fn page(&self, start: usize) -> &[u8] {
        // SAFETY: see the type; and `write` cannot run while `self` is borrowed.
        unsafe { self.memory.bytes(start..start + self.layout.page) }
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
        let heads = keys.chunks(layout.head_dim).zip(values.chunks(layout.head_dim));
        for (head, (key, value)) in heads.enumerate() {
            let start = layout.page_start(blocks, layer, head, page);
            // SAFETY: see the type; and `self` is borrowed exclusively.
            let page = unsafe { self.memory.bytes_mut(start..start + layout.page) };
            let (keys, values) = page.split_at_mut(layout.value_offset(0));
            if slot == 0 {
                // The unused slots are multiplied by zero, which must not meet a stale NaN.
                values.fill(0);
            }
            match layout.dtype {
                KvDtype::Auto => {
                    self.halves.convert_from_f32_slice(key);
                    let keys: &mut [[f16; LANES]] = bytemuck::cast_slice_mut(keys);
                    keys.iter_mut().zip(&self.halves).for_each(|(lanes, &half)| lanes[slot] = half);
                    let panels: &mut [[[f16; LANES]; LANES]] = bytemuck::cast_slice_mut(values);
                    for (panel, value) in panels.iter_mut().zip(value.chunks(LANES)) {
                        panel[slot][..value.len()].convert_from_f32_slice(value);
                    }
                }
                KvDtype::Fp8 => {
                    let keys: &mut [[[u8; 2]; LANES]] = bytemuck::cast_slice_mut(keys);
                    for (lanes, pair) in keys.iter_mut().zip(key.as_chunks::<2>().0) {
                        lanes[slot] = pair.map(encode_e4m3);
                    }
                    let pairs: &mut [[[u8; 2]; LANES]] = bytemuck::cast_slice_mut(values);
                    for (panel, value) in pairs.chunks_mut(LANES / 2).zip(value.chunks(LANES)) {
                        let lanes = panel[slot / 2].iter_mut().zip(value);
                        lanes.for_each(|(pair, &value)| pair[slot % 2] = encode_e4m3(value));
                    }
                }
            }
        }
    }
}
