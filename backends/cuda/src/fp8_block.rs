//! A feed-forward block on Hopper's FP8 tensor cores.

use terrace_model::{FeedForward, Result};

use crate::blas::{Dimensions, Operands, Precision};
use crate::compile::{gate_threads, norm_threads};
use crate::launch::{Grid, arguments};
use crate::memory::Buffer;
use crate::ops::CudaOps;
use crate::stack::Stack;

/// Up to this many tokens, cuBLASLt's kernels that apply scales have too few tiles of the second
/// product to fill the GPU.
const NARROW_TOKENS: usize = 256;

/// Runs `block`, whose matrices are `gate_up` and `down`.
///
/// # Safety
/// The buffers of `ops` and `block`, and `x`, must have room for `tokens` rows.
pub(crate) unsafe fn feed_forward_fp8(
    ops: &CudaOps,
    tokens: usize,
    x: &Buffer,
    block: &FeedForward<CudaOps>,
    [gate_up, down]: [&Stack; 2],
) -> Result<()> {
    let (kernels, blas, shape) = (&ops.kernels, &ops.multiplier.blas, &ops.shape);
    let (scales, sums) = (ops.token_scales.address, ops.gates_and_ups.address);
    let multiply = |stack: &Stack, inputs: &Buffer, precision, out, add| {
        let (rows, cols, weights) = (stack.rows, stack.cols, stack.argument());
        let size = Dimensions { tokens, rows, cols, out_stride: rows, precision };
        let operands = Operands {
            weights: weights.codes,
            inputs: inputs.address,
            scales: (precision != Precision::Fp8Unscaled).then_some([weights.row_scales, scales]),
        };
        // SAFETY: by the contract above.
        unsafe { blas.multiply(size, operands, out, add) }
    };
    let (norm, normed, gated) = (block.norm.address, block.normed.address, block.gated.address);
    // SAFETY: these are the kernels' parameters, and the caller vouches for the sizes.
    unsafe {
        let grid = Grid::new(tokens, 1, norm_threads(shape));
        let eps = shape.norm_eps;
        kernels.launch("rms_norm_fp8", grid, arguments![x.address, norm, eps, normed, scales])?;
        multiply(gate_up, block.normed, Precision::Fp8ToBf16, sums, false)?;
        let grid = Grid::new(tokens, 1, gate_threads(shape));
        kernels.launch("silu_gate_fp8", grid, arguments![sums, gated, scales])?;
    }
    if tokens > NARROW_TOKENS || 4 * tokens * shape.hidden > ops.gates_and_ups.bytes {
        return multiply(down, block.gated, Precision::Fp8, x.address, true);
    }
    multiply(down, block.gated, Precision::Fp8Unscaled, sums, false)?;
    let (grid, rows) =
        (Grid::new(tokens, shape.hidden.div_ceil(1024), 256), down.argument().row_scales);
    // SAFETY: as above.
    unsafe { kernels.launch("add_scaled", grid, arguments![sums, rows, scales, x.address]) }
}
