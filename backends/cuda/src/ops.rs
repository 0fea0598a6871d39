//! The transformer's operations as kernel launches.
//!
//! The launches here are sound because [`CudaBackend`](crate::CudaBackend) checks each batch against
//! the sizes that the buffers were made for.

use std::sync::Arc;

use terrace_model::{Capacity, FP8_INPUT_TOKENS, FeedForward, Format, Heads, Matrix, Ops, Result};
use terrace_shape::Shape;

use crate::attention::{Attention, DeviceHeads, Step};
use crate::compile::{Spec, norm_threads};
use crate::device::Gpu;
use crate::fp8_block::feed_forward_fp8;
use crate::launch::{Grid, Kernels, arguments};
use crate::linear::Multiplier;
use crate::memory::{Address, Buffer};
use crate::sampler::Picked;
use crate::single::{Finish, fits_single, multiply_single};
use crate::stack::{Stack, is_quantized};
use crate::step::padded;

pub(crate) struct CudaOps {
    pub(crate) kernels: Kernels,
    /// The sampler's results, where the next step finds the tokens that were drawn.
    pub(crate) results: Buffer,
    /// The most rows in a step, with padding.
    pub(crate) max_rows: usize,
    pub(crate) shape: Shape,
    pub(crate) multiplier: Multiplier,
    pub(crate) gates_and_ups: Buffer,
    /// The scale of each row of a product's inputs in E4M3.
    pub(crate) token_scales: Buffer,
    dense: Format,
    attention: Attention,
}

impl CudaOps {
    /// `formats` are those of the model's matrices.
    pub(crate) fn new(
        gpu: &Gpu,
        shape: &Shape,
        formats: &[Format],
        capacity: &Capacity,
    ) -> Result<Self> {
        let dense = if formats == [Format::F16] { Format::F16 } else { Format::Bf16 };
        let quantized: Vec<_> = formats.iter().copied().filter(|f| is_quantized(*f)).collect();
        let widest =
            if quantized.is_empty() { 0 } else { shape.qkv_width().max(2 * shape.intermediate) };
        let Capacity { block_size, kv_dtype, .. } = *capacity;
        let code = Spec { shape, block_size, kv_dtype, dense, quantized }.code(gpu.arch)?;
        let max_decodes = padded(capacity.max_seqs.min(capacity.max_tokens));
        let max_rows = capacity.max_tokens.max(max_decodes);
        Ok(Self {
            kernels: Kernels::load(gpu, code)?,
            results: Buffer::zeroed(gpu, max_rows * size_of::<Picked>())?,
            max_rows,
            shape: shape.clone(),
            dense,
            multiplier: Multiplier::new(gpu, dense, widest * shape.hidden)?,
            attention: Attention::new(gpu, shape, max_rows)?,
            token_scales: Buffer::zeroed(gpu, 4 * max_rows)?,
            gates_and_ups: Buffer::zeroed(gpu, 4 * max_rows * 2 * shape.intermediate)?,
        })
    }

    /// Whether `single.cu` takes a step of this many rows.
    fn is_single(&self, rows: usize) -> bool {
        rows == 1 && fits_single(&self.shape)
    }

    fn single(
        &self,
        x: &Buffer,
        norm: Option<&Buffer>,
        w: &[Stack],
        finish: Finish,
        out: &Buffer,
    ) -> Result<()> {
        let norm = norm.map(|weights| (weights, self.shape.norm_eps));
        // SAFETY: see the top of this file.
        unsafe { multiply_single(&self.kernels, x, norm, w, finish, out) }
    }

    fn norm(&self, rows: usize, x: &Buffer, w: &Buffer, out: &Buffer) -> Result<()> {
        let (grid, eps) = (Grid::new(rows, 1, norm_threads(&self.shape)), self.shape.norm_eps);
        // SAFETY: see the top of this file.
        unsafe {
            self.kernels.launch(
                "rms_norm",
                grid,
                arguments![x.address, w.address, eps, out.address],
            )
        }
    }

    pub(crate) fn project(&self, rows: usize, x: &Buffer, w: &[Stack], out: &Buffer) -> Result<()> {
        self.multiplier.multiply(&self.kernels, rows, x, w, out, false)
    }

    fn project_gated(&self, rows: usize, x: &Buffer, w: &[Stack], out: &Buffer) -> Result<()> {
        self.project(rows, x, w, &self.gates_and_ups)?;
        let grid = Grid::new(rows, (self.shape.intermediate / 4).div_ceil(256), 256);
        // SAFETY: see the top of this file.
        unsafe {
            self.kernels.launch(
                "silu_gate",
                grid,
                arguments![self.gates_and_ups.address, out.address],
            )
        }
    }
}

impl Ops for CudaOps {
    type Linear = Vec<Stack>;
    type Norm = Buffer;
    type Heads = DeviceHeads;
    type Sums = Buffer;
    type Inputs = Buffer;
    type Step<'a> = Step;
    /// The address and length of an array of row numbers.
    type Rows<'a> = (Address, usize);
    type Cache = Arc<Buffer>;

    fn load_linear(&self, parts: &[Matrix<'_>]) -> Result<(Vec<Stack>, usize)> {
        let stacks = Stack::upload_all(&self.kernels.gpu, parts, self.dense)?;
        let bytes = stacks.iter().map(Stack::bytes).sum();
        Ok((stacks, bytes))
    }

    fn load_norm(&self, weights: Vec<f32>) -> Result<Buffer> {
        Buffer::holding(&self.kernels.gpu, &[&weights])
    }

    fn load_heads(&self, heads: Heads) -> Result<DeviceHeads> {
        DeviceHeads::upload(&self.kernels.gpu, heads)
    }

    fn new_sums(&self, rows: usize, width: usize) -> Result<Buffer> {
        Buffer::zeroed(&self.kernels.gpu, 4 * rows * width)
    }

    fn new_inputs(&self, rows: usize, width: usize) -> Result<Buffer> {
        Buffer::zeroed(&self.kernels.gpu, 2 * rows * width)
    }

    fn embed(&self, step: &Step, table: &Vec<Stack>, out: &Buffer) -> Result<()> {
        let (name, tokens) = (format!("embed_{}", table[0].format.name()), step.layout.tokens);
        let (table, ids) = (table[0].argument(), tokens.address(step.base));
        // SAFETY: see the top of this file.
        unsafe {
            self.kernels.launch(
                &name,
                Grid::new(tokens.len, 1, 256),
                arguments![table, ids, self.results.address, out.address],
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

    fn project_normed(
        &self,
        rows: usize,
        x: &Buffer,
        norm: &Buffer,
        normed: &Buffer,
        w: &Vec<Stack>,
        out: &Buffer,
    ) -> Result<()> {
        if self.is_single(rows) {
            return self.single(x, Some(norm), w, Finish::Store, out);
        }
        self.norm(rows, x, norm, normed)?;
        self.project(rows, normed, w, out)
    }

    fn project_add(&self, rows: usize, x: &Buffer, w: &Vec<Stack>, out: &Buffer) -> Result<()> {
        if self.is_single(rows) {
            return self.single(x, None, w, Finish::Add, out);
        }
        self.multiplier.multiply(&self.kernels, rows, x, w, out, true)
    }

    fn feed_forward(&self, rows: usize, x: &Buffer, block: FeedForward<Self>) -> Result<()> {
        match (&block.gate_up[..], &block.down[..]) {
            ([gate_up], [down])
                if rows >= FP8_INPUT_TOKENS
                    && self.kernels.gpu.arch == 90
                    && [gate_up.format, down.format] == [Format::Fp8; 2] =>
            {
                // SAFETY: see the top of this file.
                return unsafe { feed_forward_fp8(self, rows, x, &block, [gate_up, down]) };
            }
            ([_], _) if self.is_single(rows) => {
                self.single(x, Some(block.norm), block.gate_up, Finish::Gate, block.gated)?;
            }
            _ => {
                self.norm(rows, x, block.norm, block.normed)?;
                self.project_gated(rows, block.normed, block.gate_up, block.gated)?;
            }
        }
        self.project_add(rows, block.gated, block.down, x)
    }

    fn attend(
        &self,
        step: &Step,
        cache: &mut Arc<Buffer>,
        layer: usize,
        heads: &DeviceHeads,
        qkv: &Buffer,
        out: &Buffer,
    ) -> Result<()> {
        // SAFETY: see the top of this file.
        unsafe { self.attention.run(&self.kernels, *step, cache, (layer, heads), qkv, out) }
    }
}
