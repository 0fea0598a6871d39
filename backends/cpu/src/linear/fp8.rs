//! Matmuls of a few rows with FP8 weights, where widening the weights takes most of the time.
//!
//! Moving E4M3's bits into an `f32` is quicker than converting them, and leaves a value that is
//! too small by a power of two. The inputs are *lifted* by as much, so each product is unchanged.

use std::ops::Range;

use super::activations::Activations;
use super::{Packed, float};
use crate::simd::{FP8_BITS_DIVISOR, FP8_DIVISOR, LANES, Line, Simd};
use crate::tile::{Fp8, Fp8Bits};

const LIFT: f32 = FP8_BITS_DIVISOR / FP8_DIVISOR;
/// With more in a tile, the masks push sums out of the registers.
const MOST_ROWS: usize = 5;

/// Leaves `lifted` empty where that is no faster, or an input is too large to lift.
pub(super) fn lift_activations<S: Simd>(simd: S, x: &[f32], rows: usize, lifted: &mut Vec<f32>) {
    if rows > MOST_ROWS || !simd.prefers_fp8_bits() {
        return;
    }
    simd.enable(
        #[inline(always)]
        || {
            lifted.extend(x.iter().map(|value| value * LIFT));
            if !lifted.iter().fold(true, |all, value| all & value.is_finite()) {
                lifted.clear();
            }
        },
    );
}

/// Leaves the products of some columns in `sums`, which must start as zeros.
pub(super) fn sum_columns<S: Simd>(
    simd: S,
    activations: &Activations,
    part: &Packed,
    panels: Range<usize>,
    columns: Range<usize>,
    sums: &mut [Line],
) {
    if activations.lifted.is_empty() {
        return float::add_columns::<S, Fp8>(simd, activations, part, panels, columns, sums);
    }
    let activations = Activations { floats: activations.lifted, ..*activations };
    float::add_columns::<S, Fp8Bits>(simd, &activations, part, panels, columns, sums);
    for Line(sums) in sums {
        *sums = std::array::from_fn(|lane| sums[lane % 2 * (LANES / 2) + lane / 2]);
    }
}
