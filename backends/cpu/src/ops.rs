//! The transformer's operations on candle tensors.

use candle_core::{DType, Device, Tensor};
use half::bf16;
use terrace_model::minifloat::{E4M3_MAX, decode_e4m3, encode_e4m3};
use terrace_model::{
    BackendError, FP8_INPUT_TOKENS, FeedForward, Format, Heads, Matrix, Ops, Result,
};
use terrace_scheduler::TokenId;

use crate::Isa;
use crate::arena::Arena;
use crate::attention::{Attention, Layer};
use crate::cache::KvCache;
use crate::custom_op::{apply, update};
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
    pub(crate) norm_eps: f32,
    pub(crate) round_like_cuda: bool,
}

pub(crate) struct Step<'a> {
    pub(crate) tokens: Vec<TokenId>,
    pub(crate) attention: Attention<'a>,
}

impl CpuOps {
    fn norm(&self, rows: usize, x: &Tensor, w: &[f32], out: &Tensor) -> Result<()> {
        let (width, eps) = (w.len(), self.norm_eps);
        let kernel = |x: &[f32], out: &mut [f32]| {
            self.threads.chunks(out, NORM_ROWS * width, |task, out| {
                out.copy_from_slice(&x[task * NORM_ROWS * width..][..out.len()]);
                out.chunks_mut(width).for_each(|row| rms_norm(row, w, eps));
            });
        };
        apply("rms-norm", rows, x, out, kernel).map_err(BackendError::new)
    }

    /// `round` does to a row of `x` what the CUDA backend would.
    fn product(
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

impl Ops for CpuOps {
    type Linear = Vec<Packed>;
    type Norm = Vec<f32>;
    type Heads = Heads;
    type Sums = Tensor;
    type Inputs = Tensor;
    type Step<'a> = Step<'a>;
    type Rows<'a> = &'a [u32];
    type Cache = KvCache;

    fn load_linear(&self, parts: &[Matrix<'_>]) -> Result<(Vec<Packed>, usize)> {
        let parts: std::io::Result<Vec<_>> = parts.iter().map(|matrix| self.pack(matrix)).collect();
        let parts =
            parts.map_err(|error| BackendError(format!("no memory for the weights: {error}")))?;
        let bytes = parts.iter().map(Packed::bytes).sum();
        Ok((parts, bytes))
    }

    fn load_norm(&self, weights: Vec<f32>) -> Result<Vec<f32>> {
        Ok(weights)
    }

    fn load_heads(&self, heads: Heads) -> Result<Heads> {
        Ok(heads)
    }

    fn new_sums(&self, rows: usize, width: usize) -> Result<Tensor> {
        Tensor::zeros((rows, width), DType::F32, &Device::Cpu).map_err(BackendError::new)
    }

    fn new_inputs(&self, rows: usize, width: usize) -> Result<Tensor> {
        self.new_sums(rows, width)
    }

    fn embed(&self, step: &Step<'_>, table: &Vec<Packed>, out: &Tensor) -> Result<()> {
        let tokens = &step.tokens;
        let kernel = |out: &mut [f32]| {
            let width = out.len() / tokens.len();
            self.threads
                .chunks(out, width, |row, out| table[0].read_row(tokens[row] as usize, out));
        };
        update("embed", tokens.len(), out, kernel).map_err(BackendError::new)
    }

    fn select(&self, rows: &[u32], x: &Tensor, out: &Tensor) -> Result<()> {
        let selected = Tensor::new(rows, &Device::Cpu).and_then(|rows| x.index_select(&rows, 0));
        selected.and_then(|selected| out.slice_set(&selected, 0, 0)).map_err(BackendError::new)
    }

    fn project_normed(
        &self,
        rows: usize,
        x: &Tensor,
        norm: &Vec<f32>,
        normed: &Tensor,
        w: &Vec<Packed>,
        out: &Tensor,
    ) -> Result<()> {
        self.norm(rows, x, norm, normed)?;
        self.product(rows, (normed, round_to_bf16), w, Finish::Store, out)
    }

    fn project_add(&self, rows: usize, x: &Tensor, w: &Vec<Packed>, out: &Tensor) -> Result<()> {
        self.product(rows, (x, round_to_bf16), w, Finish::Add, out)
    }

    fn feed_forward(&self, rows: usize, x: &Tensor, block: FeedForward<Self>) -> Result<()> {
        let FeedForward { norm, gate_up, down, normed, gated } = block;
        let in_fp8 = rows >= FP8_INPUT_TOKENS
            && gate_up.iter().chain(down).all(|part| part.format == Format::Fp8);
        let round = if in_fp8 { round_to_e4m3 } else { round_to_bf16 };
        self.norm(rows, x, norm, normed)?;
        self.product(rows, (normed, round), gate_up, Finish::Gate, gated)?;
        self.product(rows, (gated, round), down, Finish::Add, x)
    }

    fn attend(
        &self,
        step: &Step<'_>,
        cache: &mut KvCache,
        layer: usize,
        heads: &Heads,
        qkv: &Tensor,
        out: &Tensor,
    ) -> Result<()> {
        let (rows, attention) = (step.tokens.len(), &step.attention);
        update("rope-store", rows, qkv, |qkv| attention.store(cache, layer, heads, qkv))
            .map_err(BackendError::new)?;
        let layer = Layer { cache, index: layer, window: heads.window };
        let kernel = |qkv: &[f32], out: &mut [f32]| {
            dispatch!(self.isa, simd => attention.attend(simd, &self.threads, layer, qkv, out));
        };
        apply("paged-attention", rows, qkv, out, kernel).map_err(BackendError::new)
    }
}
