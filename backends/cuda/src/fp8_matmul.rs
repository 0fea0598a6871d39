//! Chooses the tiles of `fp8_matmul.cu`, and launches it.

use bytemuck::{Pod, Zeroable};
use rayon::prelude::*;
use terrace_model::Result;

use crate::device::{Gpu, Target};
use crate::launch::{Grid, Kernels, arguments};
use crate::linear::Finish;
use crate::memory::{Address, Buffer};
use crate::modules::KernelConfig;
use crate::parts::Unsummed;
use crate::stack::Stack;
use crate::tensor_map::{Axis, tensor_map};

/// The tokens that a tile may have. Each is a kernel of its own.
pub(crate) const TILE_TOKENS: [usize; 12] =
    [48, 64, 96, 128, 144, 160, 176, 192, 208, 224, 240, 256];
/// The rows of a tile, and the columns of a step.
const TILE: usize = 128;

/// `Fp8Matmul` in `fp8_matmul.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Argument {
    row_scales: Address,
    token_scales: Address,
    out: Address,
    rows: i32,
    tokens: i32,
    steps: i32,
    splits: i32,
    finish: i32,
    padding: i32,
}

fn stage_bytes(tile_tokens: usize) -> usize {
    (TILE + tile_tokens) * TILE
}

/// The shared memory through which results go out.
fn handing_bytes(tile_tokens: usize) -> usize {
    2 * TILE * tile_tokens.min(128)
}

/// As many stages as fit beside that and the kernel's own 1 KiB.
pub(crate) fn stages(target: Target, tile_tokens: usize) -> usize {
    ((target.shared_bytes - handing_bytes(tile_tokens) - 1024) / stage_bytes(tile_tokens)).min(8)
}

/// How a matmul is cut into jobs, one for a cluster of two blocks at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Tiles {
    /// Into [`TILE_TOKENS`].
    index: usize,
    splits: usize,
    jobs: usize,
}

impl Tiles {
    /// The quickest for this many clusters, by a model that was fitted to the matrices of
    /// Llama-3.1-8B on an H100.
    fn choose(tokens: usize, rows: usize, steps: usize, finish: Finish, clusters: usize) -> Self {
        let cut = |(index, splits): (usize, usize)| {
            let jobs = rows.div_ceil(2 * TILE) * tokens.div_ceil(TILE_TOKENS[index]) * splits;
            Self { index, splits, jobs }
        };
        let nanoseconds = |&Self { index, splits, jobs }: &Self| {
            let width = TILE_TOKENS[index];
            let join = if splits > 1 { width * width / 6 } else { 0 };
            jobs.div_ceil(clusters) * steps.div_ceil(splits) * (120 + 2 * width) + join + 10 * width
        };
        // A gate needs whole sums.
        let most_splits = if finish == Finish::Gate { 1 } else { steps.min(4) };
        (0..TILE_TOKENS.len())
            .flat_map(|index| (1..=most_splits).map(move |splits| (index, splits)))
            .map(cut)
            .filter(|tiles| tiles.splits == 1 || tiles.jobs <= clusters)
            .min_by_key(nanoseconds)
            .expect("a matrix has columns")
    }
}

/// The kernels, and the room for the parts of a split matmul.
pub(crate) struct Fp8Matmul {
    kernels: Vec<Kernels>,
    clusters: usize,
    parts: Buffer,
}

impl Fp8Matmul {
    pub(crate) fn new(gpu: &Gpu, config: &KernelConfig) -> Result<Self> {
        let modules = TILE_TOKENS.map(|tokens| config.fp8_matmul(tokens));
        let clusters = gpu.multiprocessors / 2;
        let tiles = 2 * clusters;
        Ok(Self {
            kernels: modules.par_iter().map(|it| Kernels::load(gpu, it)).collect::<Result<_>>()?,
            clusters,
            parts: Buffer::zeroed(gpu, 4 * tiles * TILE * TILE_TOKENS[TILE_TOKENS.len() - 1])?,
        })
    }

    /// # Safety
    /// The stack must be in FP8, with a multiple of 16 rows. `inputs`, their `token_scales` and `out`
    /// must have this many `tokens`.
    pub(crate) unsafe fn multiply(
        &self,
        tokens: usize,
        [inputs, token_scales]: [Address; 2],
        stack: &Stack,
        finish: Finish,
        out: Address,
    ) -> Result<Option<Unsummed>> {
        let (rows, cols, matrix) = (stack.rows, stack.cols, stack.argument());
        let steps = cols.div_ceil(TILE);
        let Tiles { index, splits, .. } = Tiles::choose(tokens, rows, steps, finish, self.clusters);
        let (kernels, tile_tokens) = (&self.kernels[index], TILE_TOKENS[index]);

        let axis = |len, stride, in_box| Axis { len, stride, in_box };
        let (second, group) = if finish == Finish::Gate { (rows / 2, 8) } else { (8, 16) };
        let columns = axis(cols, 1, TILE);
        let by_eights = [
            columns,
            axis(8, cols, 8),
            axis(2, second * cols, 2),
            axis(rows / 16, group * cols, 8),
        ];
        let weights = tensor_map(matrix.codes, by_eights)?;
        let inputs = tensor_map(inputs, [columns, axis(tokens, cols, tile_tokens / 2)])?;
        let unsummed = (splits > 1).then_some(Unsummed {
            first: self.parts.address,
            splits,
            tokens,
            width: rows,
            out,
            out_stride: rows,
            add: finish == Finish::Add,
        });
        let (out, finish) = unsummed.map_or((out, finish), |it| (it.first, Finish::Store));
        let argument = Argument {
            row_scales: matrix.row_scales,
            token_scales,
            out,
            rows: rows as i32,
            tokens: tokens as i32,
            steps: steps as i32,
            splits: splits as i32,
            finish: finish as i32,
            padding: 0,
        };
        let stages = stages(kernels.gpu.target, tile_tokens);
        let grid = Grid {
            shared_bytes: stages * stage_bytes(tile_tokens) + handing_bytes(tile_tokens),
            ..Grid::new(2 * self.clusters, 1, 384)
        };
        // SAFETY: by the contract above, and split tiles are no more than `parts` has room for.
        unsafe { kernels.launch("fp8_matmul", grid, arguments![weights, inputs, argument])? };
        Ok(unsummed)
    }
}
