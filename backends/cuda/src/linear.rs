//! The choice of kernel for a linear operation with several tokens, whose inputs are in 16 bits.

use bytemuck::{Pod, Zeroable};
use terrace_model::{Format, Result};

use crate::blas::{Blas, Dimensions, Precision};
use crate::device::{Gpu, Target};
use crate::launch::{Grid, Kernels, arguments};
use crate::memory::{Address, Buffer};
use crate::packed_matmul::{Cut, PackedMatmul, STEP, TileShape};
use crate::parts::Unsummed;
use crate::stack::{MatrixArgument, Stack, is_quantized};

/// Up to this many tokens, `matmul.cu` streams weights faster than anything else.
const STREAMED_TOKENS: usize = 16;
/// Up to this many, reading quantized weights directly beats unpacking them for cuBLASLt.
pub(crate) const BATCHED_TOKENS: usize = 256;
/// The same on Hopper, where `packed_matmul.cu` reads them.
pub(crate) const PACKED_TOKENS: usize = 1024;
/// The rows and columns of a step of `batched.cu`.
pub(crate) const BATCHED_TILE: usize = 128;
/// The most parts into which it divides the columns.
const MAX_PARTS: usize = 8;

/// `Finish` in `common.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Finish {
    Store,
    Add,
    /// The one stack is all gates and then all ups.
    Gate,
}

/// Launches `finish.cu`.
///
/// # Safety
/// The sums of this stack, their `token_scales` and `out` must have this many `tokens`.
pub(crate) unsafe fn finish_sums(
    kernels: &Kernels,
    tokens: usize,
    [sums, token_scales]: [Address; 2],
    stack: &Stack,
    finish: Finish,
    out: Address,
) -> Result<()> {
    let quads = if finish == Finish::Gate { stack.rows / 8 } else { stack.rows / 4 };
    let grid = Grid::new(tokens, quads.div_ceil(256), 256);
    let (row_scales, quads, finish) = (stack.argument().row_scales, quads as i32, finish as i32);
    // SAFETY: by the contract above.
    unsafe {
        kernels.launch(
            "finish_sums",
            grid,
            arguments![sums, row_scales, token_scales, quads, finish, out],
        )
    }
}

/// `Linear` in `formats.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct LinearArgument {
    pub(crate) weights: MatrixArgument,
    pub(crate) inputs: Address,
    out: Address,
    pub(crate) tokens: i32,
    out_stride: i32,
    add: i32,
    padding: i32,
}

impl LinearArgument {
    pub(crate) fn new(
        weights: MatrixArgument,
        inputs: Address,
        tokens: usize,
        out: Address,
        out_stride: usize,
        add: bool,
    ) -> Self {
        let (tokens, out_stride, add) = (tokens as i32, out_stride as i32, add.into());
        Self { weights, inputs, out, tokens, out_stride, add, padding: 0 }
    }
}

/// The shared memory within which `batched.cu` takes a third stage. With more, a Hopper
/// multiprocessor would hold only one of its blocks.
pub(crate) fn batched_budget(target: Target) -> usize {
    target.shared_bytes.min(113 << 10)
}

/// What its stages take, each with a tile of weights and the padded inputs of `tokens`.
pub(crate) fn batched_shared_bytes(gpu: &Gpu, format: Format, tokens: usize) -> usize {
    let stage = BATCHED_TILE * format.bytes(BATCHED_TILE) + tokens * (2 * BATCHED_TILE + 16);
    stage * if 3 * stage <= batched_budget(gpu.target) { 3 } else { 2 }
}

/// Runs linear operations.
pub(crate) struct Multiplier {
    pub(crate) blas: Blas,
    pub(crate) packed: Option<PackedMatmul>,
    /// Holds one quantized stack at a time in 16 bits, for a large batch.
    unpacked: Buffer,
    /// Thread blocks of `batched.cu` that the GPU runs at once, and room for the sums of each.
    resident: usize,
    parts: Buffer,
}

impl Multiplier {
    /// `largest` is the number of weights in the largest quantized stack.
    pub(crate) fn new(
        gpu: &Gpu,
        dense: Format,
        largest: usize,
        packed: Option<PackedMatmul>,
    ) -> Result<Self> {
        let resident = 2 * gpu.multiprocessors;
        Ok(Self {
            resident,
            packed,
            parts: Buffer::zeroed(gpu, 4 * resident * BATCHED_TILE * 128)?,
            blas: Blas::new(gpu, dense)?,
            unpacked: Buffer::zeroed(gpu, dense.bytes(largest))?,
        })
    }

    /// Where inputs can go straight in the order of `packed_matmul.cu`, if that takes all these stacks.
    pub(crate) fn interleaved_inputs(&self, tokens: usize, stacks: &[Stack]) -> Option<&Buffer> {
        let takes = (STREAMED_TOKENS + 1..=PACKED_TOKENS).contains(&tokens)
            && stacks.iter().all(|it| is_quantized(it.format) && it.cols.is_multiple_of(STEP));
        let packed = self.packed.as_ref().filter(|it| takes && it.holds(tokens, stacks[0].cols))?;
        Some(&packed.interleaved)
    }

    /// Multiplies `tokens` rows of `inputs` with the stacks, whose sums go side by side. Those of the
    /// last may be left in parts.
    pub(crate) fn multiply(
        &self,
        kernels: &Kernels,
        tokens: usize,
        inputs: &Buffer,
        stacks: &[Stack],
        out: &Buffer,
        add: bool,
    ) -> Result<Option<Unsummed>> {
        let out_stride: usize = stacks.iter().map(|stack| stack.rows).sum();
        assert!(
            4 * tokens * out_stride <= out.bytes && 2 * tokens * stacks[0].cols <= inputs.bytes
        );
        let (inputs, mut out) = (inputs.address, out.address);
        let most_direct = if self.packed.is_some() { PACKED_TOKENS } else { BATCHED_TOKENS };
        let mut unsummed: Option<Unsummed> = None;
        for stack in stacks {
            let (rows, cols, precision) = (stack.rows, stack.cols, Precision::Dense);
            let size = Dimensions { tokens, rows, cols, out_stride, precision };
            let for_blas = match is_quantized(stack.format) {
                false if tokens > STREAMED_TOKENS => Some(stack.argument().codes),
                // A head is too large to unpack.
                true if tokens > most_direct && 2 * rows * cols <= self.unpacked.bytes => {
                    Some(self.unpack(kernels, stack)?)
                }
                _ => None,
            };
            // SAFETY: the sizes of the inputs and sums were checked above.
            unsafe {
                unsummed.take().map_or(Ok(()), |earlier| earlier.sum(kernels))?;
                match for_blas {
                    Some(weights) => self.blas.multiply(size, [weights, inputs], out, add)?,
                    None => {
                        let linear = LinearArgument::new(
                            stack.argument(),
                            inputs,
                            tokens,
                            out,
                            out_stride,
                            add,
                        );
                        unsummed = self.multiply_directly(kernels, stack, linear)?;
                    }
                }
            }
            out = out.at::<f32>(stack.rows);
        }
        Ok(unsummed)
    }

    fn unpack(&self, kernels: &Kernels, stack: &Stack) -> Result<Address> {
        let grid =
            Grid::new((stack.format.bytes(stack.rows * stack.cols) / 16).div_ceil(256), 1, 256);
        let name = format!("unpack_{}", stack.format.name());
        // SAFETY: the kernel takes these parameters, and the target has room.
        unsafe {
            kernels.launch(&name, grid, arguments![stack.argument(), self.unpacked.address])?
        };
        Ok(self.unpacked.address)
    }

    /// # Safety
    /// Its inputs and sums must be live matrices of its size.
    unsafe fn multiply_directly(
        &self,
        kernels: &Kernels,
        stack: &Stack,
        linear: LinearArgument,
    ) -> Result<Option<Unsummed>> {
        let (tokens, format) = (linear.tokens as usize, stack.format.name());
        let tile = tokens.next_power_of_two().clamp(8, 64);
        if tokens <= STREAMED_TOKENS {
            let grid = Grid::new(stack.rows.div_ceil(16), 1, 256);
            // SAFETY: by the contract above; the kernel keeps within its dimensions.
            unsafe {
                kernels.launch(&format!("matmul_{format}_{tile}"), grid, arguments![linear])?
            };
            return Ok(None);
        }
        let packed = self.packed.as_ref().filter(|it| it.holds(tokens, stack.cols));
        let (shape, resident) = match packed {
            None => (TileShape { rows: BATCHED_TILE, tokens: tile }, self.resident),
            Some(_) if tokens <= TileShape::SMALL.tokens => (TileShape::SMALL, self.resident / 2),
            Some(_) => (TileShape::LARGE, self.resident / 2),
        };
        let [groups, rows] = [tokens.div_ceil(shape.tokens), stack.rows.div_ceil(shape.rows)];
        let splits =
            (resident / (groups * rows)).clamp(1, MAX_PARTS.min(stack.cols.div_ceil(BATCHED_TILE)));
        let (out, out_stride) = (self.parts.address, stack.rows as i32);
        let first =
            if splits == 1 { linear } else { LinearArgument { out, out_stride, add: 0, ..linear } };
        // SAFETY: as above; and with several splits there are no more blocks than `parts` has room for.
        unsafe {
            if let Some(packed) = packed {
                packed.multiply(kernels, stack, first, Cut::Dense { shape, splits })?;
            } else {
                let shared_bytes = batched_shared_bytes(&kernels.gpu, stack.format, tile);
                let grid = Grid { blocks: [groups, rows, splits], threads: 128, shared_bytes };
                kernels.launch(&format!("batched_{format}_{tile}"), grid, arguments![first])?;
            }
        }
        Ok((splits > 1).then_some(Unsummed {
            first: out,
            splits,
            tokens,
            width: stack.rows,
            out: linear.out,
            out_stride: linear.out_stride as usize,
            add: linear.add != 0,
        }))
    }
}
