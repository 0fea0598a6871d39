//! Launches `single.cu`: a matmul with one token, and what comes before and after it.

use bytemuck::{Pod, Zeroable};
use terrace_model::Result;
use terrace_spec::ModelSpec;

use crate::device::Gpu;
use crate::launch::{Grid, Kernels, arguments};
use crate::memory::{Address, Buffer};
use crate::stack::{MatrixArgument, Stack};

/// The thread blocks that a multiprocessor runs at once.
pub(crate) const SINGLE_BLOCKS: usize = 3;

/// Whether any GPU has the shared memory for the inputs of a model, with the weights of a norm.
pub(crate) fn fits_single(spec: &ModelSpec) -> bool {
    6 * spec.hidden <= 1 << 16 && spec.input_widths().iter().all(|width| 2 * width <= 1 << 16)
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
pub(crate) struct SingleArgument {
    weights: MatrixArgument,
    input: Address,
    norm: Address,
    out: Address,
    eps: f32,
    finish: i32,
}

impl SingleArgument {
    /// With the weights and the epsilon of a `norm`, `input` is the residual stream.
    pub(crate) fn new(
        weights: MatrixArgument,
        input: Address,
        norm: Option<(&Buffer, f32)>,
        finish: Finish,
        out: Address,
    ) -> Self {
        let (norm, eps) = norm.map_or((Address(0), 0.0), |(weights, eps)| (weights.address, eps));
        Self { weights, input, norm, out, eps, finish: finish as i32 }
    }
}

/// The grid for this many matrices like that of `argument`: as many blocks as fill the GPU, or fewer
/// if they then have equal shares.
pub(crate) fn single_grid(gpu: &Gpu, argument: &SingleArgument, matrices: usize) -> Grid {
    let tiles = (argument.weights.rows as usize).div_ceil(16);
    let turns = tiles.div_ceil((SINGLE_BLOCKS * gpu.multiprocessors / matrices).max(1));
    Grid {
        shared_bytes: if argument.norm.0 == 0 { 2 } else { 6 } * argument.weights.cols as usize,
        ..Grid::new(tiles.div_ceil(turns), matrices, 256)
    }
}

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
    let mut out = out.address;
    for stack in stacks {
        let argument = SingleArgument::new(stack.argument(), input.address, norm, finish, out);
        let grid = single_grid(&kernels.gpu, &argument, 1);
        let name = format!("single_{}", stack.format.name());
        // SAFETY: by the contract above.
        unsafe { kernels.launch(&name, grid, arguments![argument])? };
        out = out.at::<f32>(stack.rows);
    }
    Ok(())
}
