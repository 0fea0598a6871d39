//! Launches `packed_matmul.cu`, Hopper's matmul for quantized weights and BF16 inputs.

use bytemuck::{Pod, Zeroable};
use rayon::prelude::*;
use terrace_model::{Format, Result};

use crate::device::{Gpu, Target};
use crate::launch::{Grid, Kernels, arguments};
use crate::linear::LinearArgument;
use crate::memory::{Address, Buffer};
use crate::modules::KernelConfig;
use crate::stack::Stack;
use crate::tensor_map::{Axis, tensor_map};

/// The columns of a step.
pub(crate) const STEP: usize = 128;

/// The most rows and tokens in a tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TileShape {
    pub(crate) rows: usize,
    pub(crate) tokens: usize,
}

impl TileShape {
    /// Gives the few tokens of a dense layer enough tiles to fill the GPU.
    pub(crate) const SMALL: Self = Self { rows: 128, tokens: 64 };
    pub(crate) const LARGE: Self = Self { rows: 256, tokens: 128 };

    fn stage_bytes(self, format: Format) -> usize {
        self.rows * format.bytes(STEP) + self.tokens * 2 * STEP
    }

    /// As many as fit beside the kernel's own 1 KiB.
    pub(crate) fn stages(self, target: Target, format: Format) -> usize {
        ((target.shared_bytes - 1024) / self.stage_bytes(format)).min(8)
    }
}

/// `PackedMatmul` in `packed_matmul.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Argument {
    linear: LinearArgument,
    tiles: Address,
    bias: Address,
    tile_count: i32,
    splits: i32,
    scale_bytes: i32,
    padding: i32,
}

/// How the tokens of a matmul are cut up.
#[derive(Clone, Copy)]
pub(crate) enum Cut {
    /// In order. With several `splits` of the columns, the result is a matrix for each.
    Dense { shape: TileShape, splits: usize },
    /// By a list of up to `count` [large](TileShape::LARGE) tiles, each with an expert of its own.
    Experts { tiles: Address, count: usize, bias: Address },
}

pub(crate) struct PackedMatmul {
    kernels: Vec<(Format, TileShape, Kernels)>,
    /// The inputs, in the order that the kernel wants. Any others are copied here first.
    pub(crate) interleaved: Buffer,
}

impl PackedMatmul {
    /// `inputs` gives the most rows of inputs with each number of columns.
    pub(crate) fn new(gpu: &Gpu, config: &KernelConfig, inputs: &[(usize, usize)]) -> Result<Self> {
        let shapes = |&format| [(format, TileShape::SMALL), (format, TileShape::LARGE)];
        let variants: Vec<_> = config.quantized.iter().flat_map(shapes).collect();
        let load = |(format, shape)| {
            Ok((format, shape, Kernels::load(gpu, &config.packed_matmul(format, shape))?))
        };
        let values = inputs.iter().map(|(rows, cols)| rows * cols.next_multiple_of(STEP));
        Ok(Self {
            kernels: variants.into_par_iter().map(load).collect::<Result<_>>()?,
            interleaved: Buffer::zeroed(gpu, 2 * values.max().unwrap_or(0))?,
        })
    }

    /// Whether it has room for these inputs.
    pub(crate) fn holds(&self, tokens: usize, cols: usize) -> bool {
        2 * tokens * cols.next_multiple_of(STEP) <= self.interleaved.bytes
    }

    /// `main` is the model's main module.
    ///
    /// # Safety
    /// `linear` must be of this stack or its first expert, and its inputs and sums live matrices of
    /// its size, as must be what `cut` names.
    pub(crate) unsafe fn multiply(
        &self,
        main: &Kernels,
        stack: &Stack,
        linear: LinearArgument,
        cut: Cut,
    ) -> Result<()> {
        let (format, cols, tokens) = (stack.format, stack.cols, linear.tokens as usize);
        assert!(self.holds(tokens, cols));
        let (shape, splits, tiles, count, bias) = match cut {
            Cut::Dense { shape, splits } => {
                (shape, splits, Address(0), tokens.div_ceil(shape.tokens), Address(0))
            }
            Cut::Experts { tiles, count, bias } => (TileShape::LARGE, 1, tiles, count, bias),
        };
        let (.., kernels) = (self.kernels.iter().find(|it| (it.0, it.1) == (format, shape)))
            .expect("the model has the format");

        let axis = |len, stride, in_box| Axis { len, stride, in_box };
        let (row_bytes, padded) = (format.bytes(cols), cols.next_multiple_of(STEP));
        let by_rows =
            [axis(row_bytes, 1, format.bytes(STEP)), axis(stack.rows, row_bytes, shape.rows)];
        let weights = tensor_map(linear.weights.codes, by_rows)?;
        let interleaved = self.interleaved.address;
        let inputs =
            tensor_map(interleaved, [axis(2 * padded, 1, 128), axis(tokens, 2 * padded, 32)])?;
        let argument = Argument {
            linear,
            tiles,
            bias,
            tile_count: count as i32,
            splits: splits as i32,
            scale_bytes: stack.first_of(stack.rows).1 as i32,
            padding: 0,
        };
        let grid = Grid {
            shared_bytes: shape.stages(main.gpu.target, format) * shape.stage_bytes(format),
            ..Grid::new(main.gpu.multiprocessors, 1, 384)
        };
        // SAFETY: by the contract above, and `interleaved` has room.
        unsafe {
            if linear.inputs != interleaved {
                let (rows, cols) = (Grid::new(tokens, 1, 256), cols as i32);
                main.launch(
                    "interleave_inputs",
                    rows,
                    arguments![linear.inputs, cols, interleaved],
                )?;
            }
            kernels.launch("packed_matmul", grid, arguments![weights, inputs, argument])
        }
    }
}
