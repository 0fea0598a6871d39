//! The choice of kernel for a linear operation with several tokens.

use bytemuck::{Pod, Zeroable};
use terrace_model::{Format, Result};

use crate::blas::{Blas, Dimensions, Operands, Precision};
use crate::device::{Gpu, Target};
use crate::launch::{Grid, Kernels, arguments};
use crate::memory::{Address, Buffer};
use crate::stack::{MatrixArgument, Stack, is_quantized};

/// Up to this many tokens, `matmul.cu` streams weights faster than anything else.
const STREAMED_TOKENS: usize = 16;
/// Up to this many, reading quantized weights directly beats unpacking them for cuBLASLt.
const BATCHED_TOKENS: usize = 256;
/// The rows and columns of a step of `batched.cu`.
pub(crate) const BATCHED_TILE: usize = 128;
/// The most parts into which it divides the columns.
const MAX_PARTS: usize = 8;

/// `Linear` in `matmul.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct LinearArgument {
    weights: MatrixArgument,
    inputs: Address,
    out: Address,
    tokens: i32,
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
    /// Holds one quantized stack at a time in 16 bits, for a large batch.
    unpacked: Buffer,
    /// Thread blocks of `batched.cu` that the GPU runs at once, and room for the sums of each.
    resident: usize,
    parts: Buffer,
}

impl Multiplier {
    /// `largest` is the number of weights in the largest quantized stack.
    pub(crate) fn new(gpu: &Gpu, dense: Format, largest: usize) -> Result<Self> {
        let resident = 2 * gpu.multiprocessors;
        Ok(Self {
            resident,
            parts: Buffer::zeroed(gpu, 4 * resident * BATCHED_TILE * 64)?,
            blas: Blas::new(gpu, dense)?,
            unpacked: Buffer::zeroed(gpu, dense.bytes(largest))?,
        })
    }

    /// Multiplies `tokens` rows of `inputs` with the stacks, whose sums go side by side.
    pub(crate) fn multiply(
        &self,
        kernels: &Kernels,
        tokens: usize,
        inputs: &Buffer,
        stacks: &[Stack],
        out: &Buffer,
        add: bool,
    ) -> Result<()> {
        let out_stride: usize = stacks.iter().map(|stack| stack.rows).sum();
        assert!(
            4 * tokens * out_stride <= out.bytes && 2 * tokens * stacks[0].cols <= inputs.bytes
        );
        let (inputs, mut out) = (inputs.address, out.address);
        for stack in stacks {
            let (rows, cols, precision) = (stack.rows, stack.cols, Precision::Dense);
            let size = Dimensions { tokens, rows, cols, out_stride, precision };
            let for_blas = match is_quantized(stack.format) {
                false if tokens > STREAMED_TOKENS => Some(stack.argument().codes),
                true if tokens > BATCHED_TOKENS => Some(self.unpack(kernels, stack)?),
                _ => None,
            };
            // SAFETY: the sizes of the inputs and sums were checked above.
            unsafe {
                match for_blas {
                    Some(weights) => self.blas.multiply(
                        size,
                        Operands { weights, inputs, scales: None },
                        out,
                        add,
                    )?,
                    None => {
                        let linear = LinearArgument::new(
                            stack.argument(),
                            inputs,
                            tokens,
                            out,
                            out_stride,
                            add,
                        );
                        self.multiply_directly(kernels, stack, linear)?;
                    }
                }
            }
            out = out.at::<f32>(stack.rows);
        }
        Ok(())
    }

    fn unpack(&self, kernels: &Kernels, stack: &Stack) -> Result<Address> {
        assert!(2 * stack.rows * stack.cols <= self.unpacked.bytes);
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
    ) -> Result<()> {
        let (tokens, format) = (linear.tokens as usize, stack.format.name());
        let tile = tokens.next_power_of_two().clamp(8, 64);
        if tokens <= STREAMED_TOKENS {
            let grid = Grid::new(stack.rows.div_ceil(16), 1, 256);
            // SAFETY: by the contract above; the kernel keeps within its dimensions.
            return unsafe {
                kernels.launch(&format!("matmul_{format}_{tile}"), grid, arguments![linear])
            };
        }
        let [groups, rows] = [tokens.div_ceil(tile), stack.rows.div_ceil(BATCHED_TILE)];
        let parts = (self.resident / (groups * rows))
            .clamp(1, MAX_PARTS.min(stack.cols.div_ceil(BATCHED_TILE)));
        let shared_bytes = batched_shared_bytes(&kernels.gpu, stack.format, tile);
        let grid = Grid { blocks: [groups, rows, parts], threads: 128, shared_bytes };
        let name = format!("batched_{format}_{tile}");
        let partial = LinearArgument {
            out: self.parts.address,
            out_stride: stack.rows as i32,
            add: 0,
            ..linear
        };
        // SAFETY: as above; and with several parts there are no more blocks than `parts` has room for.
        unsafe {
            if parts == 1 {
                return kernels.launch(&name, grid, arguments![linear]);
            }
            kernels.launch(&name, grid, arguments![partial])?;
            let grid = Grid::new(stack.rows.div_ceil(256), tokens, 256);
            kernels.launch("sum_parts", grid, arguments![linear, self.parts.address, parts as i32])
        }
    }
}
