//! A weight matrix in host memory, in any format, and the plain way to read its values.

use std::borrow::Cow;

use half::{bf16, f16};

use crate::minifloat::{decode_e2m1, decode_e4m3};

/// Consecutive weights of a row that share one NVFP4 scale.
pub const NVFP4_BLOCK: usize = 16;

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
    /// Signed bytes, used for the output head.
    Int8,
    /// E2M1, the even weight in the low nibble, with an E4M3 scale for each block.
    Nvfp4,
}

impl Format {
    /// Its name on the command line and in reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
            Self::Fp8 => "fp8",
            Self::Int8 => "int8",
            Self::Nvfp4 => "nvfp4",
        }
    }

    /// The bytes that the codes of this many weights take, without scales.
    pub const fn bytes(self, weights: usize) -> usize {
        match self {
            Self::F32 => 4 * weights,
            Self::F16 | Self::Bf16 => 2 * weights,
            Self::Fp8 | Self::Int8 => weights,
            Self::Nvfp4 => weights / 2,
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

    /// `scales` has one entry for the whole matrix, or one for each row.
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
        let blocked = if format == Format::Nvfp4 { cols } else { 0 };
        assert!(blocked % NVFP4_BLOCK == 0 && block_scales.len() == rows * blocked / NVFP4_BLOCK);
        Self { rows, cols, format, codes, block_scales, scales }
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

    /// The block scales of one row.
    pub fn row_block_scales(&self, row: usize) -> &[u8] {
        let len = self.block_scales.len() / self.rows;
        &self.block_scales[row * len..][..len]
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
            Format::Nvfp4 => {
                let block_scales = self.row_block_scales(row);
                for (col, out) in out.iter_mut().enumerate() {
                    let code = codes[col / 2] >> (col % 2 * 4);
                    *out = decode_e2m1(code) * decode_e4m3(block_scales[col / NVFP4_BLOCK]) * scale;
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
}
