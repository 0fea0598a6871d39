//! Nonlinear functions, in forms that vectorize.

use terrace_model::exp;
use terrace_spec::Activation;

#[inline(always)]
pub(crate) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
pub(crate) fn silu(x: f32) -> f32 {
    x / (1.0 + exp(-x))
}

#[inline(always)]
pub(crate) fn tanh(x: f32) -> f32 {
    2.0 * sigmoid(2.0 * x) - 1.0
}

/// Turns gates into the inputs of a down projection.
#[inline(always)]
pub(crate) fn activate(activation: Activation, gates: &mut [f32], ups: &[f32]) {
    /// `2 √(2 / π)`
    const GELU_SLOPE: f32 = std::f32::consts::SQRT_2 * std::f32::consts::FRAC_2_SQRT_PI;
    let pairs = gates.iter_mut().zip(ups);
    match activation {
        Activation::Silu => {
            for (gate, up) in pairs {
                *gate = silu(*gate) * up;
            }
        }
        Activation::GeluTanh => {
            for (gate, up) in pairs {
                let x = *gate;
                *gate = x * sigmoid(GELU_SLOPE * (x + 0.044_715 * x * x * x)) * up;
            }
        }
        Activation::ClampedSwiglu { alpha, limit } => {
            for (gate, up) in pairs {
                let x = gate.min(limit);
                *gate = x * sigmoid(alpha * x) * (up.min(limit).max(-limit) + 1.0);
            }
        }
    }
}
