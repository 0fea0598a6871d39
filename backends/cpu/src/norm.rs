//! The RMS norm of a row or of a head.

use crate::simd::LANES;

pub(crate) fn rms_norm(x: &mut [f32], weights: &[f32], eps: f32) {
    let mut squares = [0.0; LANES];
    for chunk in x.chunks(LANES) {
        squares.iter_mut().zip(chunk).for_each(|(sum, x)| *sum += x * x);
    }
    let scale = (squares.iter().sum::<f32>() / x.len() as f32 + eps).sqrt().recip();
    x.iter_mut().zip(weights).for_each(|(x, weight)| *x = *x * scale * weight);
}
