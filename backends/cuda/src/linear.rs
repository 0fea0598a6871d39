//! Weight matrices in device memory, and the choice of kernel for a product with them.

use std::borrow::Cow;

use bytemuck::{Pod, Zeroable};
use rayon::prelude::*;
use terrace_model::{Format, Matrix, Result};

use crate::blas::{Blas, Dimensions};
use crate::device::Gpu;
use crate::launch::{Grid, Kernels, arguments};
use crate::memory::{Address, Buffer};

/// Up to this many tokens, our kernel streams 16-bit weights faster than cuBLASLt does.
const DENSE_DIRECT_TOKENS: usize = 16;
/// Up to this many, reading quantized weights directly beats unpacking them for cuBLASLt.
const QUANTIZED_DIRECT_TOKENS: usize = 128;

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
}

impl Multiplier {
    /// `largest` is the number of weights in the largest FP8 or NVFP4 stack.
    pub(crate) fn new(gpu: &Gpu, dense: Format, largest: usize) -> Result<Self> {
        Ok(Self {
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
                Format::Bf16 | Format::F16 if tokens > DENSE_DIRECT_TOKENS => {
                    Some(stack.codes.address)
                }
                Format::Fp8 | Format::Nvfp4 if tokens > QUANTIZED_DIRECT_TOKENS => {
                    Some(self.unpack(kernels, stack)?)
                }
                _ => None,
            };
            // SAFETY: the sizes of the inputs and sums were checked above.
            unsafe {
                match for_blas {
                    Some(weights) => self.blas.multiply(size, weights, inputs, out, add)?,
                    None => multiply_directly(kernels, size, stack, inputs, out, add)?,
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
}

/// # Safety
/// `inputs` and `out` must be live matrices of this size.
unsafe fn multiply_directly(
    kernels: &Kernels,
    size: Dimensions,
    stack: &Stack,
    inputs: Address,
    out: Address,
    add: bool,
) -> Result<()> {
    // The tile sizes of `MATMULS` in `matmul.cu`.
    let tokens = size.tokens.next_power_of_two().clamp(8, 64);
    let rows = if tokens <= 16 { 16 } else { 32 };
    let product = ProductArgument {
        weights: stack.argument(),
        inputs,
        out,
        tokens: size.tokens as i32,
        out_stride: size.out_stride as i32,
        add: add.into(),
        padding: 0,
    };
    let grid = Grid::new(size.tokens.div_ceil(tokens), size.rows.div_ceil(rows), 256);
    // SAFETY: by the contract above; the kernel keeps within the product's dimensions.
    unsafe {
        kernels.launch(
            &format!("matmul_{}_{tokens}", stack.format.name()),
            grid,
            arguments![product],
        )
    }
}
