//! The maximum and the sum of a row of floats, written so that they vectorize.

/// Folds in 16 independent lanes, which vectorizes where a plain fold over floats cannot.
#[inline(always)]
pub(super) fn fold_lanes(values: &[f32], start: f32, fold: impl Fn(f32, f32) -> f32) -> [f32; 16] {
    let mut lanes = [start; 16];
    let (whole, rest) = values.as_chunks::<16>();
    for chunk in whole {
        lanes = std::array::from_fn(|lane| fold(lanes[lane], chunk[lane]));
    }
    lanes.iter_mut().zip(rest).for_each(|(lane, &value)| *lane = fold(*lane, value));
    lanes
}

/// The largest value, ignoring NaN.
#[inline(always)]
pub fn maximum(values: &[f32]) -> f32 {
    let larger = |a: f32, b: f32| if b > a { b } else { a };
    fold_lanes(values, f32::NEG_INFINITY, larger).into_iter().fold(f32::NEG_INFINITY, larger)
}

/// The sum. Zeros at the end do not change how it is rounded.
#[inline(always)]
pub fn total(values: &[f32]) -> f32 {
    fold_lanes(values, 0.0, |sum, value| sum + value).iter().sum()
}
