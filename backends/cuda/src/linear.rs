//! Weight matrices in device memory, and the choice of kernel for a product with them.

use std::borrow::Cow;

use bytemuck::{Pod, Zeroable};
use rayon::prelude::*;
use terrace_model::{Format, Matrix, Result};

use crate::blas::{Blas, Dimensions};
use crate::device::Gpu;
use crate::launch::{Grid, Kernels, arguments};
use crate::memory::{Address, Buffer};

/// Up to this many tokens, `matmul.cu` streams weights faster than anything else.
const STREAMED_TOKENS: usize = 16;
/// Up to this many, reading quantized weights directly beats unpacking them for cuBLASLt.
const BATCHED_TOKENS: usize = 256;
/// The rows and columns of a step of `batched.cu`.
const BATCHED_TILE: usize = 128;
/// The most parts into which it divides the columns.
const MAX_PARTS: usize = 8;

/// `Matrix` in `formats.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct MatrixArgument {
    codes: Address,
    block_scales: Address,
    row_scales: Address,
    rows: i32,
    cols: i32,
}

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

/// Consecutive matrices of one format, stacked. Each row keeps its own scale.
pub(crate) struct Stack {
    pub(crate) format: Format,
    pub(crate) rows: usize,
    pub(crate) cols: usize,
    codes: Buffer,
    block_scales: Buffer,
    row_scales: Buffer,
}

impl Stack {
    /// Uploads `parts`. Unquantized ones are held as `dense`.
    pub(crate) fn upload_all(gpu: &Gpu, parts: &[Matrix], dense: Format) -> Result<Vec<Self>> {
        let held = |part| -> Cow<Matrix> {
            match Matrix::format(part) {
                format @ (Format::F32 | Format::F16 | Format::Bf16) if format != dense => {
                    Cow::Owned(part.convert(dense))
                }
                _ => Cow::Borrowed(part),
            }
        };
        let parts: Vec<_> = parts.iter().map(held).collect();
        parts.chunk_by(|a, b| a.format() == b.format()).map(|run| Self::upload(gpu, run)).collect()
    }

    fn upload(gpu: &Gpu, parts: &[Cow<Matrix>]) -> Result<Self> {
        let format = parts[0].format();
        let (shortfall, codes): (f32, Vec<Cow<[u8]>>) = match format {
            Format::Nvfp4 => {
                (256.0, parts.iter().map(|part| reorder_nibbles(part.codes()).into()).collect())
            }
            _ => (1.0, parts.iter().map(|part| part.codes().into()).collect()),
        };
        let row_scales: Vec<f32> = parts
            .iter()
            .flat_map(|part| (0..part.rows()).map(|row| part.row_scale(row) * shortfall))
            .collect();
        Ok(Self {
            format,
            rows: row_scales.len(),
            cols: parts[0].cols(),
            codes: Buffer::holding(gpu, &codes.iter().map(|codes| &codes[..]).collect::<Vec<_>>())?,
            block_scales: Buffer::holding(
                gpu,
                &parts.iter().map(|part| part.block_scales()).collect::<Vec<_>>(),
            )?,
            row_scales: Buffer::holding(gpu, &[&row_scales])?,
        })
    }

    pub(crate) fn bytes(&self) -> usize {
        self.codes.bytes + self.block_scales.bytes + self.row_scales.bytes
    }

    pub(crate) fn argument(&self) -> MatrixArgument {
        MatrixArgument {
            codes: self.codes.address,
            block_scales: self.block_scales.address,
            row_scales: self.row_scales.address,
            rows: self.rows as i32,
            cols: self.cols as i32,
        }
    }
}

/// Puts the even weights of each word in its low half and the odd ones in its high half.
fn reorder_nibbles(codes: &[u8]) -> Vec<u8> {
    let mut reordered = codes.to_vec();
    reordered.par_chunks_mut(1 << 16).for_each(|chunk| {
        for bytes in chunk.as_chunks_mut().0 {
            let [a, b, c, d] = *bytes;
            *bytes = [a & 15 | b << 4, c & 15 | d << 4, a >> 4 | b & 0xf0, c >> 4 | d & 0xf0];
        }
    });
    reordered
}

/// Runs products.
pub(crate) struct Multiplier {
    blas: Blas,
    /// Holds one FP8 or NVFP4 stack at a time in 16 bits, for a large batch.
    unpacked: Buffer,
    /// Thread blocks of `batched.cu` that the GPU runs at once, and room for the sums of each.
    resident: usize,
    parts: Buffer,
}

impl Multiplier {
    /// `largest` is the number of weights in the largest FP8 or NVFP4 stack.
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
            let size = Dimensions { tokens, rows: stack.rows, cols: stack.cols, out_stride };
            let for_blas = match stack.format {
                Format::Bf16 | Format::F16 if tokens > STREAMED_TOKENS => Some(stack.codes.address),
                Format::Fp8 | Format::Nvfp4 if tokens > BATCHED_TOKENS => {
                    Some(self.unpack(kernels, stack)?)
                }
                _ => None,
            };
            // SAFETY: the sizes of the inputs and sums were checked above.
            unsafe {
                match for_blas {
                    Some(weights) => self.blas.multiply(size, weights, inputs, out, add)?,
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
        let grid = Grid::new((stack.codes.bytes / 16).div_ceil(256), 1, 256);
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
