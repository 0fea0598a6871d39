//! Launches `single.cu`: a product with one token, and what comes before and after it.

use bytemuck::{Pod, Zeroable};
use terrace_model::Result;
use terrace_shape::Shape;

use crate::launch::{Grid, Kernels, arguments};
use crate::memory::{Address, Buffer};
use crate::stack::{MatrixArgument, Stack};

/// The thread blocks that a multiprocessor runs at once.
pub(crate) const SINGLE_BLOCKS: usize = 3;

/// Whether any GPU has the shared memory for the inputs of a model, with the weights of a norm.
pub(crate) fn fits_single(shape: &Shape) -> bool {
    (6 * shape.hidden).max(2 * shape.q_width()).max(2 * shape.intermediate) <= 1 << 16
}

/// `Finish` in `single.cu`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Finish {
    Store,
    Add,
    /// The one stack is all gates and then all ups.
    Gate,
}

/// `Single` in `single.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Argument {
    weights: MatrixArgument,
    input: Address,
    norm: Address,
    out: Address,
    eps: f32,
    finish: i32,
}

/// With the weights and the epsilon of a `norm`, `input` is the residual stream.
///
/// # Safety
/// Each buffer must hold a row of the width that the stacks give it.
pub(crate) unsafe fn multiply_single(
    kernels: &Kernels,
    input: &Buffer,
    norm: Option<(&Buffer, f32)>,
    stacks: &[Stack],
    finish: Finish,
    out: &Buffer,
) -> Result<()> {
    let (norm, eps) = norm.map_or((Address(0), 0.0), |(weights, eps)| (weights.address, eps));
    let (input, finish, mut out) = (input.address, finish as i32, out.address);
    for stack in stacks {
        // As many blocks as fill the GPU, or fewer if they then have equal shares.
        let tiles = stack.rows.div_ceil(16);
        let turns = tiles.div_ceil(SINGLE_BLOCKS * kernels.gpu.multiprocessors);
        let grid = Grid {
            shared_bytes: if norm.0 == 0 { 2 } else { 6 } * stack.cols,
            ..Grid::new(tiles.div_ceil(turns), 1, 256)
        };
        let argument = Argument { weights: stack.argument(), input, norm, out, eps, finish };
        let name = format!("single_{}", stack.format.name());
        // SAFETY: by the contract above.
        unsafe { kernels.launch(&name, grid, arguments![argument])? };
        out = out.at::<f32>(stack.rows);
    }
    Ok(())
}
