//! A dense MLP on Hopper's FP8 tensor cores.

use terrace_model::Result;
use terrace_spec::ModelSpec;

use crate::blas::{Blas, Dimensions, Operands, Precision};
use crate::launch::{Grid, Kernels, arguments};
use crate::memory::Buffer;
use crate::modules::{gate_threads, norm_threads};
use crate::stack::Stack;

/// Up to this many tokens, cuBLASLt's kernels that apply scales have too few tiles of the down
/// projection to fill the GPU.
const NARROW_TOKENS: usize = 256;

/// What it runs on, and the buffers between its steps.
pub(crate) struct Fp8Mlp<'a> {
    pub(crate) kernels: &'a Kernels,
    pub(crate) blas: &'a Blas,
    pub(crate) spec: &'a ModelSpec,
    pub(crate) normed: &'a Buffer,
    pub(crate) gates_and_ups: &'a Buffer,
    pub(crate) gated: &'a Buffer,
    pub(crate) token_scales: &'a Buffer,
}

impl Fp8Mlp<'_> {
    /// Adds its output for `x` to `out`, given the weights and the epsilon of the norm before it.
    ///
    /// # Safety
    /// Its buffers, `x` and `out` must have room for `tokens` rows.
    pub(crate) unsafe fn run(
        &self,
        tokens: usize,
        x: &Buffer,
        (norm, eps): (&Buffer, f32),
        [gate_up, down]: [&Stack; 2],
        out: &Buffer,
    ) -> Result<()> {
        let Self { kernels, blas, spec, .. } = *self;
        let [norm, normed, sums, gated, scales] =
            [norm, self.normed, self.gates_and_ups, self.gated, self.token_scales]
                .map(|it| it.address);
        let multiply = |stack: &Stack, inputs, precision, out, add| {
            let (rows, cols, weights) = (stack.rows, stack.cols, stack.argument());
            let size = Dimensions { tokens, rows, cols, out_stride: rows, precision };
            let scales =
                (precision != Precision::Fp8Unscaled).then_some([weights.row_scales, scales]);
            // SAFETY: by the contract above.
            unsafe {
                blas.multiply(size, Operands { weights: weights.codes, inputs, scales }, out, add)
            }
        };
        // SAFETY: these are the kernels' parameters, and the caller vouches for the sizes.
        unsafe {
            let grid = Grid::new(tokens, 1, norm_threads(spec));
            kernels.launch(
                "rms_norm_fp8",
                grid,
                arguments![x.address, norm, eps, normed, scales],
            )?;
            multiply(gate_up, normed, Precision::Fp8ToBf16, sums, false)?;
            let grid = Grid::new(tokens, 1, gate_threads(spec));
            kernels.launch(
                "gate_rows_fp8",
                grid,
                arguments![sums, down.cols as i32, gated, scales],
            )?;
        }
        if tokens > NARROW_TOKENS || 4 * tokens * spec.hidden > self.gates_and_ups.bytes {
            return multiply(down, gated, Precision::Fp8, out.address, true);
        }
        multiply(down, gated, Precision::Fp8Unscaled, sums, false)?;
        let (grid, rows) =
            (Grid::new(tokens, spec.hidden.div_ceil(1024), 256), down.argument().row_scales);
        // SAFETY: as above.
        unsafe { kernels.launch("add_scaled", grid, arguments![sums, rows, scales, out.address]) }
    }
}
