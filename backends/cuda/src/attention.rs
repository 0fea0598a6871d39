//! The launches that write keys and values to the KV pool, and attend over it.

use std::f32::consts::LOG2_E;

use bytemuck::{Pod, Zeroable};
use terrace_model::{AttentionParams, Result};
use terrace_spec::{Attention, LayerCache};

use crate::attention_shape::AttentionShape;
use crate::device::Gpu;
use crate::launch::{Grid, Kernels, arguments};
use crate::memory::{Address, Buffer, or_null};
use crate::modules::KernelConfig;
use crate::packet::Section;
use crate::pool::PoolLayout;
use crate::step::{DeviceBatch, Tiling};

/// The most thread blocks that share one sequence's keys.
const MAX_SPLITS: usize = 32;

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
    sinks: Address,
    queries: Address,
    partials: Address,
    out: Address,
    eps: f32,
    window: i32,
    scale: f32,
    column: i32,
    width: i32,
    values_at: i32,
    normalize_values: i32,
    padding: i32,
}

/// A layer's [`AttentionParams`] in device memory.
pub(crate) struct DeviceAttention {
    spec: Attention,
    /// Which of the model's [shapes](AttentionShape::all) it has.
    pub(crate) shape: usize,
    frequencies: Buffer,
    kv_scales: Buffer,
    bias: Option<Buffer>,
    norms: Option<Buffer>,
    sinks: Option<Buffer>,
}

impl DeviceAttention {
    pub(crate) fn upload(gpu: &Gpu, params: AttentionParams, shape: usize) -> Result<Self> {
        let AttentionParams { spec, bias, norms, sinks, kv_scales } = params;
        let mut frequencies = spec.rope.map_or(Vec::new(), |rope| rope.frequencies(spec.heads.dim));
        frequencies.resize(spec.heads.dim / 2, 0.0);
        let sinks = sinks.map(|sinks| Vec::from_iter(sinks.iter().map(|sink| sink * LOG2_E)));
        Ok(Self {
            spec,
            shape,
            frequencies: Buffer::holding(gpu, &[&frequencies])?,
            kv_scales: Buffer::holding(gpu, &[&kv_scales])?,
            bias: bias.map(|bias| Buffer::holding(gpu, &[&bias])).transpose()?,
            norms: norms.map(|[query, key]| Buffer::holding(gpu, &[&query, &key])).transpose()?,
            sinks: sinks.map(|sinks| Buffer::holding(gpu, &[&sinks])).transpose()?,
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

/// The kernels of one shape, and the buffers between them.
pub(crate) struct PagedAttention {
    kernels: Kernels,
    pub(crate) shape: AttentionShape,
    norm_eps: f32,
    prefill: Pass,
    decode: Pass,
    queries: Buffer,
    partials: Buffer,
}

impl PagedAttention {
    pub(crate) fn new(
        gpu: &Gpu,
        config: &KernelConfig,
        shape: AttentionShape,
        max_tokens: usize,
    ) -> Result<Self> {
        let (heads, parts, units) = (shape.heads, shape.parts(), gpu.multiprocessors);
        let tiles = shape.rows_bytes(shape.stages(gpu.target) * 2 * shape.key_tile());
        let (rows, by_warpgroup) =
            (shape.prefill_rows(gpu.target), gpu.target.hopper && parts == 1);
        // Hopper's tensor cores read the queries from shared memory too.
        let shared_bytes = tiles + if by_warpgroup { shape.rows_bytes(rows) } else { 0 };
        let threads = 2 * parts * rows;
        let prefill = Pass { name: "attend_prefill", rows, threads, shared_bytes, resident: units };
        // In the end, the partial results of four warps take the place of the tiles.
        let (rows, partial_bytes) = (heads.group(), 4 * (heads.dim + 2));
        let shared_bytes = tiles.max(4 / parts * rows * partial_bytes);
        let decode =
            Pass { name: "attend_decode", rows, threads: 128, shared_bytes, resident: 2 * units };
        let partials = (prefill.resident * prefill.rows).max(decode.resident * decode.rows);
        Ok(Self {
            kernels: Kernels::load(gpu, &config.attention(shape))?,
            shape,
            norm_eps: config.spec.norm_eps,
            prefill,
            decode,
            queries: Buffer::zeroed(gpu, 2 * max_tokens * heads.q_width())?,
            partials: Buffer::zeroed(gpu, partials * partial_bytes)?,
        })
    }

    pub(crate) fn tiling(&self) -> Tiling {
        Tiling { group: self.shape.heads.group(), rows: self.prefill.rows }
    }

    /// # Safety
    /// The step must fit the sizes given to `new`, and its blocks must lie in `cache`.
    pub(crate) unsafe fn run(
        &self,
        DeviceBatch { layout, base }: &DeviceBatch,
        (cache, pool): (&Buffer, &PoolLayout),
        (layer, params): (usize, &DeviceAttention),
        qkv: &Buffer,
        out: &Buffer,
    ) -> Result<()> {
        let (kernels, heads, spec, base) = (&self.kernels, self.shape.heads, params.spec, *base);
        let (row, tiles) = (spec.row(), layout.tiles[params.shape]);
        let argument = Argument {
            tokens: layout.tokens.address(base),
            tables: layout.tables.address(base),
            cache: cache.address.at::<u8>(pool.offsets[layer]),
            qkv: qkv.address,
            frequencies: params.frequencies.address,
            kv_scales: params.kv_scales.address,
            bias: or_null(params.bias.as_ref()),
            norms: or_null(params.norms.as_ref()),
            sinks: or_null(params.sinks.as_ref()),
            queries: self.queries.address,
            partials: self.partials.address,
            out: out.address,
            eps: self.norm_eps,
            window: spec.window.and_then(|keys| keys.try_into().ok()).unwrap_or(i32::MAX),
            scale: spec.score_scale() * LOG2_E,
            column: match pool.layers[layer] {
                LayerCache::Window { column } => column as i32,
                _ => -1,
            },
            width: row.width as i32,
            values_at: if spec.kv_from.is_some() { -1 } else { row.values as i32 },
            normalize_values: spec.value_norm.into(),
            padding: 0,
        };
        // Going through a second tile of keys takes less time than a merge.
        let most_splits = match (argument.window as usize).div_ceil(self.shape.key_tile()) {
            ..=2 => 1,
            tiles => tiles.min(MAX_SPLITS),
        };
        let attend = |pass: &Pass, tiles: Section| {
            let (blocks, tiles) = (tiles.len * heads.kv, tiles.address(base));
            let splits = (pass.resident / blocks).clamp(1, most_splits);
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
        if tiles.prefills.len > 0 {
            let groups = (heads.query + 2 * heads.kv).div_ceil(16);
            let grid = Grid::new(layout.tokens.len, groups, 128);
            // SAFETY: as above.
            unsafe { kernels.launch("rope_store", grid, arguments![argument])? };
            attend(&self.prefill, tiles.prefills)?;
        }
        if tiles.decodes.len > 0 {
            attend(&self.decode, tiles.decodes)?;
        }
        Ok(())
    }
}
