//! Weight matrices in device memory, in the form that `formats.cu` reads.

use std::borrow::Cow;

use bytemuck::{Pod, Zeroable};
use half::bf16;
use rayon::prelude::*;
use terrace_model::{Format, Matrix, Result};

use crate::device::Gpu;
use crate::memory::{Address, Buffer};

/// `Matrix` in `formats.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct MatrixArgument {
    pub(crate) codes: Address,
    block_scales: Address,
    pub(crate) row_scales: Address,
    pub(crate) rows: i32,
    pub(crate) cols: i32,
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
                format if !is_quantized(format) && format != dense => {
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
        let codes: Vec<Cow<[u8]>> = match format {
            Format::Nvfp4 | Format::Mxfp4 => {
                parts.iter().map(|part| scatter_bits(part.codes()).into()).collect()
            }
            _ => parts.iter().map(|part| part.codes().into()).collect(),
        };
        // The block scales and the row scales of each run of rows.
        let scales: Vec<(Vec<u8>, Vec<f32>)> = parts
            .par_iter()
            .flat_map(|part| (0..part.rows()).into_par_iter().map(move |row| (part, row)))
            .fold(Default::default, |(mut blocks, mut rows): (_, Vec<_>), (part, row)| {
                rows.push(put_scales(part, row, &mut blocks));
                (blocks, rows)
            })
            .collect();
        let (block_scales, row_scales): (Vec<_>, Vec<_>) = scales.into_iter().unzip();
        let (block_scales, row_scales) = (block_scales.concat(), row_scales.concat());
        Ok(Self {
            format,
            rows: row_scales.len(),
            cols: parts[0].cols(),
            codes: Buffer::holding(gpu, &codes.iter().map(|codes| &codes[..]).collect::<Vec<_>>())?,
            block_scales: Buffer::holding(gpu, &[&block_scales])?,
            row_scales: Buffer::holding(gpu, &[&row_scales])?,
        })
    }

    pub(crate) fn bytes(&self) -> usize {
        self.codes.bytes + self.block_scales.bytes + self.row_scales.bytes
    }

    /// The first of its matrices, which are `count` and of one size, and the bytes of block scales
    /// that each has.
    pub(crate) fn first_of(&self, count: usize) -> (MatrixArgument, u64) {
        let first = MatrixArgument { rows: (self.rows / count) as i32, ..self.argument() };
        (first, (self.block_scales.bytes / count) as u64)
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

pub(crate) fn is_quantized(format: Format) -> bool {
    !matches!(format, Format::F32 | Format::F16 | Format::Bf16)
}

/// Appends the block scales of a row, and returns the row's scale with whatever unpacking is short by.
fn put_scales(matrix: &Matrix, row: usize, out: &mut Vec<u8>) -> f32 {
    // Each block's scale as a share of the largest, times a power of two, in bf16.
    let shares = |block: usize, power: i32| {
        let scales = (0..matrix.cols()).step_by(block).map(|col| matrix.block_scale(row, col));
        let peak = scales.clone().fold(f32::MIN_POSITIVE, |peak, scale| peak.max(scale.abs()));
        let share = move |scale: f32| bf16::from_f32(scale / peak * 2_f32.powi(power)).to_bits();
        (peak, scales.map(share))
    };
    let shortfall = match matrix.format() {
        Format::Nvfp4 => {
            out.extend(matrix.row_block_scales(row));
            256.0
        }
        Format::Mxfp4 => {
            let (peak, shares) = shares(32, 118);
            out.extend(shares.map(|bits| (bits >> 7) as u8));
            256.0 * peak
        }
        Format::Fp8Blocks => {
            let (peak, shares) = shares(128, 120);
            out.extend(shares.flat_map(u16::to_le_bytes));
            peak
        }
        _ => 1.0,
    };
    matrix.row_scale(row) * shortfall
}

/// Moves the bits of each eight weights to where `e2m1_pairs` in `formats.cu` takes them from.
fn scatter_bits(codes: &[u8]) -> Vec<u8> {
    /// For each pair, where its magnitudes and its signs go.
    const PLACES: [(u32, u32); 4] = [(6, 15), (3, 12), (0, 14), (9, 13)];
    let mut scattered = codes.to_vec();
    scattered.par_chunks_mut(1 << 16).for_each(|chunk| {
        for bytes in chunk.as_chunks_mut::<4>().0 {
            let word = bytes.iter().zip(PLACES).fold(0, |word, (&byte, (magnitude, sign))| {
                let pair = u32::from(byte & 15) | u32::from(byte >> 4) << 16;
                word | (pair & 0x7_0007) << magnitude | (pair >> 3 & 0x1_0001) << sign
            });
            *bytes = word.to_le_bytes();
        }
    });
    scattered
}
