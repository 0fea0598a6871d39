//! The decoder's operations as kernel launches.
//!
//! The launches here are sound because [`CudaBackend`](crate::CudaBackend) checks each batch against
//! the sizes that the buffers were made for.

mod deferred;
mod matmuls;

use std::cell::Cell;
use std::sync::Arc;

use terrace_model::{
    AttentionParams, Capacity, DeltaNetParams, Format, Matrix, MlpBuffers, MlpWeights, MoeWeights,
    Norm, Ops, PerLayerEmbedding, PerLayerWeights, Result,
};
use terrace_spec::ModelSpec;

use crate::attention::{DeviceAttention, PagedAttention};
use crate::attention_shape::AttentionShape;
use crate::chain::Chain;
use crate::delta_net::{DeltaNet, DeviceDeltaNet};
use crate::device::Gpu;
use crate::experts::Experts;
use crate::fp4_linear::Fp4Linear;
use crate::fp8_linear::Fp8Linear;
use crate::gates::Gating;
use crate::launch::{Grid, Kernels, arguments};
use crate::linear::{Finish, Multiplier};
use crate::memory::{Address, Buffer};
use crate::modules::{KernelConfig, norm_threads};
use crate::packed_matmul::PackedMatmul;
use crate::parts::Unsummed;
use crate::pool::PoolLayout;
use crate::sampler::SamplerOutput;
use crate::single::{Single, fits_single};
use crate::stack::{Stack, is_quantized};
use crate::step::{DeviceBatch, padded};
use crate::tiles::Tiling;

pub(crate) struct CudaOps {
    pub(crate) kernels: Kernels,
    /// The sampler's results, where the next step finds the tokens that were sampled.
    pub(crate) results: Buffer,
    /// The most rows in a step, with padding.
    pub(crate) max_rows: usize,
    pub(crate) pool: PoolLayout,
    spec: ModelSpec,
    /// Whether `single.cu` takes a step of one row.
    fits_single: bool,
    chain: Option<Chain>,
    unsummed: Cell<Option<Unsummed>>,
    /// Whether those two may wait for the next operation.
    is_fusing: Cell<bool>,
    multiplier: Multiplier,
    /// For the gates and ups of an MLP, and for attention.
    scratch: Buffer,
    fp8: Option<Fp8Linear>,
    fp4: Option<Fp4Linear>,
    dense: Format,
    /// One for each shape.
    attention: Vec<PagedAttention>,
    delta_net: Option<DeltaNet>,
    experts: Option<Experts>,
}

impl CudaOps {
    /// `formats` are those of the model's matrices.
    pub(crate) fn new(
        gpu: &Gpu,
        spec: &ModelSpec,
        formats: &[Format],
        capacity: &Capacity,
    ) -> Result<Self> {
        let dense = if formats == [Format::F16] { Format::F16 } else { Format::Bf16 };
        let quantized: Vec<_> = formats.iter().copied().filter(|f| is_quantized(*f)).collect();
        let gated = spec.dense_width().max(spec.per_layer_input);
        let per_layer = spec.layers.len() * spec.per_layer_input;
        let widest =
            spec.mixer_widths().0.max(2 * gated).max(per_layer).max(spec.experts().unwrap_or(0));
        let unpacked = if quantized.is_empty() { 0 } else { widest * spec.hidden };
        let pool = PoolLayout::new(spec, capacity.block_size, capacity.kv_dtype);
        let config = KernelConfig { spec, pool: &pool, target: gpu.target, dense, quantized };
        let max_decodes = padded(capacity.max_seqs.min(capacity.max_tokens));
        let max_rows = capacity.max_tokens.max(max_decodes);
        let mut inputs =
            Vec::from_iter(spec.input_widths().into_iter().map(|cols| (max_rows, cols)));
        inputs.extend(
            spec.moe().map(|moe| (max_rows * moe.top_k, spec.hidden.max(moe.intermediate))),
        );
        let packed = (gpu.target.hopper && !config.quantized.is_empty())
            .then(|| PackedMatmul::new(gpu, &config, &inputs));
        let kernels = Kernels::load(gpu, &config.main())?;
        let multiplier = Multiplier::new(gpu, dense, unpacked, packed.transpose()?)?;
        let fp4 = Fp4Linear::for_model((&kernels, &multiplier.blas), &config, max_rows, widest)?;
        let attention: Vec<_> = AttentionShape::all(spec)
            .into_iter()
            .map(|shape| PagedAttention::new(gpu, &config, shape, max_rows))
            .collect::<Result<_>>()?;
        let scratch = attention
            .iter()
            .map(PagedAttention::scratch_bytes)
            .fold(4 * max_rows * 2 * gated, usize::max);
        Ok(Self {
            kernels,
            results: Buffer::zeroed(gpu, max_rows * size_of::<SamplerOutput>())?,
            max_rows,
            spec: spec.clone(),
            fits_single: fits_single(spec),
            chain: config.chains().then(|| Chain::new(gpu, spec)).transpose()?,
            unsummed: Cell::default(),
            is_fusing: Cell::default(),
            dense,
            multiplier,
            attention,
            delta_net: spec
                .linear()
                .map(|net| DeltaNet::new(gpu, &config, net, (max_rows, max_decodes)))
                .transpose()?,
            experts: spec
                .moe()
                .map(|moe| Experts::new(gpu, moe, spec.hidden, max_rows))
                .transpose()?,
            fp4,
            fp8: Fp8Linear::new(gpu, &config, max_rows, widest.max(spec.hidden))?,
            scratch: Buffer::zeroed(gpu, scratch)?,
            pool,
        })
    }

    /// That of each shape of attention.
    pub(crate) fn tilings(&self) -> impl Iterator<Item = Tiling<'_>> {
        self.attention.iter().map(PagedAttention::tiling)
    }

    /// Whether this kernel of attention has run.
    #[cfg(test)]
    pub(crate) fn has_launched(&self, name: &str) -> bool {
        self.attention.iter().any(|it| it.kernels.has_launched(name))
    }

    fn is_single(&self, rows: usize) -> bool {
        rows == 1 && self.fits_single
    }

    fn experts(&self) -> &Experts {
        self.experts.as_ref().expect("the spec has experts")
    }

    /// Queues a kernel of the main module, with the parameters that it takes.
    fn launch(&self, name: &str, grid: Grid, arguments: &[&[u8]]) -> Result<()> {
        self.settle()?;
        // SAFETY: see the top of this file.
        unsafe { self.kernels.launch(name, grid, arguments) }
    }

    fn single(&self, single: Single, w: &[Stack]) -> Result<()> {
        // SAFETY: see the top of this file.
        unsafe { single.run(&self.kernels, self.chain.as_ref(), w)? };
        self.defer(None)
    }

    fn gate(&self, rows: usize, gating: Gating) -> Result<()> {
        self.settle()?;
        // SAFETY: see the top of this file.
        unsafe { gating.run(&self.kernels, rows) }
    }

    /// `out` gets the order of `packed_matmul.cu` if it `interleaves`.
    fn norm(
        &self,
        rows: usize,
        x: &Buffer,
        norm: &Norm<Self>,
        (out, interleaves): (&Buffer, bool),
    ) -> Result<()> {
        let (grid, weights) = (Grid::new(rows, 1, norm_threads(&self.spec)), norm.weights.address);
        let (parts, interleaves) = (self.parts_to_add(x, rows)?, i32::from(interleaves));
        self.launch(
            "rms_norm",
            grid,
            arguments![x.address, parts, weights, norm.eps, interleaves, out.address],
        )
    }

    /// `out = x Wᵀ` for the stream `x`, which passes through `rounded`.
    fn stream_linear(
        &self,
        rows: usize,
        x: &Buffer,
        rounded: &Buffer,
        w: &[Stack],
        out: &Buffer,
    ) -> Result<()> {
        self.launch("round_rows", Grid::new(rows, 1, 256), arguments![x.address, rounded.address])?;
        self.linear(rows, rounded, w, out)
    }

    /// Adds each token's row of `table`, times `scale`, to `out`; or replaces `out`.
    fn look_up(
        &self,
        batch: &DeviceBatch,
        table: &Stack,
        scale: f32,
        add: bool,
        out: &Buffer,
    ) -> Result<()> {
        let (name, tokens) = (format!("embed_{}", table.format.name()), batch.layout.tokens);
        let (table, ids, add) = (table.argument(), tokens.address(batch.base), i32::from(add));
        let arguments: &[_] = arguments![table, ids, self.results.address, scale, add, out.address];
        self.launch(&name, Grid::new(tokens.len, 1, 256), arguments)
    }
}

fn weights_and_eps(norm: &Norm<CudaOps>) -> (&Buffer, f32) {
    (&norm.weights, norm.eps)
}

impl Ops for CudaOps {
    type Linear = Vec<Stack>;
    type Vector = Buffer;
    type Attention = DeviceAttention;
    type DeltaNet = DeviceDeltaNet;
    type Activations = Buffer;
    type LinearInput = Buffer;
    type Batch<'a> = DeviceBatch;
    /// The address and length of an array of row numbers.
    type Rows<'a> = (Address, usize);
    type Cache = Arc<Buffer>;

    fn load_linear(&self, parts: &[Matrix<'_>]) -> Result<(Vec<Stack>, usize)> {
        let stacks = Stack::upload_all(&self.kernels.gpu, parts, self.dense)?;
        let bytes = stacks.iter().map(Stack::bytes).sum();
        Ok((stacks, bytes))
    }

    fn load_vector(&self, values: Vec<f32>) -> Result<Buffer> {
        Buffer::holding(&self.kernels.gpu, &[&values])
    }

    fn load_attention(&self, params: AttentionParams) -> Result<DeviceAttention> {
        let shape =
            self.attention.iter().position(|it| it.shape == AttentionShape::of(params.spec));
        DeviceAttention::upload(&self.kernels.gpu, params, shape.expect("the layer is the spec's"))
    }

    fn load_delta_net(&self, params: DeltaNetParams) -> Result<DeviceDeltaNet> {
        DeviceDeltaNet::upload(&self.kernels.gpu, params)
    }

    fn new_activations(&self, rows: usize, width: usize) -> Result<Buffer> {
        Buffer::zeroed(&self.kernels.gpu, 4 * rows * width)
    }

    fn new_linear_input(&self, rows: usize, width: usize) -> Result<Buffer> {
        Buffer::zeroed(&self.kernels.gpu, 2 * rows * width)
    }

    fn embed(
        &self,
        batch: &DeviceBatch,
        table: &Vec<Stack>,
        scale: f32,
        out: &Buffer,
    ) -> Result<()> {
        self.look_up(batch, &table[0], scale, false, out)
    }

    fn embed_per_layer(
        &self,
        batch: &DeviceBatch,
        x: &Buffer,
        PerLayerEmbedding { table, scale, projection, norm }: &PerLayerEmbedding<Self>,
        buffers: &MlpBuffers<Self>,
        out: &Buffer,
    ) -> Result<()> {
        let (rows, width) = (batch.layout.tokens.len, self.spec.per_layer_input as i32);
        self.stream_linear(rows, x, &buffers.normed, projection, out)?;
        let grid = Grid::new(rows * self.spec.layers.len(), 1, 32);
        self.launch(
            "norm_runs",
            grid,
            arguments![norm.weights.address, norm.eps, width, out.address],
        )?;
        self.look_up(batch, &table[0], *scale, true, out)
    }

    fn select(&self, (rows, count): (Address, usize), x: &Buffer, out: &Buffer) -> Result<()> {
        let grid = Grid::new(count, 1, 256);
        self.launch("select_rows", grid, arguments![rows, x.address, out.address])
    }

    fn norm_linear(
        &self,
        rows: usize,
        x: &Buffer,
        norm: &Norm<Self>,
        normed: &Buffer,
        w: &Vec<Stack>,
        out: &Buffer,
    ) -> Result<()> {
        if self.is_single(rows) {
            return self.single(
                Single { norm: Some(weights_and_eps(norm)), ..Single::new(x, Finish::Store, out) },
                w,
            );
        }
        if self.mixers_in_fp8()
            && self.multiply_in_fp8(rows, (x, Some(norm)), w, Finish::Store, out)?
        {
            return Ok(());
        }
        self.multiply_normed(rows, (x, norm), normed, w, out)
    }

    fn linear_add(
        &self,
        rows: usize,
        x: &Buffer,
        w: &Vec<Stack>,
        bias: Option<&Buffer>,
        out: &Buffer,
    ) -> Result<()> {
        self.add_product(rows, x, (w, bias), self.mixers_in_fp8(), out)
    }

    fn add_normed(
        &self,
        rows: usize,
        branch: &Buffer,
        norm: &Norm<Self>,
        scale: f32,
        out: &Buffer,
    ) -> Result<()> {
        let (grid, weights) = (Grid::new(rows, 1, norm_threads(&self.spec)), norm.weights.address);
        let parts = self.parts_to_add(branch, rows)?;
        self.launch(
            "add_normed",
            grid,
            arguments![branch.address, parts, weights, norm.eps, scale, out.address],
        )
    }

    fn add_per_layer_input(
        &self,
        rows: usize,
        x: &Buffer,
        (inputs, layer): (&Buffer, usize),
        PerLayerWeights { gate, down, .. }: &PerLayerWeights<Self>,
        MlpBuffers { normed, gated }: &MlpBuffers<Self>,
        out: &Buffer,
    ) -> Result<()> {
        let (width, gates) = (self.spec.per_layer_input, &self.scratch);
        self.stream_linear(rows, x, normed, gate, gates)?;
        let ups = (inputs.address.at::<f32>(layer * width), self.spec.layers.len() * width);
        self.gate(rows, Gating::apart(gates, width, ups, gated))?;
        self.linear_add(rows, gated, down, None, out)
    }

    fn cap_logits(&self, rows: usize, cap: f32, logits: &Buffer) -> Result<()> {
        let grid = Grid::new(self.spec.vocab.div_ceil(256), rows, 256);
        self.launch("cap_logits", grid, arguments![cap, logits.address])
    }

    fn mlp(
        &self,
        rows: usize,
        x: &Buffer,
        norm: &Norm<Self>,
        MlpWeights { gate_up, gate_up_bias, down, down_bias, output_gate, .. }: &MlpWeights<Self>,
        MlpBuffers { normed, gated }: &MlpBuffers<Self>,
        out: &Buffer,
    ) -> Result<()> {
        let (bias, output_gate) = (gate_up_bias.as_ref(), output_gate.as_ref());
        let is_plain = bias.is_none() && output_gate.is_none();
        if gate_up.len() == 1 && self.is_single(rows) {
            let (norm, plain) = (Some(weights_and_eps(norm)), Single::new(x, Finish::Gate, gated));
            self.single(Single { norm, bias, output_gate, ..plain }, gate_up)?;
        } else if !is_plain
            || !self.multiply_in_fp8(rows, (x, Some(norm)), gate_up, Finish::Gate, gated)?
        {
            if output_gate.is_none() {
                self.multiply_normed(rows, (x, norm), normed, gate_up, &self.scratch)?;
            } else {
                self.norm(rows, x, norm, (normed, false))?;
                self.linear(rows, normed, gate_up, &self.scratch)?;
            }
            let gating = Gating::side_by_side(&self.scratch, down[0].cols, gated);
            self.gate(rows, gating.with(bias, output_gate, normed))?;
        }
        self.add_product(rows, gated, (down, down_bias.as_ref()), is_plain, out)
    }

    fn run_experts(
        &self,
        batch: &DeviceBatch,
        x: &Buffer,
        norm: &Norm<Self>,
        moe: &MoeWeights<Self>,
        MlpBuffers { normed, .. }: &MlpBuffers<Self>,
    ) -> Result<()> {
        let (tokens, rows) = (batch.layout.tokens.address(batch.base), batch.layout.tokens.len);
        let ([router], [gate_up], [down]) = (&moe.router[..], &moe.gate_up[..], &moe.down[..])
        else {
            unreachable!("the experts of a layer have one format")
        };
        let (experts, router_norm) = (self.experts(), moe.router_norm.as_ref().unwrap_or(norm));
        let routing = experts.routing(moe.router_bias.as_ref(), moe.expert_scales.as_ref());
        if self.is_single(rows) && router.format == self.dense {
            let (grid, (weights, eps)) =
                (Grid::new(1, router.rows, norm_threads(&self.spec)), weights_and_eps(router_norm));
            let (router, logits) = (router.argument(), experts.logits.address);
            self.launch(
                "router_logits",
                grid,
                arguments![router, x.address, weights.address, eps, routing, logits],
            )?;
        } else {
            // Never with inputs in FP8, which would change the choice of experts.
            self.norm(rows, x, router_norm, (normed, false))?;
            self.linear(rows, normed, &moe.router, &experts.logits)?;
        }
        let stacks = [(gate_up, moe.gate_up_bias.as_ref()), (down, moe.down_bias.as_ref())];
        if self.is_single(rows) {
            // SAFETY: see the top of this file.
            return unsafe {
                experts.run_single(&self.kernels, routing, x, weights_and_eps(norm), stacks)
            };
        }
        if moe.router_norm.is_some() {
            self.norm(rows, x, norm, (normed, false))?;
        }
        let kernels = (&self.kernels, self.multiplier.packed.as_ref());
        // SAFETY: see the top of this file.
        unsafe { experts.run_grouped(kernels, routing, (tokens, rows), normed, stacks) }
    }

    fn add_experts(&self, rows: usize, x: &Buffer) -> Result<()> {
        self.settle()?;
        // SAFETY: see the top of this file.
        unsafe { self.experts().add_to(&self.kernels, rows, x) }
    }

    fn attend(
        &self,
        batch: &DeviceBatch,
        cache: &mut Arc<Buffer>,
        layer: usize,
        params: &DeviceAttention,
        qkv: &Buffer,
        out: &Buffer,
    ) -> Result<()> {
        let attention = &self.attention[params.shape];
        let parts = match attention.adds_parts(batch, params) {
            true => self.take_parts(qkv, batch.layout.tokens.len, false)?,
            false => self.settle().map(|()| None)?,
        };
        // SAFETY: see the top of this file.
        unsafe {
            attention.run(
                batch,
                (cache, &self.pool),
                (layer, params),
                parts,
                [qkv, &self.scratch, out],
            )
        }
    }

    fn delta_net(
        &self,
        batch: &DeviceBatch,
        cache: &mut Arc<Buffer>,
        layer: usize,
        params: &DeviceDeltaNet,
        inputs: &Buffer,
        out: &Buffer,
    ) -> Result<()> {
        self.settle()?;
        let net = self.delta_net.as_ref().expect("the spec has a gated delta net");
        // SAFETY: see the top of this file.
        unsafe { net.run(batch, (cache, &self.pool), (layer, params), inputs, out) }
    }
}
