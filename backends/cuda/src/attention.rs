//! The launches that write keys and values to the KV pool, and attend over it.

use std::collections::BTreeSet;
use std::f32::consts::LOG2_E;

use bytemuck::{Pod, Zeroable};
use terrace_model::{AttentionParams, KvDtype, Result};
use terrace_spec::{Attention, Heads, LayerCache};

use crate::attention_shape::{AttentionShape, DecodeBatch, WarpgroupPrefill};
use crate::device::Gpu;
use crate::launch::{Grid, Kernels, arguments};
use crate::memory::{Address, Buffer, or_null};
use crate::modules::KernelConfig;
use crate::packet::Section;
use crate::parts::Parts;
use crate::pool::PoolLayout;
use crate::shares::Sharing;
use crate::splits::Splitting;
use crate::staged_keys::Staging;
use crate::step::DeviceBatch;
use crate::tiles::{Decodes, Tile, Tiling};

/// There is room to stage at least this many keys for each token that a step may have.
const STAGED_KEYS_PER_TOKEN: usize = 16;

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

/// A kernel that attends tile by tile.
struct Pass {
    name: &'static str,
    /// The most rows in a tile.
    rows: usize,
    threads: usize,
    shared_bytes: usize,
    /// Its thread blocks that fill the GPU.
    resident: usize,
    /// Whether a block goes on to further tiles, and so must be told their number.
    persistent: bool,
}

/// The launch of `attend_decode_batch`, and the room in which it joins the segments of a sequence.
struct BatchPass {
    grid: Grid,
    shares: usize,
    partials: Buffer,
    arrivals: Buffer,
}

impl BatchPass {
    fn new(gpu: &Gpu, heads: Heads, sizes: DecodeBatch) -> Result<Self> {
        let warps_per_share = heads.kv * heads.group().div_ceil(8);
        let shares = (gpu.multiprocessors * sizes.warps / warps_per_share).max(1);
        let (warps, shared_bytes) = (shares * warps_per_share, sizes.shared_bytes);
        let grid = Grid::new(warps.div_ceil(sizes.warps), 1, 32 * sizes.warps);
        Ok(Self {
            grid: Grid { shared_bytes, ..grid },
            shares,
            partials: Buffer::zeroed(gpu, 2 * warps * (heads.dim / 16 + 1) * 32 * 16)?,
            arrivals: Buffer::zeroed(gpu, 2 * warps * 4)?,
        })
    }
}

/// The keys that a token sees.
fn window_of(attention: Attention) -> usize {
    attention.window.unwrap_or(usize::MAX).min(i32::MAX as usize)
}

/// The kernels of one shape, and the buffers between them.
pub(crate) struct PagedAttention {
    pub(crate) kernels: Kernels,
    pub(crate) shape: AttentionShape,
    dtype: KvDtype,
    norm_eps: f32,
    prefill: Pass,
    decode: Pass,
    decode_batch: Option<BatchPass>,
    /// Those of its layers, each once.
    windows: Vec<usize>,
    staging: Option<Staging>,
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
        let rows = shape.prefill_rows();
        let (threads, shared_bytes, persistent) = match shape.warpgroup_prefill(gpu.target) {
            Some(sizes) => (3 * 128, sizes.shared_bytes, true),
            None => (2 * parts * rows, tiles, false),
        };
        let prefill = Pass {
            name: "attend_prefill",
            rows,
            threads,
            shared_bytes,
            resident: units,
            persistent,
        };
        // In the end, the partial results of four warps take the place of the tiles.
        let (rows, partial_bytes) = (heads.group(), 4 * (heads.dim + 2));
        let shared_bytes = tiles.max(4 / parts * rows * partial_bytes);
        let decode = Pass {
            name: "attend_decode",
            rows,
            threads: 128,
            shared_bytes,
            resident: 2 * units,
            persistent: false,
        };
        let partials = (prefill.resident * prefill.rows).max(decode.resident * decode.rows);
        let layers =
            Vec::from_iter(config.spec.attentions().filter(|&it| AttentionShape::of(it) == shape));
        let decode_batch = shape.decode_batch(gpu.target, config.pool.dtype);
        let has_full_layer = layers.iter().any(|layer| layer.window.is_none());
        let staging = shape.warpgroup_prefill(gpu.target).filter(|_| has_full_layer).map(
            |WarpgroupPrefill { keys, .. }| Staging {
                keys,
                tiles: (STAGED_KEYS_PER_TOKEN * max_tokens).div_ceil(keys),
            },
        );
        Ok(Self {
            staging,
            kernels: Kernels::load(gpu, &config.attention(shape))?,
            shape,
            dtype: config.pool.dtype,
            norm_eps: config.spec.norm_eps,
            prefill,
            decode,
            decode_batch: decode_batch
                .map(|sizes| BatchPass::new(gpu, heads, sizes))
                .transpose()?,
            windows: Vec::from_iter(BTreeSet::from_iter(layers.into_iter().map(window_of))),
            queries: Buffer::zeroed(gpu, 2 * max_tokens * heads.q_width())?,
            partials: Buffer::zeroed(gpu, partials * partial_bytes)?,
        })
    }

    /// What [`run`](Self::run) needs of its `scratch`.
    pub(crate) fn scratch_bytes(&self) -> usize {
        self.staging
            .map_or(0, |it| self.shape.rows_bytes(2 * it.tiles * it.keys * self.shape.heads.kv))
    }

    fn splitting(&self, pass: &Pass) -> Splitting {
        Splitting { resident: pass.resident, kv_heads: self.shape.heads.kv }
    }

    pub(crate) fn tiling(&self) -> Tiling<'_> {
        Tiling {
            group: self.shape.heads.group(),
            rows: self.prefill.rows,
            splitting: self.splitting(&self.prefill),
            sharing: self.decode_batch.as_ref().map(|batch| Sharing {
                shares: batch.shares,
                head_dim: self.shape.heads.dim,
                dtype: self.dtype,
                tiles: self.splitting(&self.decode),
            }),
            windows: &self.windows,
            staging: self.staging,
        }
    }

    /// Whether `qkv` may still be in parts, as only `rope_store` will read it.
    pub(crate) fn adds_parts(&self, batch: &DeviceBatch, params: &DeviceAttention) -> bool {
        let decodes = &batch.layout.tiles[params.shape].decodes;
        !self.shape.gated && !matches!(decodes, Decodes::Tiles(tiles) if tiles.len > 0)
    }

    /// # Safety
    /// The step must fit the sizes given to `new`, and its blocks must lie in `cache`.
    pub(crate) unsafe fn run(
        &self,
        DeviceBatch { layout, base }: &DeviceBatch,
        (cache, pool): (&Buffer, &PoolLayout),
        (layer, params): (usize, &DeviceAttention),
        parts: Option<Parts>,
        [qkv, scratch, out]: [&Buffer; 3],
    ) -> Result<()> {
        let (kernels, heads, spec, base) = (&self.kernels, self.shape.heads, params.spec, *base);
        let (row, tiles) = (spec.row(), &layout.tiles[params.shape]);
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
            window: window_of(spec) as i32,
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
            tiles => tiles,
        };
        let attend = |pass: &Pass, tiles: Section| {
            let splits = self.splitting(pass).splits(tiles.len).min(most_splits);
            let (blocks, tiles) = (tiles.len * heads.kv, tiles.address(base));
            let shared_bytes = pass.shared_bytes;
            let launched = if pass.persistent { blocks.min(pass.resident) } else { blocks };
            let grid = Grid { blocks: [launched, 1, splits], threads: pass.threads, shared_bytes };
            // SAFETY: these are the kernels' parameters, and the caller vouches for the sizes. With
            // several splits there are no more blocks than `partials` has room for.
            unsafe {
                match pass.persistent {
                    true => kernels.launch(
                        pass.name,
                        grid,
                        arguments![argument, tiles, blocks as i32],
                    )?,
                    false => kernels.launch(pass.name, grid, arguments![argument, tiles])?,
                }
                if splits == 1 {
                    return Ok(());
                }
                let grid = Grid::new(blocks, pass.rows, heads.dim);
                kernels.launch("merge_splits", grid, arguments![argument, tiles, splits as i32])
            }
        };
        // `attend_decode` rotates and stores for itself.
        if tiles.prefills.len > 0 || matches!(tiles.decodes, Decodes::Shares(_)) {
            let groups = (heads.query + 2 * heads.kv).div_ceil(16);
            let grid = Grid::new(layout.tokens.len, groups, 128);
            let parts = parts.unwrap_or(Parts::whole(qkv.address));
            // SAFETY: as above.
            unsafe { kernels.launch("rope_store", grid, arguments![argument, parts])? };
        }
        let attend_staged = |rows: Section| {
            let Pass { threads, shared_bytes, resident, .. } = self.prefill;
            let (jobs, blocks) = (rows.len * heads.kv, [tiles.staged.len, heads.kv, 2]);
            let copy = Grid { blocks, threads: 256, shared_bytes: 0 };
            let grid = Grid { shared_bytes, ..Grid::new(jobs.min(resident), 1, threads) };
            let ([keys, rows], room) =
                ([tiles.staged, rows].map(|it| it.address(base)), scratch.address);
            // SAFETY: as above, and the tiling stages no more than `scratch` has room for.
            unsafe {
                kernels.launch("stage_keys", copy, arguments![argument, keys, room])?;
                kernels.launch(
                    "attend_prefill_staged",
                    grid,
                    arguments![argument, rows, jobs as i32, room],
                )
            }
        };
        if spec.window.is_none() {
            let mut first = 0;
            for &len in &tiles.launches {
                let rows = tiles.prefills.part::<Tile>(first, len);
                match tiles.staged.len > 0 && first + len == tiles.prefills.len {
                    true => attend_staged(rows)?,
                    false => attend(&self.prefill, rows)?,
                }
                first += len;
            }
        } else if tiles.prefills.len > 0 {
            attend(&self.prefill, tiles.prefills)?;
        }
        match &tiles.decodes {
            Decodes::Tiles(tiles) if tiles.len == 0 => Ok(()),
            Decodes::Tiles(tiles) => attend(&self.decode, *tiles),
            Decodes::Shares(of_windows) => {
                let pass = self.decode_batch.as_ref().expect("the tiling has shares");
                let own = of_windows[self.windows.partition_point(|&it| it < window_of(spec))];
                let [segments, starts] = [own.segments, own.starts].map(|it| it.address(base));
                let (partials, arrivals) = (pass.partials.address, pass.arrivals.address);
                let shares = pass.shares as i32;
                let arguments: &[_] =
                    arguments![argument, segments, starts, shares, partials, arrivals];
                // SAFETY: as above, and segments have at most two slots for each share.
                unsafe { kernels.launch("attend_decode_batch", pass.grid, arguments) }
            }
        }
    }
}
