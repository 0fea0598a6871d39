//! Converts a matrix to another format, a row at a time on all cores.

use std::array::from_fn;

use half::{bf16, f16};
use rayon::prelude::*;

use crate::minifloat::{
    E2M1, E4M3_MAX, E4M3_MAX_CODE, decode_e4m3, decode_e8m0, encode_e2m1, encode_e4m3, round_e2m1,
};
use crate::{FP8_BLOCK, Format, MXFP4_BLOCK, Matrix, NVFP4_BLOCK};

/// The least MXFP4 scale that is written, 2^-63. Matmuls with less could be subnormal, and slow.
const LEAST_E8M0: u32 = 64;

impl Matrix<'_> {
    /// The nearest matrix in `format`. FP8 and INT8 get a scale for each row, and NVFP4 one for
    /// the matrix beside those of its blocks.
    ///
    /// # Panics
    /// If the columns are not a multiple of [`Format::column_unit`].
    pub fn convert(&self, format: Format) -> Matrix<'static> {
        let (rows, cols) = (self.rows(), self.cols());
        let mut codes = vec![0; rows * format.bytes(cols)];
        let code_rows = codes.par_chunks_mut(format.bytes(cols));
        let mut scales = vec![1.0];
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
                scales = self.map_rows(code_rows, |row, out| {
                    put_scaled(row, out, self.fp8_scale(peak(row)), encode_e4m3)
                });
            }
            Format::Int8 => {
                let encode = |value: f32| (value.round_ties_even() as i8).cast_unsigned();
                scales = self.map_rows(code_rows, |row, out| {
                    put_scaled(row, out, scale_for(peak(row), 127.0), encode)
                });
            }
            Format::Fp8Blocks => return self.to_fp8_blocks(),
            Format::Nvfp4 => return self.to_nvfp4(nvfp4_scale(std::slice::from_ref(self))),
            Format::Mxfp4 => return self.to_fp4::<MXFP4_BLOCK, _>(format, 1.0, mxfp4_candidates),
        }
        Matrix::scaled(rows, cols, format, codes, Vec::new(), scales)
    }

    fn to_nvfp4(&self, scale: f32) -> Matrix<'static> {
        self.to_fp4::<NVFP4_BLOCK, _>(Format::Nvfp4, scale, nvfp4_candidates)
    }

    /// The largest magnitude, which is NaN if any value is.
    pub(crate) fn peak(&self) -> f32 {
        peak(&self.map_rows((0..self.rows()).into_par_iter(), |row, _| peak(row)))
    }

    /// The scale for an FP8 row. A checkpoint stores it in the model's own type, so it is exact there.
    pub(crate) fn fp8_scale(&self, peak: f32) -> f32 {
        let scale = scale_for(peak, E4M3_MAX);
        if self.format() == Format::F16 {
            let nearest = f16::from_f32(scale);
            return f16::from_bits(nearest.to_bits() + u16::from(nearest.to_f32() < scale))
                .to_f32();
        }
        bf16::from_f32(scale).to_f32()
    }

    fn to_fp4<const B: usize, const N: usize>(
        &self,
        format: Format,
        scale: f32,
        candidates: impl Fn(f32) -> [(u8, f32); N] + Sync,
    ) -> Matrix<'static> {
        let (rows, cols) = (self.rows(), self.cols());
        let (mut codes, mut block_scales) = (vec![0; rows * cols / 2], vec![0; rows * cols / B]);
        let outputs = codes.par_chunks_mut(cols / 2).zip(block_scales.par_chunks_mut(cols / B));
        self.map_rows(outputs, |row, (codes, block_scales)| {
            let blocks = row.as_chunks::<B>().0.iter().zip(codes.chunks_exact_mut(B / 2));
            for ((block, codes), block_scale) in blocks.zip(block_scales) {
                let block = block.map(|value| value / scale);
                *block_scale = put_fp4(&block, candidates(peak(&block)), codes);
            }
        });
        Matrix::scaled(rows, cols, format, codes, block_scales, vec![scale])
    }

    fn to_fp8_blocks(&self) -> Matrix<'static> {
        let (rows, cols) = (self.rows(), self.cols());
        let peaks: Vec<Vec<f32>> = self.map_rows((0..rows).into_par_iter(), |row, _| {
            row.chunks(FP8_BLOCK).map(peak).collect()
        });
        let band_scales = |band: &[Vec<f32>]| -> Vec<f32> {
            let peak = |block: usize| band.iter().map(|row| row[block]).fold(0.0, f32::max);
            (0..band[0].len()).map(|block| scale_for(peak(block), E4M3_MAX)).collect()
        };
        let scales: Vec<_> = peaks.chunks(FP8_BLOCK).map(band_scales).collect();
        let mut codes = vec![0; rows * cols];
        self.map_rows(codes.par_chunks_mut(cols).enumerate(), |values, (row, out)| {
            let blocks = values.chunks(FP8_BLOCK).zip(out.chunks_mut(FP8_BLOCK));
            for ((block, out), &scale) in blocks.zip(&scales[row / FP8_BLOCK]) {
                put_scaled(block, out, scale, encode_e4m3);
            }
        });
        let scales = scales.iter().flatten().flat_map(|scale| scale.to_le_bytes()).collect();
        Matrix::scaled(rows, cols, Format::Fp8Blocks, codes, scales, vec![1.0])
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

/// The matrices of one projection, each in the format that `format_for` gives for the one it has.
pub(crate) fn convert_projection<'a>(
    parts: Vec<Matrix<'a>>,
    format_for: impl Fn(Format) -> Format,
) -> Vec<Matrix<'a>> {
    let to_nvfp4 = |part: &Matrix| {
        part.format() != Format::Nvfp4 && format_for(part.format()) == Format::Nvfp4
    };
    let scale = if parts.iter().any(to_nvfp4) { nvfp4_scale(&parts) } else { 1.0 };
    let convert = |part: Matrix<'a>| match format_for(part.format()) {
        format if format == part.format() => part,
        Format::Nvfp4 => part.to_nvfp4(scale),
        format => part.convert(format),
    };
    parts.into_iter().map(convert).collect()
}

/// The largest magnitude. Comparing bits, unlike comparing floats, vectorizes.
pub(crate) fn peak(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().map(|value| value.abs().to_bits()).fold(0, u32::max))
}

fn scale_for(peak: f32, largest_code: f32) -> f32 {
    (peak / largest_code).max(f32::MIN_POSITIVE)
}

fn put<const N: usize>(row: &[f32], out: &mut [u8], encode: impl Fn(f32) -> [u8; N]) {
    out.as_chunks_mut().0.iter_mut().zip(row).for_each(|(out, &value)| *out = encode(value));
}

fn put_scaled(row: &[f32], out: &mut [u8], scale: f32, encode: impl Fn(f32) -> u8) -> f32 {
    put(row, out, |value| [encode(value / scale)]);
    scale
}

/// The NVFP4 scale of the matrices of a projection, under which their largest weight is all but exact.
/// They share it, as vLLM fuses them under one.
///
/// A checkpoint stores its reciprocal, which has 11 significant bits. No weight then lies midway
/// between two BF16 values, so tools that divide and tools that multiply unpack to the same.
pub(crate) fn nvfp4_scale(parts: &[Matrix]) -> f32 {
    let peaks: Vec<f32> = parts.iter().map(Matrix::peak).collect();
    let divisor = scale_for(peak(&peaks), E2M1[7] * E4M3_MAX).recip();
    f32::from_bits(divisor.to_bits() & !0x1fff).recip()
}

/// The scales to try for an NVFP4 block, as codes and values. They start two steps under the one
/// that maps its largest weight to 6, and so clip it; the last map it to 4, where the grid is finer.
pub(crate) fn nvfp4_candidates(peak: f32) -> [(u8, f32); 9] {
    let first = usize::from(encode_e4m3(peak / E2M1[7])).saturating_sub(2);
    from_fn(|step| {
        let code = (first + step).clamp(1, E4M3_MAX_CODE.into()) as u8;
        (code, decode_e4m3(code))
    })
}

/// The same for MXFP4: the power of two that maps the largest weight between 4 and 8, and its
/// neighbours.
pub(crate) fn mxfp4_candidates(peak: f32) -> [(u8, f32); 3] {
    let first = (peak.to_bits() >> 23).saturating_sub(3).max(LEAST_E8M0) as u8;
    [first, first + 1, first + 2].map(|code| (code, decode_e8m0(code)))
}

/// Writes a block under the scale that leaves the least squared error, and returns its code.
fn put_fp4<const B: usize, const N: usize>(
    block: &[f32; B],
    candidates: [(u8, f32); N],
    out: &mut [u8],
) -> u8 {
    let magnitudes = block.map(f32::abs);
    let mut best = (f32::INFINITY, candidates[0]);
    for candidate in candidates {
        let error = squared_error(&magnitudes, candidate.1);
        best = if error < best.0 { (error, candidate) } else { best };
    }
    let (code, scale) = best.1;
    let inverse = scale.recip();
    pack_nibbles(&block.map(|value| encode_e2m1(value * inverse)), out);
    code
}

pub(crate) fn pack_nibbles(codes: &[u8], out: &mut [u8]) {
    out.iter_mut().zip(codes.as_chunks().0).for_each(|(out, [even, odd])| *out = even | odd << 4);
}

fn squared_error<const B: usize>(magnitudes: &[f32; B], scale: f32) -> f32 {
    /// Out of line, and apart from the sum, this vectorizes.
    #[inline(never)]
    fn each<const B: usize>(magnitudes: &[f32; B], scale: f32, out: &mut [f32; B]) {
        let inverse = scale.recip();
        for (out, magnitude) in out.iter_mut().zip(magnitudes) {
            *out = (round_e2m1(magnitude * inverse) * scale - magnitude).powi(2);
        }
    }
    let mut squares = [0.0; B];
    each(magnitudes, scale, &mut squares);
    let add = |sums: [f32; 4], quad: &[f32; 4]| from_fn(|lane| sums[lane] + quad[lane]);
    let sums = squares.as_chunks().0.iter().fold([0.0; 4], add);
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
        for format in [Format::Fp8, Format::Fp8Blocks, Format::Int8, Format::Nvfp4, Format::Mxfp4] {
            assert_eq!(matrix(2, &[0.0; 64]).convert(format).values(), [0.0; 64]);
        }
    }

    #[test]
    fn the_search_finds_a_scale_that_the_largest_weight_does_not_suggest() {
        // The second block lies exactly on the grid, but only if its largest weight maps to 4.
        let mut values = [2688.0; 32];
        values[16..].iter_mut().zip(E2M1[..7].iter().cycle()).for_each(|(out, v)| *out = v * 64.0);
        assert_eq!(matrix(1, &values).convert(Format::Nvfp4).values(), values);
    }

    #[test]
    fn dividing_by_a_stored_nvfp4_scale_gives_the_same_bf16_as_multiplying() {
        for peak in (0x3f80..0x4000).map(|bits| bf16::from_bits(bits).to_f32()) {
            let scale = nvfp4_scale(&[matrix(1, &[peak])]);
            let stored = scale.recip();
            assert_eq!(stored.recip(), scale);
            for (block, code) in (1..=E4M3_MAX_CODE).flat_map(|b| E2M1.map(|c| (decode_e4m3(b), c)))
            {
                let both = [code * (block / stored), code * block * scale].map(bf16::from_f32);
                assert_eq!(both[0], both[1], "{peak} {block} {code}");
            }
        }
    }

    proptest! {
        #[test]
        fn each_format_keeps_its_precision(values in prop::collection::vec(-3.0..3.0_f32, 192)) {
            let norm = error(&values, &[0.0; 192]);
            let bounds = [
                (Format::F32, 0.0), (Format::F16, 5e-4), (Format::Bf16, 4e-3),
                (Format::Int8, 7e-3), (Format::Fp8, 0.04), (Format::Nvfp4, 0.11),
                (Format::Fp8Blocks, 0.04), (Format::Mxfp4, 0.16),
            ];
            for (format, bound) in bounds {
                let converted = matrix(3, &values).convert(format).values();
                prop_assert!(error(&converted, &values) <= bound * norm, "{format:?}");
            }
        }
    }
}
