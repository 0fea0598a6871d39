//! The KV pool in device memory, and the launches that write to it and attend over it.

use bytemuck::{Pod, Zeroable};
use terrace_kvcache::Bytes;
use terrace_model::{Capacity, Heads, KvDtype, Result};
use terrace_shape::Shape;

use crate::device::Gpu;
use crate::launch::{Grid, Kernels, arguments};
use crate::memory::{Address, Buffer};
use crate::step::{Layout, Section};

/// Names the layout of `cache.cu` in block names.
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

/// The query rows in a tile of `attend_prefill`: as many as the registers of a multiprocessor hold.
pub(crate) fn prefill_rows(shape: &Shape, arch: i32) -> usize {
    if arch == 90 && shape.head_dim <= 128 { 192 } else { 128 }
}

/// `Attention` in `cache.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Argument {
    tokens: Address,
    tables: Address,
    cache: Address,
    qkv: Address,
    frequencies: Address,
    bias: Address,
    norms: Address,
    queries: Address,
    partials: Address,
    out: Address,
    eps: f32,
    window: i32,
    layer: i32,
    padding: i32,
}

/// A step's layout, and where its packet is on the device.
#[derive(Clone, Copy)]
pub(crate) struct Step {
    pub(crate) layout: Layout,
    pub(crate) base: Address,
}

/// A layer's [`Heads`] in device memory.
pub(crate) struct DeviceHeads {
    bias: Option<Buffer>,
    norms: Option<Buffer>,
    window: i32,
}

impl DeviceHeads {
    pub(crate) fn upload(gpu: &Gpu, Heads { bias, norms, window }: Heads) -> Result<Self> {
        Ok(Self {
            bias: bias.map(|bias| Buffer::holding(gpu, &[&bias])).transpose()?,
            norms: norms.map(|[query, key]| Buffer::holding(gpu, &[&query, &key])).transpose()?,
            window: window.and_then(|keys| keys.try_into().ok()).unwrap_or(i32::MAX),
        })
    }
}

/// One of the two kernels that attend.
struct Pass {
    name: &'static str,
    /// The most rows in a tile.
    rows: usize,
    threads: usize,
    /// The rows of queries that it keeps in shared memory.
    shared_rows: usize,
    /// Its thread blocks that fill the GPU.
    resident: usize,
}

pub(crate) struct Attention {
    shape: Shape,
    prefill: Pass,
    decode: Pass,
    frequencies: Buffer,
    queries: Buffer,
    partials: Buffer,
}

impl Attention {
    pub(crate) fn new(gpu: &Gpu, shape: &Shape, max_tokens: usize) -> Result<Self> {
        let (rows, units) = (prefill_rows(shape, gpu.arch), gpu.multiprocessors);
        let shared_rows = if gpu.arch == 90 { rows } else { 0 };
        let prefill =
            Pass { name: "attend_prefill", rows, threads: 2 * rows, shared_rows, resident: units };
        let rows = shape.heads / shape.kv_heads;
        let decode =
            Pass { name: "attend_decode", rows, threads: 128, shared_rows: 0, resident: 2 * units };
        let partials = (prefill.resident * prefill.rows).max(decode.resident * decode.rows);
        Ok(Self {
            shape: shape.clone(),
            prefill,
            decode,
            frequencies: Buffer::holding(gpu, &[&shape.rope.frequencies(shape.head_dim)])?,
            queries: Buffer::zeroed(gpu, 2 * max_tokens * shape.q_width())?,
            partials: Buffer::zeroed(gpu, 4 * partials * (shape.head_dim + 2))?,
        })
    }

    /// # Safety
    /// The step must fit the sizes given to `new`, and its blocks must lie in `cache`.
    pub(crate) unsafe fn run(
        &self,
        kernels: &Kernels,
        Step { layout, base }: Step,
        cache: &Buffer,
        (layer, heads): (usize, &DeviceHeads),
        qkv: &Buffer,
        out: &Buffer,
    ) -> Result<()> {
        let shape = &self.shape;
        let or_null = |buffer: &Option<Buffer>| buffer.as_ref().map_or(Address(0), |b| b.address);
        let argument = Argument {
            tokens: layout.tokens.address(base),
            tables: layout.tables.address(base),
            cache: cache.address,
            qkv: qkv.address,
            frequencies: self.frequencies.address,
            bias: or_null(&heads.bias),
            norms: or_null(&heads.norms),
            queries: self.queries.address,
            partials: self.partials.address,
            out: out.address,
            eps: shape.norm_eps,
            window: heads.window,
            layer: layer as i32,
            padding: 0,
        };
        let attend = |pass: &Pass, tiles: Section| {
            let (blocks, tiles) = (tiles.len * shape.kv_heads, tiles.address(base));
            let splits = (pass.resident / blocks).clamp(1, MAX_SPLITS);
            // Two tiles, each of 64 keys and 64 values.
            let shared_bytes =
                (2 * 2 * 64 + pass.shared_rows) * shape.head_dim.next_multiple_of(64) * 2;
            let grid = Grid { blocks: [blocks, 1, splits], threads: pass.threads, shared_bytes };
            // SAFETY: these are the kernels' parameters, and the caller vouches for the sizes. With
            // several splits there are no more blocks than `partials` has room for.
            unsafe {
                kernels.launch(pass.name, grid, arguments![argument, tiles])?;
                if splits == 1 {
                    return Ok(());
                }
                let grid = Grid::new(blocks, pass.rows, shape.head_dim);
                kernels.launch("merge_splits", grid, arguments![argument, tiles, splits as i32])
            }
        };
        if layout.prefills.len > 0 {
            let groups = (shape.heads + 2 * shape.kv_heads).div_ceil(16);
            let grid = Grid::new(layout.tokens.len, groups, 128);
            // SAFETY: as above.
            unsafe { kernels.launch("rope_store", grid, arguments![argument])? };
            attend(&self.prefill, layout.prefills)?;
        }
        if layout.decodes.len > 0 {
            attend(&self.decode, layout.decodes)?;
        }
        Ok(())
    }
}
