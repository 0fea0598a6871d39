//! The KV pool in device memory, and the launches that write to it and attend over it.

use bytemuck::{Pod, Zeroable};
use terrace_kvcache::Bytes;
use terrace_model::{Capacity, KvDtype, Result};
use terrace_shape::Shape;

use crate::device::Gpu;
use crate::launch::{Grid, Kernels, arguments};
use crate::memory::{Address, Buffer};
use crate::step::Layout;

/// Names the layout of `attention.cu` in block names.
pub(crate) fn kv_format(dtype: KvDtype) -> &'static str {
    match dtype {
        KvDtype::Auto => "f16, cuda rows",
        KvDtype::Fp8 => "e4m3, cuda rows",
    }
}

/// The most thread blocks that share one sequence's keys.
const MAX_SPLITS: usize = 32;

pub(crate) fn block_bytes(shape: &Shape, capacity: &Capacity) -> Bytes {
    Bytes(
        (shape.layers * 2 * shape.kv_width() * capacity.block_size * capacity.kv_dtype.bytes())
            as u64,
    )
}

/// `Attention` in `attention.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Argument {
    tokens: Address,
    tables: Address,
    cache: Address,
    queries: Address,
    partials: Address,
    out: Address,
    layer: i32,
    padding: i32,
}

/// A step's layout, and where its packet is on the device.
#[derive(Clone, Copy)]
pub(crate) struct Step {
    pub(crate) layout: Layout,
    pub(crate) base: Address,
}

pub(crate) struct Attention {
    shape: Shape,
    /// Thread blocks that the GPU runs at once.
    resident: usize,
    frequencies: Buffer,
    queries: Buffer,
    partials: Buffer,
}

impl Attention {
    pub(crate) fn new(
        gpu: &Gpu,
        shape: &Shape,
        max_tokens: usize,
        max_decodes: usize,
    ) -> Result<Self> {
        let resident = 2 * gpu.multiprocessors;
        let partials = resident.max(max_decodes) * shape.heads * (shape.head_dim + 2);
        Ok(Self {
            shape: shape.clone(),
            resident,
            frequencies: Buffer::holding(gpu, &[&shape.rope.frequencies(shape.head_dim)])?,
            queries: Buffer::zeroed(gpu, 2 * max_tokens * shape.q_width())?,
            partials: Buffer::zeroed(gpu, 4 * partials)?,
        })
    }

    /// # Safety
    /// The step must fit the sizes given to `new`, and its blocks must lie in `cache`.
    pub(crate) unsafe fn run(
        &self,
        kernels: &Kernels,
        Step { layout, base }: Step,
        cache: &Buffer,
        layer: usize,
        qkv: &Buffer,
        out: &Buffer,
    ) -> Result<()> {
        let shape = &self.shape;
        let argument = Argument {
            tokens: layout.tokens.address(base),
            tables: layout.tables.address(base),
            cache: cache.address,
            queries: self.queries.address,
            partials: self.partials.address,
            out: out.address,
            layer: layer as i32,
            padding: 0,
        };
        // Two stages of 64 padded keys and values.
        let shared_bytes = 2 * 2 * 64 * (shape.head_dim + 8) * 2;
        let attending = |blocks| Grid { blocks, threads: 128, shared_bytes };
        let (prefills, decodes) = (layout.prefills, layout.decodes);
        // SAFETY: these are the kernels' parameters, and the caller vouches for the sizes.
        unsafe {
            let grid = Grid::new(layout.tokens.len, (shape.qkv_width() / 4).div_ceil(256), 256);
            kernels.launch(
                "rope_store",
                grid,
                arguments![argument, qkv.address, self.frequencies.address],
            )?;
            if prefills.len > 0 {
                let grid = attending([prefills.len * shape.kv_heads, 1, 1]);
                kernels.launch(
                    "attend_prefill",
                    grid,
                    arguments![argument, prefills.address(base)],
                )?;
            }
            if decodes.len > 0 {
                let splits = (self.resident / (decodes.len * shape.kv_heads)).clamp(1, MAX_SPLITS);
                let (grid, tiles) =
                    (attending([decodes.len, shape.kv_heads, splits]), decodes.address(base));
                kernels.launch("attend_decode", grid, arguments![argument, tiles])?;
                let grid = Grid::new(decodes.len, shape.heads, shape.head_dim);
                kernels.launch("merge_splits", grid, arguments![argument, tiles, splits as i32])?;
            }
        }
        Ok(())
    }
}
