//! Rounds weights so that the outputs change least, as GPTQ does.
//!
//! With `H = L Lᵀ`, a row's errors `e` cost `‖e L‖²`. Term `k` of that depends only on the errors from
//! place `k` on, so weights are rounded from the last to the first, and each is first moved to cancel
//! what the errors before it have added to its term. A block is rounded in this way under each of
//! several scales, and keeps the one that costs least.

use std::array::from_fn;

use rayon::prelude::*;

use super::dense::{View, add_matmul};
use super::moments::Factor;
use crate::minifloat::{decode_e4m3, encode_e2m1, encode_e4m3, round_e2m1};
use crate::quantize::{mxfp4_candidates, nvfp4_candidates, pack_nibbles, peak};
use crate::{Format, MXFP4_BLOCK, Matrix, NVFP4_BLOCK};

/// Places that are rounded between two matmuls; whole blocks of any format.
const SPAN: usize = 64;

/// A matrix in FP8 or FP4, and the sum of the squared errors of its outputs.
pub(super) fn round(
    matrix: &Matrix,
    format: Format,
    nvfp4_scale: f32,
    factor: &Factor,
) -> (Matrix<'static>, f64) {
    let scale = if format == Format::Nvfp4 { nvfp4_scale } else { 1.0 };
    let (rows, cols) = (matrix.rows(), matrix.cols());
    let mut states: Vec<_> =
        (0..rows).into_par_iter().map(|row| Row::new(matrix, row, format, scale, factor)).collect();
    let fp4 = |value: f32| round_e2m1(value.abs()).copysign(value);
    let fp8 = |value: f32| decode_e4m3(encode_e4m3(value));
    match format {
        Format::Nvfp4 => {
            sweep::<NVFP4_BLOCK, _>(&mut states, factor, nvfp4_candidates, fp4, encode_e2m1)
        }
        Format::Mxfp4 => {
            sweep::<MXFP4_BLOCK, _>(&mut states, factor, mxfp4_candidates, fp4, encode_e2m1)
        }
        Format::Fp8 => {
            sweep::<NVFP4_BLOCK, _>(&mut states, factor, |_| [(0, 1.0)], fp8, encode_e4m3)
        }
        other => unreachable!("{} is not rounded with calibration", other.name()),
    }

    let cost = states.iter().map(|row| row.cost * f64::from(row.scale).powi(2)).sum();
    let codes: Vec<u8> = states.iter().flat_map(|row| &row.codes).copied().collect();
    if format == Format::Fp8 {
        let scales = states.iter().map(|row| row.scale).collect();
        return (Matrix::scaled(rows, cols, format, codes, Vec::new(), scales), cost);
    }
    let mut packed = vec![0; codes.len() / 2];
    pack_nibbles(&codes, &mut packed);
    let block_scales = states.iter().flat_map(|row| &row.block_scales).copied().collect();
    (Matrix::scaled(rows, cols, format, packed, block_scales, vec![scale]), cost)
}

struct Row {
    scale: f32,
    /// The weights over that scale, by place.
    weights: Vec<f32>,
    /// By input, a byte each.
    codes: Vec<u8>,
    block_scales: Vec<u8>,
    cost: f64,
}

impl Row {
    fn new(matrix: &Matrix, row: usize, format: Format, scale: f32, factor: &Factor) -> Self {
        let mut values = vec![0.0; matrix.cols()];
        matrix.read_row(row, &mut values);
        let scale = if format == Format::Fp8 { matrix.fp8_scale(peak(&values)) } else { scale };
        Self {
            scale,
            weights: factor.order.iter().map(|&input| values[input] / scale).collect(),
            codes: vec![0; values.len()],
            block_scales: vec![0; format.block_scale_bytes(1, values.len())],
            cost: 0.0,
        }
    }
}

/// Rounds all rows in blocks of `B`, each under the best of `N` scales.
fn sweep<const B: usize, const N: usize>(
    rows: &mut [Row],
    Factor { order, lower }: &Factor,
    candidates: impl Fn(f32) -> [(u8, f32); N] + Sync,
    nearest: impl Fn(f32) -> f32 + Sync,
    encode: impl Fn(f32) -> u8 + Sync,
) {
    let cols = order.len();
    let (mut errors, mut terms) = (vec![0.0; rows.len() * cols], vec![0.0; rows.len() * SPAN]);
    for start in (0..cols).step_by(SPAN).rev() {
        let end = cols.min(start + SPAN);
        terms.fill(0.0);
        if end < cols {
            let done = View::new(&errors[end..], [rows.len(), cols - end], cols);
            let below = View::new(&lower[end * cols + start..], [cols - end, end - start], cols);
            add_matmul(&mut terms, SPAN, done, below);
        }
        let each =
            rows.par_iter_mut().zip(errors.par_chunks_mut(cols).zip(terms.par_chunks_mut(SPAN)));
        each.for_each(|(row, (errors, terms))| {
            for first in (start..end).step_by(B).rev() {
                let places = first..end.min(first + B);
                let weights = &row.weights[places.clone()];
                let (earlier, terms) = terms.split_at_mut(first - start);
                let square = &lower[first * cols + first..];
                let moved: [f32; B] = from_fn(|k| {
                    weights.get(k).map_or(0.0, |weight| weight + terms[k] / square[k * cols + k])
                });
                let candidates = candidates(peak(&moved));
                let scales = candidates.map(|(_, scale)| scale);
                let (values, costs) =
                    try_scales::<B, N>(weights, terms, square, cols, scales, &nearest);
                let best = (1..N).fold(0, |best, n| if costs[n] < costs[best] { n } else { best });

                row.cost += f64::from(costs[best]);
                if let Some(block_scale) = row.block_scales.get_mut(order[first] / B) {
                    *block_scale = candidates[best].0;
                }
                for ((place, weight), values) in places.zip(weights).zip(values) {
                    row.codes[order[place]] = encode(values[best]);
                    let error = weight - values[best] * scales[best];
                    errors[place] = error;
                    let pulls = &lower[place * cols + start..];
                    earlier.iter_mut().zip(pulls).for_each(|(term, pull)| *term += error * pull);
                }
            }
        });
    }
}

/// Rounds a block under all scales at once. Returns the value of each weight's code, and the costs.
/// `square` starts at the block's corner of `L`, whose rows are `stride` apart.
#[inline(always)]
fn try_scales<const B: usize, const N: usize>(
    weights: &[f32],
    terms: &[f32],
    square: &[f32],
    stride: usize,
    scales: [f32; N],
    nearest: impl Fn(f32) -> f32,
) -> ([[f32; N]; B], [f32; N]) {
    let inverses = scales.map(f32::recip);
    let mut terms: [[f32; N]; B] = from_fn(|k| [terms[k]; N]);
    let (mut values, mut costs) = ([[0.0; N]; B], [0.0; N]);
    for (k, &weight) in weights.iter().enumerate().rev() {
        let (pulls, own) = (&square[k * stride..][..k], square[k * stride + k]);
        let (inverse, mut errors) = (own.recip(), [0.0; N]);
        for n in 0..N {
            values[k][n] = nearest((weight + terms[k][n] * inverse) * inverses[n]);
            errors[n] = weight - values[k][n] * scales[n];
            costs[n] += (terms[k][n] + errors[n] * own).powi(2);
        }
        for (terms, pull) in terms.iter_mut().zip(pulls) {
            terms.iter_mut().zip(errors).for_each(|(term, error)| *term += error * pull);
        }
    }
    (values, costs)
}

#[cfg(test)]
mod tests {
    use super::super::moments::Moments;
    use super::*;
    use crate::dummy;
    use crate::quantize::nvfp4_scale;

    /// Inputs of different sizes that mostly follow a few common causes.
    fn inputs(name: &str, samples: usize, cols: usize) -> Vec<f32> {
        let (causes, noise) = (
            dummy::random(&format!("{name} causes"), 1, 8 * samples, 0.0, 1.0).values(),
            dummy::random(name, 1, cols * samples, 0.0, 1.0).values(),
        );
        let input = |at: usize| {
            let (sample, col) = (at / cols, at % cols);
            (causes[8 * sample + col % 8] + 0.3 * noise[at]) * (1 + col % 5) as f32
        };
        (0..samples * cols).map(input).collect()
    }

    fn output_error(exact: &Matrix, rounded: &Matrix, inputs: &[f32]) -> f64 {
        let errors: Vec<f32> =
            exact.values().iter().zip(rounded.values()).map(|(a, b)| a - b).collect();
        let dot =
            |x: &[f32], e: &[f32]| x.iter().zip(e).map(|(x, e)| f64::from(x * e)).sum::<f64>();
        let rows = || errors.chunks(exact.cols());
        inputs.chunks(exact.cols()).flat_map(|x| rows().map(move |e| dot(x, e).powi(2))).sum()
    }

    #[test]
    fn outputs_on_new_inputs_move_half_as_much_as_with_the_nearest_weights() {
        for (format, cols) in [(Format::Nvfp4, 208), (Format::Mxfp4, 224), (Format::Fp8, 201)] {
            let weights = dummy::random("weights", 1, 24 * cols, 0.0, 1.0).values();
            let matrix = Matrix::plain(24, cols, Format::F32, bytemuck::cast_slice(&weights));
            let (seen, unseen) = (inputs("seen", 8192, cols), inputs("unseen", 512, cols));
            let mut moments = Moments::new(cols);
            seen.chunks(1000 * cols).for_each(|inputs| moments.add(inputs));
            let factor = moments.factor(format.column_unit()).unwrap();
            let (rounded, cost) =
                round(&matrix, format, nvfp4_scale(std::slice::from_ref(&matrix)), &factor);

            let errors =
                [&rounded, &matrix.convert(format)].map(|m| output_error(&matrix, m, &unseen));
            assert!(errors[0] < 0.25 * errors[1], "{format:?}: {errors:?}");
            // The cost counts the damping too.
            let ratio = cost / output_error(&matrix, &rounded, &seen);
            assert!((1.0..1.3).contains(&ratio), "{format:?}: {ratio}");
        }
    }

    #[test]
    fn inputs_that_are_always_zero_leave_the_nearest_weights() {
        let weights = dummy::random("weights", 1, 64, 0.0, 1.0).values();
        let matrix = Matrix::plain(2, 32, Format::F32, bytemuck::cast_slice(&weights));
        let mut moments = Moments::new(32);
        moments.add(&[0.0; 64]);
        let (rounded, _) = round(&matrix, Format::Fp8, 1.0, &moments.factor(1).unwrap());
        assert_eq!(rounded.values(), matrix.convert(Format::Fp8).values());
        moments.add(&[f32::NAN; 32]);
        assert!(moments.factor(1).is_none());
    }
}
