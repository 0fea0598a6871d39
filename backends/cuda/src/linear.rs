//! The choice of kernel for a product with several tokens.

use bytemuck::{Pod, Zeroable};
use terrace_model::{Format, Result};

use crate::blas::{Blas, Dimensions, Operands, Precision};
use crate::device::Gpu;
use crate::launch::{Grid, Kernels, arguments};
use crate::memory::{Address, Buffer};
use crate::stack::{MatrixArgument, Stack, is_quantized};

/// Up to this many tokens, `matmul.cu` streams weights faster than anything else.
const STREAMED_TOKENS: usize = 16;
/// Up to this many, reading quantized weights directly beats unpacking them for cuBLASLt.
const BATCHED_TOKENS: usize = 256;
/// The rows and columns of a step of `batched.cu`.
const BATCHED_TILE: usize = 128;
/// The most parts into which it divides the columns.
const MAX_PARTS: usize = 8;

/// `Product` in `matmul.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ProductArgument {
    weights: MatrixArgument,
    inputs: Address,
    out: Address,
    tokens: i32,
    out_stride: i32,
    add: i32,
    padding: i32,
}

/// Runs products.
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
                        let (tokens, out_stride, add) =
                            (tokens as i32, out_stride as i32, add.into());
                        let weights = stack.argument();
                        let product = ProductArgument {
                            weights,
                            inputs,
                            out,
                            tokens,
                            out_stride,
                            add,
                            padding: 0,
                        };
                        self.multiply_directly(kernels, stack, product)?;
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
    /// The product's inputs and sums must be live matrices of its size.
    unsafe fn multiply_directly(
        &self,
        kernels: &Kernels,
        stack: &Stack,
        product: ProductArgument,
    ) -> Result<()> {
        let (tokens, format) = (product.tokens as usize, stack.format.name());
        let tile = tokens.next_power_of_two().clamp(8, 64);
        if tokens <= STREAMED_TOKENS {
            let grid = Grid::new(stack.rows.div_ceil(16), 1, 256);
            // SAFETY: by the contract above; the kernel keeps within the product's dimensions.
            return unsafe {
                kernels.launch(&format!("matmul_{format}_{tile}"), grid, arguments![product])
            };
        }
        let [groups, rows] = [tokens.div_ceil(tile), stack.rows.div_ceil(BATCHED_TILE)];
        let parts = (self.resident / (groups * rows))
            .clamp(1, MAX_PARTS.min(stack.cols.div_ceil(BATCHED_TILE)));
        // Three stages, each of a tile of weights and of padded inputs.
        let shared_bytes =
            3 * (BATCHED_TILE * stack.format.bytes(BATCHED_TILE) + tile * (2 * BATCHED_TILE + 16));
        let grid = Grid { blocks: [groups, rows, parts], threads: 128, shared_bytes };
        let name = format!("batched_{format}_{tile}");
        let partial = ProductArgument {
            out: self.parts.address,
            out_stride: stack.rows as i32,
            add: 0,
            ..product
        };
        // SAFETY: as above; and with several parts there are no more blocks than `parts` has room for.
        unsafe {
            if parts == 1 {
                return kernels.launch(&name, grid, arguments![product]);
            }
            kernels.launch(&name, grid, arguments![partial])?;
            let grid = Grid::new(stack.rows.div_ceil(256), tokens, 256);
            kernels.launch("sum_parts", grid, arguments![product, self.parts.address, parts as i32])
        }
    }
}
