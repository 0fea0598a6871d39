//! The KV pool in device memory, and the launches that write to it and attend over it.

use bytemuck::{Pod, Zeroable};
use terrace_kvcache::Bytes;
use terrace_model::{AttentionParams, Capacity, KvDtype, Result};
use terrace_spec::{Heads, ModelSpec};

use crate::device::{Gpu, Target};
use crate::launch::{Grid, Kernels, arguments};
use crate::memory::{Address, Buffer};
use crate::step::{BatchSections, Section};

/// Identifies the layout of `cache.cu` in block hashes.
pub(crate) fn kv_format(dtype: KvDtype) -> &'static str {
    match dtype {
        KvDtype::Auto => "f16, cuda rows",
        KvDtype::Fp8 => "e4m3, cuda rows",
    }
}

/// The most thread blocks that share one sequence's keys.
const MAX_SPLITS: usize = 32;
/// A tile has 64 keys and 64 values.
const TILE_ROWS: usize = 2 * 64;

pub(crate) fn block_bytes(spec: &ModelSpec, capacity: &Capacity) -> Bytes {
    let values = spec.layers.len() * 2 * spec.heads().kv_width() * capacity.block_size;
    Bytes((values * capacity.kv_dtype.bytes()) as u64)
}

/// The query rows in a tile of `attend_prefill`: as many as the registers of a multiprocessor hold.
pub(crate) fn prefill_rows(heads: Heads, target: Target) -> usize {
    if target.hopper && heads.dim <= 128 { 192 } else { 128 }
}

/// The shared memory for this many heads of one token.
fn rows_bytes(heads: Heads, rows: usize) -> usize {
    rows * heads.dim.next_multiple_of(64) * 2
}

/// The tiles of keys and values that shared memory holds at once.
pub(crate) fn attention_stages(heads: Heads, target: Target) -> usize {
    // `attend_decode` also keeps its queries there, and tiles are aligned to 1 KiB.
    let needed = rows_bytes(heads, 2 * TILE_ROWS + heads.group()) + 1024;
    if needed <= target.shared_bytes { 2 } else { 1 }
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
    kv_scales: Address,
    bias: Address,
    norms: Address,
    queries: Address,
    partials: Address,
    out: Address,
    eps: f32,
    window: i32,
    layer: i32,
    scale: f32,
}

/// A step's layout, and where its packet is on the device.
#[derive(Clone, Copy)]
pub(crate) struct DeviceBatch {
    pub(crate) layout: BatchSections,
    pub(crate) base: Address,
}

/// A layer's [`AttentionParams`] in device memory.
pub(crate) struct DeviceAttention {
    frequencies: Buffer,
    kv_scales: Buffer,
    bias: Option<Buffer>,
    norms: Option<Buffer>,
    window: i32,
    scale: f32,
}

impl DeviceAttention {
    pub(crate) fn upload(gpu: &Gpu, params: AttentionParams) -> Result<Self> {
        let AttentionParams { spec, bias, norms, kv_scales, .. } = params;
        let dim = spec.heads.dim;
        let frequencies = spec.rope.map_or(vec![0.0; dim / 2], |rope| rope.frequencies(dim));
        Ok(Self {
            frequencies: Buffer::holding(gpu, &[&frequencies])?,
            kv_scales: Buffer::holding(gpu, &[&kv_scales])?,
            bias: bias.map(|bias| Buffer::holding(gpu, &[&bias])).transpose()?,
            norms: norms.map(|[query, key]| Buffer::holding(gpu, &[&query, &key])).transpose()?,
            window: spec.window.and_then(|keys| keys.try_into().ok()).unwrap_or(i32::MAX),
            scale: spec.score_scale() * std::f32::consts::LOG2_E,
        })
    }
}

/// One of the two kernels that attend.
struct Pass {
    name: &'static str,
    /// The most rows in a tile.
    rows: usize,
    threads: usize,
    shared_bytes: usize,
    /// Its thread blocks that fill the GPU.
    resident: usize,
}

pub(crate) struct PagedAttention {
    heads: Heads,
    norm_eps: f32,
    prefill: Pass,
    decode: Pass,
    queries: Buffer,
    partials: Buffer,
}

impl PagedAttention {
    pub(crate) fn new(gpu: &Gpu, spec: &ModelSpec, max_tokens: usize) -> Result<Self> {
        let (heads, units) = (spec.heads(), gpu.multiprocessors);
        let tiles = rows_bytes(heads, attention_stages(heads, gpu.target) * TILE_ROWS);
        let rows = prefill_rows(heads, gpu.target);
        // Hopper's tensor cores read the queries from shared memory too.
        let shared_bytes = tiles + if gpu.target.hopper { rows_bytes(heads, rows) } else { 0 };
        let prefill =
            Pass { name: "attend_prefill", rows, threads: 2 * rows, shared_bytes, resident: units };
        // In the end, the partial results of four warps take the place of the tiles.
        let (rows, partial_bytes) = (heads.group(), 4 * (heads.dim + 2));
        let shared_bytes = tiles.max(4 * rows * partial_bytes);
        let decode =
            Pass { name: "attend_decode", rows, threads: 128, shared_bytes, resident: 2 * units };
        let partials = (prefill.resident * prefill.rows).max(decode.resident * decode.rows);
        Ok(Self {
            heads,
            norm_eps: spec.norm_eps,
            prefill,
            decode,
            queries: Buffer::zeroed(gpu, 2 * max_tokens * heads.q_width())?,
            partials: Buffer::zeroed(gpu, partials * partial_bytes)?,
        })
    }

    /// # Safety
    /// The step must fit the sizes given to `new`, and its blocks must lie in `cache`.
    pub(crate) unsafe fn run(
        &self,
        kernels: &Kernels,
        DeviceBatch { layout, base }: DeviceBatch,
        cache: &Buffer,
        (layer, params): (usize, &DeviceAttention),
        qkv: &Buffer,
        out: &Buffer,
    ) -> Result<()> {
        let heads = self.heads;
        let or_null = |buffer: &Option<Buffer>| buffer.as_ref().map_or(Address(0), |b| b.address);
        let argument = Argument {
            tokens: layout.tokens.address(base),
            tables: layout.tables.address(base),
            cache: cache.address,
            qkv: qkv.address,
            frequencies: params.frequencies.address,
            kv_scales: params.kv_scales.address,
            bias: or_null(&params.bias),
            norms: or_null(&params.norms),
            queries: self.queries.address,
            partials: self.partials.address,
            out: out.address,
            eps: self.norm_eps,
            window: params.window,
            layer: layer as i32,
            scale: params.scale,
        };
        let attend = |pass: &Pass, tiles: Section| {
            let (blocks, tiles) = (tiles.len * heads.kv, tiles.address(base));
            let splits = (pass.resident / blocks).clamp(1, MAX_SPLITS);
            let shared_bytes = pass.shared_bytes;
            let grid = Grid { blocks: [blocks, 1, splits], threads: pass.threads, shared_bytes };
            // SAFETY: these are the kernels' parameters, and the caller vouches for the sizes. With
            // several splits there are no more blocks than `partials` has room for.
            unsafe {
                kernels.launch(pass.name, grid, arguments![argument, tiles])?;
                if splits == 1 {
                    return Ok(());
                }
                let grid = Grid::new(blocks, pass.rows, heads.dim);
                kernels.launch("merge_splits", grid, arguments![argument, tiles, splits as i32])
            }
        };
        if layout.prefills.len > 0 {
            let groups = (heads.query + 2 * heads.kv).div_ceil(16);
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
