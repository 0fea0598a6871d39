//! Converts a matrix to another format, a row at a time on all cores.

use std::ops::RangeInclusive;

use half::{bf16, f16};
use rayon::prelude::*;

use crate::minifloat::{
    E2M1, E4M3_MAX, E4M3_MAX_CODE, decode_e4m3, encode_e2m1, encode_e4m3, round_e2m1,
};
use crate::{Format, Matrix, NVFP4_BLOCK};

/// The scales tried for an NVFP4 block, in E4M3 steps from the one that maps its largest weight
/// to 6. Smaller ones clip that weight; those around +5 map it to 4, where the grid is finer.
const SCALE_SEARCH: RangeInclusive<i16> = -2..=6;

impl Matrix<'_> {
    /// The nearest matrix in `format`. FP8 and INT8 get a scale for each row, and NVFP4 one for
    /// the matrix and one for each block.
    ///
    /// # Panics
    /// If the format is NVFP4 and the columns are not a multiple of [`NVFP4_BLOCK`].
    pub fn convert(&self, format: Format) -> Matrix<'static> {
        let (rows, cols) = (self.rows(), self.cols());
        let mut codes = vec![0; rows * format.bytes(cols)];
        let code_rows = codes.par_chunks_mut(format.bytes(cols));
        let (mut block_scales, mut scales) = (Vec::new(), vec![1.0]);
        match format {
            Format::F32 => {
                drop(self.map_rows(code_rows, |row, out| put(row, out, f32::to_le_bytes)))
            }
            Format::F16 => drop(self.map_rows(code_rows, |row, out| {
                put(row, out, |value| f16::from_f32(value).to_le_bytes())
            })),
            Format::Bf16 => drop(self.map_rows(code_rows, |row, out| {
                put(row, out, |value| bf16::from_f32(value).to_le_bytes())
            })),
            Format::Fp8 => {
                scales = self
                    .map_rows(code_rows, |row, out| put_scaled(row, out, E4M3_MAX, encode_e4m3));
            }
            Format::Int8 => {
                let encode = |value: f32| (value.round_ties_even() as i8).cast_unsigned();
                scales = self.map_rows(code_rows, |row, out| put_scaled(row, out, 127.0, encode));
            }
            Format::Nvfp4 => {
                let peaks = self.map_rows((0..rows).into_par_iter(), |row, _| peak(row));
                let scale = scale_for(peak(&peaks), E2M1[7] * E4M3_MAX);
                scales = vec![scale];
                block_scales = vec![0; rows * cols / NVFP4_BLOCK];
                let outputs = code_rows.zip(block_scales.par_chunks_mut(cols / NVFP4_BLOCK));
                self.map_rows(outputs, |row, (codes, block_scales)| {
                    let blocks = row.as_chunks().0.iter().zip(codes.as_chunks_mut().0);
                    for ((block, codes), block_scale) in blocks.zip(block_scales) {
                        *block_scale = put_nvfp4(block.map(|value| value / scale), codes);
                    }
                });
            }
        }
        Matrix::scaled(rows, cols, format, codes, block_scales, scales)
    }

    fn map_rows<O: Send, R: Send>(
        &self,
        outputs: impl IndexedParallelIterator<Item = O>,
        convert: impl Fn(&[f32], O) -> R + Sync,
    ) -> Vec<R> {
        let each = |values: &mut Vec<f32>, (row, output)| {
            self.read_row(row, values);
            convert(values, output)
        };
        outputs.enumerate().with_min_len(16).map_init(|| vec![0.0; self.cols()], each).collect()
    }
}

/// The largest magnitude. Comparing bits, unlike comparing floats, vectorizes.
fn peak(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().map(|value| value.abs().to_bits()).fold(0, u32::max))
}

fn scale_for(peak: f32, largest_code: f32) -> f32 {
    (peak / largest_code).max(f32::MIN_POSITIVE)
}

fn put<const N: usize>(row: &[f32], out: &mut [u8], encode: impl Fn(f32) -> [u8; N]) {
    out.as_chunks_mut().0.iter_mut().zip(row).for_each(|(out, &value)| *out = encode(value));
}

fn put_scaled(row: &[f32], out: &mut [u8], largest_code: f32, encode: impl Fn(f32) -> u8) -> f32 {
    let scale = scale_for(peak(row), largest_code);
    put(row, out, |value| [encode(value / scale)]);
    scale
}

/// Writes a block under the scale that leaves the least squared error, and returns that scale.
fn put_nvfp4(block: [f32; NVFP4_BLOCK], out: &mut [u8; NVFP4_BLOCK / 2]) -> u8 {
    let magnitudes = block.map(f32::abs);
    let nominal = i16::from(encode_e4m3(peak(&block) / E2M1[7]));
    let mut best = (f32::INFINITY, 1);
    for step in SCALE_SEARCH {
        let code = (nominal + step).clamp(1, E4M3_MAX_CODE.into()) as u8;
        let error = squared_error(&magnitudes, decode_e4m3(code));
        best = if error < best.0 { (error, code) } else { best };
    }
    let inverse = decode_e4m3(best.1).recip();
    let codes = block.map(|value| encode_e2m1(value * inverse));
    *out = std::array::from_fn(|pair| codes[2 * pair] | codes[2 * pair + 1] << 4);
    best.1
}

fn squared_error(magnitudes: &[f32; NVFP4_BLOCK], scale: f32) -> f32 {
    /// Out of line, and apart from the sum, this vectorizes.
    #[inline(never)]
    fn each(magnitudes: &[f32; NVFP4_BLOCK], scale: f32, out: &mut [f32; NVFP4_BLOCK]) {
        let inverse = scale.recip();
        for (out, magnitude) in out.iter_mut().zip(magnitudes) {
            *out = (round_e2m1(magnitude * inverse) * scale - magnitude).powi(2);
        }
    }
    let mut squares = [0.0; NVFP4_BLOCK];
    each(magnitudes, scale, &mut squares);
    let sums: [f32; 4] =
        std::array::from_fn(|i| (squares[i] + squares[i + 4]) + (squares[i + 8] + squares[i + 12]));
    (sums[0] + sums[2]) + (sums[1] + sums[3])
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn matrix(rows: usize, values: &[f32]) -> Matrix<'_> {
        Matrix::plain(rows, values.len() / rows, Format::F32, bytemuck::cast_slice(values))
    }

    fn error(a: &[f32], b: &[f32]) -> f32 {
        a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt()
    }

    #[test]
    fn zeros_stay_zeros() {
        for format in [Format::Fp8, Format::Int8, Format::Nvfp4] {
            assert_eq!(matrix(2, &[0.0; 32]).convert(format).values(), [0.0; 32]);
        }
    }

    #[test]
    fn the_search_finds_a_scale_that_the_largest_weight_does_not_suggest() {
        // The second block lies exactly on the grid, but only if its largest weight maps to 4.
        let mut values = [2688.0; 32];
        values[16..].iter_mut().zip(E2M1[..7].iter().cycle()).for_each(|(out, v)| *out = v * 64.0);
        assert_eq!(matrix(1, &values).convert(Format::Nvfp4).values(), values);
    }

    proptest! {
        #[test]
        fn each_format_keeps_its_precision(values in prop::collection::vec(-3.0..3.0_f32, 192)) {
            let norm = error(&values, &[0.0; 192]);
            let bounds = [
                (Format::F32, 0.0), (Format::F16, 5e-4), (Format::Bf16, 4e-3),
                (Format::Int8, 7e-3), (Format::Fp8, 0.04), (Format::Nvfp4, 0.11),
            ];
            for (format, bound) in bounds {
                let converted = matrix(3, &values).convert(format).values();
                prop_assert!(error(&converted, &values) <= bound * norm, "{format:?}");
            }
        }
    }
}
