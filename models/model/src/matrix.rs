//! A weight matrix in host memory, in any format, and the plain way to read its values.

use std::borrow::Cow;

use half::{bf16, f16};

use crate::minifloat::{decode_e2m1, decode_e4m3, decode_e8m0};

/// Consecutive weights of a row that share one NVFP4 scale.
pub const NVFP4_BLOCK: usize = 16;
/// Consecutive weights of a row that share one MXFP4 scale.
pub const MXFP4_BLOCK: usize = 32;
/// The rows and columns that share one scale in [`Format::Fp8Blocks`].
pub const FP8_BLOCK: usize = 128;

/// How each weight is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// Brain floating point.
    Bf16,
    /// E4M3.
    Fp8,
    /// E4M3, with an `f32` scale for each square block. Blocks at the edges may be smaller.
    Fp8Blocks,
    /// Signed bytes, used for the output head.
    Int8,
    /// E2M1, the even weight in the low nibble, with an E4M3 scale for each block.
    Nvfp4,
    /// The same codes, with an E8M0 scale for each block.
    Mxfp4,
}

impl Format {
    /// Its name on the command line and in reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
            Self::Fp8 => "fp8",
            Self::Fp8Blocks => "fp8_blocks",
            Self::Int8 => "int8",
            Self::Nvfp4 => "nvfp4",
            Self::Mxfp4 => "mxfp4",
        }
    }

    /// The bytes that the codes of this many weights take, without scales.
    pub const fn bytes(self, weights: usize) -> usize {
        match self {
            Self::F32 => 4 * weights,
            Self::F16 | Self::Bf16 => 2 * weights,
            Self::Fp8 | Self::Fp8Blocks | Self::Int8 => weights,
            Self::Nvfp4 | Self::Mxfp4 => weights / 2,
        }
    }

    /// Whether it is not quantized.
    pub const fn is_plain(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::Bf16)
    }

    /// Whether its codes are E2M1.
    pub const fn is_fp4(self) -> bool {
        matches!(self, Self::Nvfp4 | Self::Mxfp4)
    }

    /// Whether it has scales for blocks.
    pub const fn has_blocks(self) -> bool {
        matches!(self, Self::Nvfp4 | Self::Mxfp4 | Self::Fp8Blocks)
    }

    /// What the columns of a matrix must be a multiple of.
    pub const fn column_unit(self) -> usize {
        match self {
            Self::Nvfp4 => NVFP4_BLOCK,
            Self::Mxfp4 => MXFP4_BLOCK,
            _ => 1,
        }
    }

    /// The bytes that the block scales of a matrix take.
    pub(crate) const fn block_scale_bytes(self, rows: usize, cols: usize) -> usize {
        match self {
            Self::Nvfp4 | Self::Mxfp4 => rows * (cols / self.column_unit()),
            Self::Fp8Blocks => 4 * rows.div_ceil(FP8_BLOCK) * cols.div_ceil(FP8_BLOCK),
            _ => 0,
        }
    }
}

/// One row for each output, one column for each input. A weight is its code's value, times its
/// block's scale if it has one, times its row's scale.
#[derive(Clone, Debug)]
pub struct Matrix<'a> {
    rows: usize,
    cols: usize,
    format: Format,
    codes: Cow<'a, [u8]>,
    block_scales: Vec<u8>,
    scales: Vec<f32>,
}

impl<'a> Matrix<'a> {
    /// A matrix with no scales. `codes` is row-major and little-endian.
    pub fn plain(
        rows: usize,
        cols: usize,
        format: Format,
        codes: impl Into<Cow<'a, [u8]>>,
    ) -> Self {
        Self::scaled(rows, cols, format, codes, Vec::new(), vec![1.0])
    }

    /// `block_scales` is row-major and little-endian too. `scales` has one entry for the whole
    /// matrix, or one for each row.
    ///
    /// # Panics
    /// If the lengths do not fit the shape and format.
    pub fn scaled(
        rows: usize,
        cols: usize,
        format: Format,
        codes: impl Into<Cow<'a, [u8]>>,
        block_scales: Vec<u8>,
        scales: Vec<f32>,
    ) -> Self {
        let codes = codes.into();
        assert_eq!(codes.len(), rows * format.bytes(cols));
        assert!(scales.len() == 1 || scales.len() == rows);
        assert!(cols.is_multiple_of(format.column_unit()));
        assert_eq!(block_scales.len(), format.block_scale_bytes(rows, cols));
        Self { rows, cols, format, codes, block_scales, scales }
    }

    /// Its rows, as this many matrices of equal height.
    ///
    /// # Panics
    /// If a block of scales would lie in two of them.
    pub(crate) fn split(&self, parts: usize) -> Vec<Matrix<'_>> {
        fn share<T>(all: &[T], part: usize, parts: usize) -> &[T] {
            &all[part * (all.len() / parts)..][..all.len() / parts]
        }
        let part = |part| {
            let scales = if self.scales.len() == 1 {
                &self.scales
            } else {
                share(&self.scales, part, parts)
            };
            let (codes, blocks) =
                (share(&self.codes, part, parts), share(&self.block_scales, part, parts));
            Matrix::scaled(
                self.rows / parts,
                self.cols,
                self.format,
                codes,
                blocks.into(),
                scales.into(),
            )
        };
        (0..parts).map(part).collect()
    }

    /// The reverse, for matrices that have a scale for each row, or all the same one.
    pub(crate) fn join(parts: &[Matrix]) -> Matrix<'static> {
        let Matrix { rows, cols, format, ref scales, .. } = parts[0];
        let codes: Vec<u8> = parts.iter().flat_map(|part| part.codes()).copied().collect();
        let blocks = parts.iter().flat_map(|part| &part.block_scales).copied().collect();
        let scales = match scales.len() == rows {
            true => parts.iter().flat_map(|part| &part.scales).copied().collect(),
            false => scales.clone(),
        };
        Matrix::scaled(parts.len() * rows, cols, format, codes, blocks, scales)
    }

    /// These of its rows. Its blocks, if it has any, must lie within rows.
    pub(crate) fn select_rows(&self, rows: &[usize]) -> Matrix<'static> {
        let gather = |of: fn(&Self, usize) -> &[u8]| {
            rows.iter().map(|&row| of(self, row)).collect::<Vec<_>>().concat()
        };
        let scales = match self.scales.len() {
            1 => self.scales.clone(),
            _ => rows.iter().map(|&row| self.scales[row]).collect(),
        };
        let (codes, blocks) = (gather(Self::row_codes), gather(Self::row_block_scales));
        Matrix::scaled(rows.len(), self.cols, self.format, codes, blocks, scales)
    }

    /// Outputs.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// Inputs.
    pub fn cols(&self) -> usize {
        self.cols
    }

    /// How the weights are stored.
    pub fn format(&self) -> Format {
        self.format
    }

    /// Its size with all scales.
    pub fn bytes(&self) -> usize {
        self.codes.len() + self.block_scales.len() + size_of_val(&self.scales[..])
    }

    /// The codes of all rows.
    pub fn codes(&self) -> &[u8] {
        &self.codes
    }

    /// The block scales of all rows; empty unless the format has them.
    pub fn block_scales(&self) -> &[u8] {
        &self.block_scales
    }

    /// The codes of one row.
    pub fn row_codes(&self, row: usize) -> &[u8] {
        let len = self.format.bytes(self.cols);
        &self.codes[row * len..][..len]
    }

    /// The block scales of one row of an FP4 matrix.
    pub fn row_block_scales(&self, row: usize) -> &[u8] {
        let len = self.block_scales.len() / self.rows;
        &self.block_scales[row * len..][..len]
    }

    /// The scale of the block that holds a weight, or 1 if the format has no blocks.
    pub fn block_scale(&self, row: usize, col: usize) -> f32 {
        match self.format {
            Format::Nvfp4 => decode_e4m3(self.row_block_scales(row)[col / NVFP4_BLOCK]),
            Format::Mxfp4 => decode_e8m0(self.row_block_scales(row)[col / MXFP4_BLOCK]),
            Format::Fp8Blocks => {
                let block = row / FP8_BLOCK * self.cols.div_ceil(FP8_BLOCK) + col / FP8_BLOCK;
                f32::from_le_bytes(self.block_scales.as_chunks().0[block])
            }
            _ => 1.0,
        }
    }

    /// One scale for the whole matrix, or one for each row.
    pub(crate) fn scales(&self) -> &[f32] {
        &self.scales
    }

    /// The scale of one row.
    pub fn row_scale(&self, row: usize) -> f32 {
        self.scales[row % self.scales.len()]
    }

    /// Writes the values of one row. Every kernel is tested against this.
    pub fn read_row(&self, row: usize, out: &mut [f32]) {
        fn fill<const N: usize>(out: &mut [f32], codes: &[u8], value: impl Fn([u8; N]) -> f32) {
            out.iter_mut().zip(codes.as_chunks().0).for_each(|(out, &code)| *out = value(code));
        }
        assert_eq!(out.len(), self.cols);
        let (codes, scale) = (self.row_codes(row), self.row_scale(row));
        match self.format {
            Format::F32 => fill(out, codes, |code| f32::from_le_bytes(code) * scale),
            Format::F16 => fill(out, codes, |code| f16::from_le_bytes(code).to_f32() * scale),
            Format::Bf16 => fill(out, codes, |code| {
                f32::from_bits(u32::from(bf16::from_le_bytes(code).to_bits()) << 16) * scale
            }),
            Format::Fp8 => fill(out, codes, |[code]| decode_e4m3(code) * scale),
            Format::Int8 => fill(out, codes, |[code]| f32::from(code.cast_signed()) * scale),
            Format::Fp8Blocks => {
                for (block, out) in out.chunks_mut(FP8_BLOCK).enumerate() {
                    let col = block * FP8_BLOCK;
                    let block_scale = self.block_scale(row, col);
                    fill(out, &codes[col..], |[code]| decode_e4m3(code) * block_scale * scale);
                }
            }
            Format::Nvfp4 | Format::Mxfp4 => {
                for (col, out) in out.iter_mut().enumerate() {
                    let code = codes[col / 2] >> (col % 2 * 4);
                    *out = decode_e2m1(code) * self.block_scale(row, col) * scale;
                }
            }
        }
    }

    /// All values, row after row.
    pub fn values(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.rows * self.cols];
        values.chunks_mut(self.cols).enumerate().for_each(|(row, out)| self.read_row(row, out));
        values
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_nvfp4_byte_reads_as_in_the_published_layout() {
        let codes = vec![0x72, 0xf9, 0, 0, 0, 0, 0, 0];
        let matrix = Matrix::scaled(1, 16, Format::Nvfp4, codes, vec![0x40], vec![0.25]);
        assert_eq!(matrix.values()[..4], [0.5, 3.0, -0.25, -3.0]);
    }

    #[test]
    fn an_mxfp4_scale_is_a_power_of_two_around_127() {
        let matrix =
            Matrix::scaled(1, 64, Format::Mxfp4, vec![0x72; 32], vec![128, 124], vec![1.0]);
        assert_eq!(matrix.values()[30..34], [2.0, 12.0, 0.125, 0.75]);
    }
}
