//! Linear operations on the FP8 tensor cores, whose inputs are rounded to E4M3 with a scale for each token.

use terrace_model::{FP8_INPUT_TOKENS, Format, Result};

use crate::blas::{Blas, Dimensions, Precision};
use crate::device::Gpu;
use crate::fp8_matmul::Fp8Matmul;
use crate::launch::{Grid, Kernels, arguments};
use crate::linear::{Finish, finish_sums};
use crate::memory::Buffer;
use crate::modules::{KernelConfig, norm_threads};
use crate::parts::{Parts, Unsummed};
use crate::stack::Stack;

enum Multiplier {
    Hopper(Fp8Matmul),
    /// cuBLASLt, with room for its sums in BF16.
    Blas(Buffer),
}

pub(crate) struct Fp8Linear {
    multiplier: Multiplier,
    norm_threads: usize,
    /// The most rows of a stack.
    widest: usize,
    inputs: Buffer,
    token_scales: Buffer,
}

impl Fp8Linear {
    /// For steps of up to `max_tokens` and stacks of up to `widest` rows, if the GPU and the model allow it.
    pub(crate) fn new(
        gpu: &Gpu,
        config: &KernelConfig,
        max_tokens: usize,
        widest: usize,
    ) -> Result<Option<Self>> {
        let Some(cols) = config.widest_fp8_input().filter(|_| max_tokens >= FP8_INPUT_TOKENS)
        else {
            return Ok(None);
        };
        Ok(Some(Self {
            multiplier: match gpu.target.hopper {
                true => Multiplier::Hopper(Fp8Matmul::new(gpu, config)?),
                false => Multiplier::Blas(Buffer::zeroed(gpu, 2 * max_tokens * widest)?),
            },
            norm_threads: norm_threads(config.spec),
            widest,
            inputs: Buffer::zeroed(gpu, max_tokens * cols)?,
            token_scales: Buffer::zeroed(gpu, 4 * max_tokens)?,
        }))
    }

    /// Whether it multiplies these stacks in a step of this many tokens.
    pub(crate) fn takes(&self, tokens: usize, stacks: &[Stack]) -> bool {
        let [stack] = stacks else { return false };
        tokens >= FP8_INPUT_TOKENS
            && stack.format == Format::Fp8
            && stack.rows.is_multiple_of(16)
            && stack.rows <= self.widest
            && tokens * stack.cols <= self.inputs.bytes
    }

    /// Makes the inputs from the norm of the stream `x` plus its `parts`, given the weights and the epsilon of that norm.
    ///
    /// # Safety
    /// `x` must have `tokens` rows, which are no more than `new` was given.
    pub(crate) unsafe fn round_normed(
        &self,
        kernels: &Kernels,
        tokens: usize,
        (x, parts): (&Buffer, Parts),
        (norm, eps): (&Buffer, f32),
    ) -> Result<()> {
        let [x, norm, out, scales] =
            [x, norm, &self.inputs, &self.token_scales].map(|it| it.address);
        let grid = Grid::new(tokens, 1, self.norm_threads);
        // SAFETY: by the contract above.
        unsafe {
            kernels.launch("rms_norm_fp8", grid, arguments![x, parts, norm, eps, out, scales])
        }
    }

    /// Makes the inputs from rows of BF16.
    ///
    /// # Safety
    /// As for [`round_normed`](Self::round_normed), and `cols` must be those of one of the model's matrices.
    pub(crate) unsafe fn round(
        &self,
        kernels: &Kernels,
        tokens: usize,
        x: &Buffer,
        cols: usize,
    ) -> Result<()> {
        let [x, out, scales] = [x, &self.inputs, &self.token_scales].map(|it| it.address);
        let grid = Grid::new(tokens, 1, (cols / 32).next_multiple_of(32).min(1024));
        // SAFETY: by the contract above.
        unsafe { kernels.launch("round_fp8", grid, arguments![x, cols as i32, out, scales]) }
    }

    /// Multiplies the latest inputs.
    ///
    /// # Safety
    /// It must [take](Self::takes) the stack, and `out` must have room for the results.
    pub(crate) unsafe fn multiply(
        &self,
        (kernels, blas): (&Kernels, &Blas),
        tokens: usize,
        stack: &Stack,
        finish: Finish,
        out: &Buffer,
    ) -> Result<Option<Unsummed>> {
        let [inputs, scales, out] = [&self.inputs, &self.token_scales, out].map(|it| it.address);
        let sums = match &self.multiplier {
            Multiplier::Hopper(matmul) => {
                // SAFETY: by the contract above.
                return unsafe { matmul.multiply(tokens, [inputs, scales], stack, finish, out) };
            }
            Multiplier::Blas(sums) => sums.address,
        };
        let (rows, cols, matrix) = (stack.rows, stack.cols, stack.argument());
        let size = Dimensions { tokens, rows, cols, out_stride: rows, precision: Precision::Fp8 };
        // SAFETY: by the contract above.
        unsafe {
            blas.multiply(size, [matrix.codes, inputs], sums, false)?;
            finish_sums(kernels, tokens, [sums, scales], stack, finish, out)?;
        }
        Ok(None)
    }
}
