//! Launches `single.cu`: a matmul with one token, and what comes before and after it.

use bytemuck::{Pod, Zeroable};
use terrace_model::Result;
use terrace_spec::ModelSpec;

use crate::chain::Chain;
use crate::device::Gpu;
use crate::launch::{Grid, Kernels, arguments};
use crate::linear::Finish;
use crate::memory::{Address, Buffer, or_null};
use crate::stack::{MatrixArgument, Stack};

/// The thread blocks that a multiprocessor runs at once.
pub(crate) const SINGLE_BLOCKS: usize = 3;

/// Whether any GPU has the shared memory for the inputs of a model, with the weights of a norm.
pub(crate) fn fits_single(spec: &ModelSpec) -> bool {
    6 * spec.hidden <= 1 << 16 && spec.input_widths().iter().all(|width| 2 * width <= 1 << 16)
}

/// `Single` in `single.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct SingleArgument {
    weights: MatrixArgument,
    input: Address,
    norm: Address,
    bias: Address,
    output_gate: Address,
    out: Address,
    eps: f32,
    finish: i32,
}

/// A matmul with one token, but for its matrices.
#[derive(Clone, Copy)]
pub(crate) struct Single<'a> {
    /// The residual stream, if there is a norm.
    pub(crate) input: &'a Buffer,
    /// Its weights and its epsilon.
    pub(crate) norm: Option<(&'a Buffer, f32)>,
    pub(crate) bias: Option<&'a Buffer>,
    /// [`MlpWeights::output_gate`](terrace_model::MlpWeights::output_gate), for [`Finish::Gate`].
    pub(crate) output_gate: Option<&'a Buffer>,
    pub(crate) finish: Finish,
    pub(crate) out: &'a Buffer,
}

impl<'a> Single<'a> {
    pub(crate) fn new(input: &'a Buffer, finish: Finish, out: &'a Buffer) -> Self {
        Self { input, norm: None, bias: None, output_gate: None, finish, out }
    }

    /// The launch for this many `matrices` like `weights`: as many blocks as fill the GPU, or fewer
    /// if they then have equal shares.
    pub(crate) fn plan(
        self,
        gpu: &Gpu,
        weights: MatrixArgument,
        matrices: usize,
    ) -> (Grid, SingleArgument) {
        let tiles = (weights.rows as usize).div_ceil(16);
        let turns = tiles.div_ceil((SINGLE_BLOCKS * gpu.multiprocessors / matrices).max(1));
        let grid = Grid {
            shared_bytes: if self.norm.is_none() { 2 } else { 6 } * weights.cols as usize,
            ..Grid::new(tiles.div_ceil(turns), matrices, 256)
        };
        let argument = SingleArgument {
            weights,
            input: self.input.address,
            norm: or_null(self.norm.map(|(weights, _)| weights)),
            bias: or_null(self.bias),
            output_gate: or_null(self.output_gate),
            out: self.out.address,
            eps: self.norm.map_or(0.0, |(_, eps)| eps),
            finish: self.finish as i32,
        };
        (grid, argument)
    }

    /// # Safety
    /// Each buffer must hold a row of the width that the stacks give it, and live until the `chain` is launched.
    pub(crate) unsafe fn run(
        self,
        kernels: &Kernels,
        chain: Option<&Chain>,
        stacks: &[Stack],
    ) -> Result<()> {
        let mut first = 0;
        for stack in stacks {
            let (grid, mut argument) = self.plan(&kernels.gpu, stack.argument(), 1);
            argument.out = argument.out.at::<f32>(first);
            argument.bias = self.bias.map_or(Address(0), |bias| bias.address.at::<f32>(first));
            if let Some(chain) = chain.filter(|chain| chain.takes(stack)) {
                // SAFETY: by the contract above.
                unsafe { chain.push(kernels, stack, argument)? };
            } else {
                chain.map_or(Ok(()), |chain| chain.launch(kernels))?;
                let name = format!("single_{}", stack.format.name());
                // SAFETY: by the contract above.
                unsafe { kernels.launch(&name, grid, arguments![argument])? };
            }
            first += stack.rows;
        }
        Ok(())
    }
}
