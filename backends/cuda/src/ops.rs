//! The decoder's operations as kernel launches.
//!
//! The launches here are sound because [`CudaBackend`](crate::CudaBackend) checks each batch against
//! the sizes that the buffers were made for.

use std::sync::Arc;

use terrace_model::{
    AttentionParams, BackendError, Capacity, DeltaNetParams, FP8_INPUT_TOKENS, Format, Matrix,
    MlpBuffers, MlpWeights, MoeWeights, Norm, Ops, PerLayerEmbedding, PerLayerWeights, Result,
};
use terrace_spec::ModelSpec;

use crate::attention::{DeviceAttention, DeviceBatch, PagedAttention};
use crate::compile::{KernelConfig, norm_threads};
use crate::device::Gpu;
use crate::experts::Experts;
use crate::fp8_mlp::Fp8Mlp;
use crate::launch::{Grid, Kernels, arguments};
use crate::linear::{Multiplier, silu_gate};
use crate::memory::{Address, Buffer};
use crate::sampler::SamplerOutput;
use crate::single::{Finish, fits_single, multiply_single};
use crate::stack::{Stack, is_quantized};
use crate::step::padded;

pub(crate) struct CudaOps {
    pub(crate) kernels: Kernels,
    /// The sampler's results, where the next step finds the tokens that were sampled.
    pub(crate) results: Buffer,
    /// The most rows in a step, with padding.
    pub(crate) max_rows: usize,
    spec: ModelSpec,
    /// Whether `single.cu` takes a step of one row.
    fits_single: bool,
    multiplier: Multiplier,
    gates_and_ups: Buffer,
    /// The scale of each row of an MLP's inputs in E4M3.
    token_scales: Buffer,
    dense: Format,
    attention: PagedAttention,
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
        let widest =
            spec.heads().qkv_width().max(2 * spec.dense_width()).max(spec.experts().unwrap_or(0));
        let unpacked = if quantized.is_empty() { 0 } else { widest * spec.hidden };
        let Capacity { block_size, kv_dtype, .. } = *capacity;
        let code = KernelConfig { spec, block_size, kv_dtype, dense, quantized }.code(gpu)?;
        let max_decodes = padded(capacity.max_seqs.min(capacity.max_tokens));
        let max_rows = capacity.max_tokens.max(max_decodes);
        Ok(Self {
            kernels: Kernels::load(gpu, code)?,
            results: Buffer::zeroed(gpu, max_rows * size_of::<SamplerOutput>())?,
            max_rows,
            spec: spec.clone(),
            fits_single: fits_single(spec),
            dense,
            multiplier: Multiplier::new(gpu, dense, unpacked)?,
            attention: PagedAttention::new(gpu, spec, max_rows)?,
            experts: spec
                .moe()
                .map(|moe| Experts::new(gpu, moe, spec.hidden, max_rows))
                .transpose()?,
            token_scales: Buffer::zeroed(gpu, 4 * max_rows)?,
            gates_and_ups: Buffer::zeroed(gpu, 4 * max_rows * 2 * spec.dense_width())?,
        })
    }

    fn is_single(&self, rows: usize) -> bool {
        rows == 1 && self.fits_single
    }

    fn experts(&self) -> &Experts {
        self.experts.as_ref().expect("the spec has experts")
    }

    fn single(
        &self,
        x: &Buffer,
        norm: Option<&Norm<Self>>,
        w: &[Stack],
        finish: Finish,
        out: &Buffer,
    ) -> Result<()> {
        let norm = norm.map(|norm| (&norm.weights, norm.eps));
        // SAFETY: see the top of this file.
        unsafe { multiply_single(&self.kernels, x, norm, w, finish, out) }
    }

    fn norm(&self, rows: usize, x: &Buffer, norm: &Norm<Self>, out: &Buffer) -> Result<()> {
        let (grid, weights) = (Grid::new(rows, 1, norm_threads(&self.spec)), norm.weights.address);
        // SAFETY: see the top of this file.
        unsafe {
            self.kernels.launch(
                "rms_norm",
                grid,
                arguments![x.address, weights, norm.eps, out.address],
            )
        }
    }

    pub(crate) fn linear(&self, rows: usize, x: &Buffer, w: &[Stack], out: &Buffer) -> Result<()> {
        self.multiplier.multiply(&self.kernels, rows, x, w, out, false)
    }
}

pub(crate) fn lacks(feature: &str) -> Result<()> {
    Err(BackendError(format!("the CUDA backend has no kernels for {feature}")))
}

impl Ops for CudaOps {
    type Linear = Vec<Stack>;
    type Vector = Buffer;
    type Attention = DeviceAttention;
    type DeltaNet = ();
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
        DeviceAttention::upload(&self.kernels.gpu, params)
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
        let (name, tokens) = (format!("embed_{}", table[0].format.name()), batch.layout.tokens);
        let (table, ids) = (table[0].argument(), tokens.address(batch.base));
        // SAFETY: see the top of this file.
        unsafe {
            self.kernels.launch(
                &name,
                Grid::new(tokens.len, 1, 256),
                arguments![table, ids, self.results.address, scale, out.address],
            )
        }
    }

    fn select(&self, (rows, count): (Address, usize), x: &Buffer, out: &Buffer) -> Result<()> {
        // SAFETY: see the top of this file.
        unsafe {
            self.kernels.launch(
                "select_rows",
                Grid::new(count, 1, 256),
                arguments![rows, x.address, out.address],
            )
        }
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
            return self.single(x, Some(norm), w, Finish::Store, out);
        }
        self.norm(rows, x, norm, normed)?;
        self.linear(rows, normed, w, out)
    }

    fn linear_add(
        &self,
        rows: usize,
        x: &Buffer,
        w: &Vec<Stack>,
        bias: Option<&Buffer>,
        out: &Buffer,
    ) -> Result<()> {
        match self.is_single(rows) {
            true => self.single(x, None, w, Finish::Add, out)?,
            false => self.multiplier.multiply(&self.kernels, rows, x, w, out, true)?,
        }
        let (Some(bias), grid) = (bias, Grid::new(rows, 1, 256)) else { return Ok(()) };
        // SAFETY: see the top of this file.
        unsafe { self.kernels.launch("add_bias", grid, arguments![bias.address, out.address]) }
    }

    fn load_delta_net(&self, _: DeltaNetParams) -> Result<()> {
        lacks("gated delta nets")
    }

    fn delta_net(
        &self,
        _: &DeviceBatch,
        _: &mut Arc<Buffer>,
        _: usize,
        (): &(),
        _: &Buffer,
        _: &Buffer,
    ) -> Result<()> {
        lacks("gated delta nets")
    }

    fn embed_per_layer(
        &self,
        _: &DeviceBatch,
        _: &Buffer,
        _: &PerLayerEmbedding<Self>,
        _: &MlpBuffers<Self>,
        _: &Buffer,
    ) -> Result<()> {
        lacks("per-layer embeddings")
    }

    fn add_per_layer_input(
        &self,
        _: usize,
        _: &Buffer,
        _: (&Buffer, usize),
        _: &PerLayerWeights<Self>,
        _: &MlpBuffers<Self>,
        _: &Buffer,
    ) -> Result<()> {
        lacks("per-layer embeddings")
    }

    fn add_normed(&self, _: usize, _: &Buffer, _: &Norm<Self>, _: f32, _: &Buffer) -> Result<()> {
        lacks("post-norms")
    }

    fn cap_logits(&self, _: usize, _: f32, _: &Buffer) -> Result<()> {
        lacks("capped logits")
    }

    fn mlp(
        &self,
        rows: usize,
        x: &Buffer,
        norm: &Norm<Self>,
        MlpWeights { gate_up, gate_up_bias, down, down_bias, .. }: &MlpWeights<Self>,
        MlpBuffers { normed, gated }: &MlpBuffers<Self>,
        out: &Buffer,
    ) -> Result<()> {
        let Self { kernels, spec, gates_and_ups, token_scales, .. } = self;
        match (&gate_up[..], gate_up_bias, &down[..]) {
            ([gate_up], None, [down])
                if rows >= FP8_INPUT_TOKENS
                    && kernels.gpu.target.hopper
                    && kernels.gpu.libraries.has_fp8_row_scales()
                    && [gate_up.format, down.format] == [Format::Fp8; 2] =>
            {
                let blas = &self.multiplier.blas;
                let mlp =
                    Fp8Mlp { kernels, blas, spec, normed, gates_and_ups, gated, token_scales };
                // SAFETY: see the top of this file.
                return unsafe { mlp.run(rows, x, (&norm.weights, norm.eps), [gate_up, down]) };
            }
            ([_], None, _) if self.is_single(rows) => {
                self.single(x, Some(norm), gate_up, Finish::Gate, gated)?;
            }
            (_, bias, _) => {
                self.norm_linear(rows, x, norm, normed, gate_up, gates_and_ups)?;
                let size = (rows, down[0].cols);
                // SAFETY: see the top of this file.
                unsafe { silu_gate(kernels, size, gates_and_ups, bias.as_ref(), gated)? };
            }
        }
        self.linear_add(rows, gated, down, down_bias.as_ref(), out)
    }

    fn run_experts(
        &self,
        batch: &DeviceBatch,
        x: &Buffer,
        norm: &Norm<Self>,
        MoeWeights { router, gate_up, down, .. }: &MoeWeights<Self>,
        MlpBuffers { normed, .. }: &MlpBuffers<Self>,
    ) -> Result<()> {
        let (tokens, rows) = (batch.layout.tokens.address(batch.base), batch.layout.tokens.len);
        let ([gate_up], [down]) = (&gate_up[..], &down[..]) else {
            unreachable!("the experts of a layer have one format")
        };
        let (experts, kernels, stacks) = (self.experts(), &self.kernels, [gate_up, down]);
        self.norm_linear(rows, x, norm, normed, router, &experts.logits)?;
        // SAFETY: see the top of this file.
        unsafe {
            match self.is_single(rows) {
                true => experts.run_single(kernels, tokens, x, (&norm.weights, norm.eps), stacks),
                false => experts.run_grouped(kernels, (tokens, rows), normed, stacks),
            }
        }
    }

    fn add_experts(&self, rows: usize, x: &Buffer) -> Result<()> {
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
        // SAFETY: see the top of this file.
        unsafe { self.attention.run(&self.kernels, *batch, cache, (layer, params), qkv, out) }
    }
}
