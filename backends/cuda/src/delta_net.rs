//! Launches the gated delta net: `delta_state.cu` for chunks of one token, `delta_prefill.cu` for the rest.

use bytemuck::{Pod, Zeroable};
use terrace_model::{DeltaNetParams, Result};
use terrace_spec::{GatedDeltaNet, LayerCache};

use crate::device::Gpu;
use crate::launch::{Grid, Kernels, arguments};
use crate::memory::{Address, Buffer};
use crate::modules::{KernelConfig, scan_warps};
use crate::pool::PoolLayout;
use crate::state_step::TILE_TOKENS;
use crate::step::DeviceBatch;

/// The size of `Mixing` in `delta_prefill.cu`.
const MIXING_BYTES: usize = 2 * TILE_TOKENS * (2 * TILE_TOKENS + 4);

/// `DeltaNet` in `delta_state.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Argument {
    tables: Address,
    cache: Address,
    projected: Address,
    taps: Address,
    rates: Address,
    decay_bias: Address,
    norm: Address,
    out: Address,
    eps: f32,
    offset: u32,
}

/// A layer's [`DeltaNetParams`] in device memory.
pub(crate) struct DeviceDeltaNet {
    taps: Buffer,
    rates: Buffer,
    decay_bias: Buffer,
    norm: Buffer,
    eps: f32,
}

impl DeviceDeltaNet {
    pub(crate) fn upload(gpu: &Gpu, params: DeltaNetParams) -> Result<Self> {
        Ok(Self {
            taps: Buffer::holding(gpu, &[&params.convolution])?,
            rates: Buffer::holding(gpu, &[&params.decay_rates])?,
            decay_bias: Buffer::holding(gpu, &[&params.dt_bias])?,
            norm: Buffer::holding(gpu, &[&params.norm])?,
            eps: params.eps,
        })
    }
}

/// The kernels, and the buffers between them.
pub(crate) struct DeltaNet {
    kernels: Kernels,
    net: GatedDeltaNet,
    arrivals: Buffer,
    convolved: Buffer,
    mixings: Buffer,
}

impl DeltaNet {
    /// What the kernels need and `net` lacks, if anything.
    pub(crate) fn unmet_need(net: GatedDeltaNet) -> Option<String> {
        let GatedDeltaNet { key_dim, value_dim, conv_kernel, .. } = net;
        if [key_dim, value_dim].iter().any(|dim| dim % 16 != 0 || *dim > 128) {
            Some(format!(
                "linear attention with keys and values whose widths are multiples of 16 up to 128, not {key_dim} and {value_dim}"
            ))
        } else if conv_kernel > 16 {
            Some(format!("a convolution over at most 16 tokens, not {conv_kernel}"))
        } else {
            None
        }
    }

    /// A step has up to `tokens` rows in up to `chunks` chunks, padding included.
    pub(crate) fn new(
        gpu: &Gpu,
        config: &KernelConfig,
        net: GatedDeltaNet,
        (tokens, chunks): (usize, usize),
    ) -> Result<Self> {
        // A chunk's checkpoint and its end may each cut a tile short.
        let tiles = tokens / TILE_TOKENS + 2 * chunks;
        Ok(Self {
            kernels: Kernels::load(gpu, &config.delta_net(net))?,
            net,
            arrivals: Buffer::zeroed(gpu, 4 * chunks * net.key_heads)?,
            convolved: Buffer::zeroed(gpu, 2 * tokens * net.channels())?,
            mixings: Buffer::zeroed(gpu, tiles * net.value_heads * MIXING_BYTES)?,
        })
    }

    /// # Safety
    /// The step must fit the sizes given to `new`, and its blocks must lie in `cache`.
    pub(crate) unsafe fn run(
        &self,
        DeviceBatch { layout, base }: &DeviceBatch,
        (cache, pool): (&Buffer, &PoolLayout),
        (layer, params): (usize, &DeviceDeltaNet),
        projected: &Buffer,
        out: &Buffer,
    ) -> Result<()> {
        let LayerCache::State { offset } = pool.layers[layer] else {
            unreachable!("a gated delta net has a state")
        };
        let argument = Argument {
            tables: layout.tables.address(*base),
            cache: cache.address,
            projected: projected.address,
            taps: params.taps.address,
            rates: params.rates.address,
            decay_bias: params.decay_bias.address,
            norm: params.norm.address,
            out: out.address,
            eps: params.eps,
            offset: offset as u32,
        };
        let (Self { kernels, net, .. }, states) = (self, layout.states);
        let [decodes, prefills, first_tiles, tiles] =
            [states.decodes, states.prefills, states.first_tiles, states.tiles]
                .map(|section| section.address(*base));
        let (convolved, mixings) = (self.convolved.address, self.mixings.address);
        // SAFETY: these are the kernels' parameters, and the caller vouches for the sizes.
        unsafe {
            if let chunks @ 1.. = states.prefills.len {
                let grid = Grid::new(states.tiles.len, net.key_heads, 128);
                let arguments: &[_] = arguments![argument, prefills, tiles, convolved, mixings];
                kernels.launch("delta_prepare", grid, arguments)?;
                let grid = Grid::new(net.channels().div_ceil(256), chunks, 256);
                kernels.launch("delta_save_history", grid, arguments![argument, prefills])?;
                let warps = scan_warps(*net);
                let grid = Grid::new(net.value_width() / (16 * warps), chunks, 32 * warps);
                let arguments: &[_] =
                    arguments![argument, prefills, first_tiles, convolved, mixings];
                kernels.launch("delta_scan", grid, arguments)?;
                let grid = Grid::new(states.tiles.len, net.value_heads, 16 * TILE_TOKENS);
                kernels.launch("delta_gate", grid, arguments![argument, prefills, tiles])?;
            }
            if let chunks @ 1.. = states.decodes.len {
                let (grid, arrivals) =
                    (Grid::new(net.value_heads, chunks, 256), self.arrivals.address);
                kernels.launch("delta_decode", grid, arguments![argument, decodes, arrivals])?;
            }
        }
        Ok(())
    }
}
