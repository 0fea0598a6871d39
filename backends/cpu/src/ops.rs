//! The decoder's operations on candle tensors.

use std::cell::RefCell;

use candle_core::{DType, Device, Tensor};
use half::bf16;
use terrace_model::minifloat::{E4M3_MAX, decode_e4m3, encode_e4m3};
use terrace_model::{
    AttentionParams, BackendError, FP8_INPUT_TOKENS, Format, Matrix, MlpBuffers, MlpWeights,
    MoeWeights, Norm, Ops, Result, reference,
};
use terrace_scheduler::TokenId;

use crate::Isa;
use crate::arena::Arena;
use crate::attention::{AttentionBatch, CachedLayer};
use crate::cache::KvCache;
use crate::custom_op::{apply, update};
use crate::experts::{ExpertWeights, Experts};
use crate::linear::{Finish, Packed, project};
use crate::norm::rms_norm;
use crate::simd::dispatch;
use crate::threads::Threads;

/// Rows in one task of a norm.
const NORM_ROWS: usize = 16;

pub(crate) struct CpuOps {
    pub(crate) isa: Isa,
    pub(crate) threads: Threads,
    pub(crate) arena: Arena,
    pub(crate) experts: RefCell<Experts>,
    pub(crate) round_like_cuda: bool,
}

pub(crate) struct CpuBatch<'a> {
    pub(crate) tokens: Vec<TokenId>,
    pub(crate) attention: AttentionBatch<'a>,
}

impl CpuOps {
    fn norm(&self, rows: usize, x: &Tensor, norm: &Norm<Self>, out: &Tensor) -> Result<()> {
        let (weights, width, eps) = (&norm.weights, norm.weights.len(), norm.eps);
        let kernel = |x: &[f32], out: &mut [f32]| {
            self.threads.chunks(out, NORM_ROWS * width, |task, out| {
                out.copy_from_slice(&x[task * NORM_ROWS * width..][..out.len()]);
                out.chunks_mut(width).for_each(|row| rms_norm(row, weights, eps));
            });
        };
        apply("rms-norm", rows, x, out, kernel).map_err(BackendError::new)
    }

    /// `round` does to a row of `x` what the CUDA backend would.
    fn linear(
        &self,
        rows: usize,
        (x, round): (&Tensor, fn(&mut [f32])),
        w: &[Packed],
        finish: Finish,
        out: &Tensor,
    ) -> Result<()> {
        if self.round_like_cuda {
            let round = |x: &mut [f32]| x.chunks_mut(x.len() / rows).for_each(round);
            update("round", rows, x, round).map_err(BackendError::new)?;
        }
        let kernel = |x: &[f32], out: &mut [f32]| {
            dispatch!(self.isa, simd => project(simd, &self.threads, x, w, finish, out));
        };
        apply("project", rows, x, out, kernel).map_err(BackendError::new)
    }

    fn pack(&self, matrix: &Matrix) -> std::io::Result<Packed> {
        match matrix.format() {
            // For a large batch, the CUDA backend multiplies by weights unpacked to BF16.
            format if format.has_blocks() && self.round_like_cuda => {
                self.pack(&matrix.convert(Format::Bf16))
            }
            _ => Packed::new(self.isa, matrix, &self.arena, &self.threads),
        }
    }
}

fn round_to_bf16(row: &mut [f32]) {
    row.iter_mut().for_each(|x| *x = bf16::from_f32(*x).to_f32());
}

fn round_to_e4m3(row: &mut [f32]) {
    let scale = row.iter().fold(f32::MIN_POSITIVE, |peak, x| x.abs().max(peak)) / E4M3_MAX;
    row.iter_mut().for_each(|x| *x = decode_e4m3(encode_e4m3(*x / scale)) * scale);
}

/// Puts what a reference operation makes of the first `rows` of `x` at the top of `out`.
fn fall_back(
    rows: usize,
    x: &Tensor,
    out: &Tensor,
    operation: impl FnOnce(&Tensor) -> candle_core::Result<Tensor>,
) -> Result<()> {
    let result = x.narrow(0, 0, rows).and_then(|top| operation(&top));
    result.and_then(|result| out.slice_set(&result, 0, 0)).map_err(BackendError::new)
}

impl Ops for CpuOps {
    type Linear = Vec<Packed>;
    type Vector = Vec<f32>;
    type Attention = AttentionParams;
    type Activations = Tensor;
    type LinearInput = Tensor;
    type Batch<'a> = CpuBatch<'a>;
    type Rows<'a> = &'a [u32];
    type Cache = KvCache;

    fn load_linear(&self, parts: &[Matrix<'_>]) -> Result<(Vec<Packed>, usize)> {
        let parts: std::io::Result<Vec<_>> = parts.iter().map(|matrix| self.pack(matrix)).collect();
        let parts =
            parts.map_err(|error| BackendError(format!("no memory for the weights: {error}")))?;
        let bytes = parts.iter().map(Packed::bytes).sum();
        Ok((parts, bytes))
    }

    fn load_vector(&self, values: Vec<f32>) -> Result<Vec<f32>> {
        Ok(values)
    }

    fn load_attention(&self, params: AttentionParams) -> Result<AttentionParams> {
        Ok(params)
    }

    fn new_activations(&self, rows: usize, width: usize) -> Result<Tensor> {
        Tensor::zeros((rows, width), DType::F32, &Device::Cpu).map_err(BackendError::new)
    }

    fn new_linear_input(&self, rows: usize, width: usize) -> Result<Tensor> {
        self.new_activations(rows, width)
    }

    fn embed(
        &self,
        batch: &CpuBatch<'_>,
        table: &Vec<Packed>,
        scale: f32,
        out: &Tensor,
    ) -> Result<()> {
        let tokens = &batch.tokens;
        let kernel = |out: &mut [f32]| {
            let width = out.len() / tokens.len();
            self.threads.chunks(out, width, |row, out| {
                table[0].read_row(tokens[row] as usize, out);
                out.iter_mut().for_each(|value| *value *= scale);
            });
        };
        update("embed", tokens.len(), out, kernel).map_err(BackendError::new)
    }

    fn select(&self, rows: &[u32], x: &Tensor, out: &Tensor) -> Result<()> {
        let selected = Tensor::new(rows, &Device::Cpu).and_then(|rows| x.index_select(&rows, 0));
        selected.and_then(|selected| out.slice_set(&selected, 0, 0)).map_err(BackendError::new)
    }

    fn norm_linear(
        &self,
        rows: usize,
        x: &Tensor,
        norm: &Norm<Self>,
        normed: &Tensor,
        w: &Vec<Packed>,
        out: &Tensor,
    ) -> Result<()> {
        self.norm(rows, x, norm, normed)?;
        self.linear(rows, (normed, round_to_bf16), w, Finish::Store, out)
    }

    fn linear_add(&self, rows: usize, x: &Tensor, w: &Vec<Packed>, out: &Tensor) -> Result<()> {
        self.linear(rows, (x, round_to_bf16), w, Finish::Add, out)
    }

    fn add_bias(&self, rows: usize, bias: &Vec<f32>, x: &Tensor) -> Result<()> {
        fall_back(rows, x, x, |x| reference::add_bias(x, bias))
    }

    fn mlp(
        &self,
        rows: usize,
        x: &Tensor,
        norm: &Norm<Self>,
        MlpWeights { gate_up, gate_up_bias, down }: &MlpWeights<Self>,
        MlpBuffers { normed, gated }: &MlpBuffers<Self>,
    ) -> Result<()> {
        let in_fp8 = rows >= FP8_INPUT_TOKENS
            && gate_up_bias.is_none()
            && gate_up.iter().chain(down).all(|part| part.format == Format::Fp8);
        let round = if in_fp8 { round_to_e4m3 } else { round_to_bf16 };
        self.norm(rows, x, norm, normed)?;
        if let Some(bias) = gate_up_bias {
            let both = self.new_activations(rows, bias.len())?;
            self.linear(rows, (normed, round), gate_up, Finish::Store, &both)?;
            fall_back(rows, &both, gated, |x| reference::swiglu(&reference::add_bias(x, bias)?))?;
        } else {
            self.linear(rows, (normed, round), gate_up, Finish::Gate, gated)?;
        }
        self.linear(rows, (gated, round), down, Finish::Add, x)
    }

    fn run_experts(
        &self,
        batch: &CpuBatch<'_>,
        x: &Tensor,
        norm: &Norm<Self>,
        MoeWeights { spec, router, gate_up, down }: &MoeWeights<Self>,
        MlpBuffers { normed, .. }: &MlpBuffers<Self>,
    ) -> Result<()> {
        let (rows, mut experts) = (batch.tokens.len(), self.experts.borrow_mut());
        let logits = self.new_activations(rows, spec.experts)?;
        self.norm_linear(rows, x, norm, normed, router, &logits)?;
        let round: fn(&mut [f32]) = if self.round_like_cuda { round_to_bf16 } else { |_| {} };
        let weights = ExpertWeights { spec: *spec, gate_up, down, round };
        let kernel = |x: &[f32], logits: &mut [f32]| {
            experts.route(*spec, logits);
            dispatch!(self.isa, simd => experts.run(simd, &self.threads, x, weights));
        };
        apply("experts", rows, normed, &logits, kernel).map_err(BackendError::new)
    }

    fn add_experts(&self, rows: usize, x: &Tensor) -> Result<()> {
        let kernel = |x: &mut [f32]| self.experts.borrow().add_to(&self.threads, x);
        update("add-experts", rows, x, kernel).map_err(BackendError::new)
    }

    fn attend(
        &self,
        batch: &CpuBatch<'_>,
        cache: &mut KvCache,
        layer: usize,
        params: &AttentionParams,
        qkv: &Tensor,
        out: &Tensor,
    ) -> Result<()> {
        let (rows, attention) = (batch.tokens.len(), &batch.attention);
        update("rope-store", rows, qkv, |qkv| attention.store(cache, layer, params, qkv))
            .map_err(BackendError::new)?;
        let layer = CachedLayer { cache, index: layer, params };
        let kernel = |qkv: &[f32], out: &mut [f32]| {
            dispatch!(self.isa, simd => attention.attend(simd, &self.threads, layer, qkv, out));
        };
        apply("paged-attention", rows, qkv, out, kernel).map_err(BackendError::new)
    }
}
