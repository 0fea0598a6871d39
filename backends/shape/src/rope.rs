//! Rotary position embedding: its settings and the frequencies that follow from them.

use std::f32::consts::TAU;

use serde::Deserialize;

/// The `rope_scaling` or `rope_parameters` object of a configuration.
#[derive(Debug, Default, Deserialize)]
pub(crate) struct RopeConfig {
    rope_type: Option<String>,
    #[serde(rename = "type")]
    older_type: Option<String>,
    rope_theta: Option<f32>,
    factor: Option<f32>,
    low_freq_factor: Option<f32>,
    high_freq_factor: Option<f32>,
    original_max_position_embeddings: Option<f32>,
}

/// How positions turn into angles.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rope {
    theta: f32,
    scaling: Scaling,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Scaling {
    /// Every frequency is divided by the factor.
    Linear { factor: f32 },
    /// A frequency that turns fewer than `low` times in the original context is divided by the
    /// factor, one that turns more than `high` times is kept, and those between are blended.
    Llama3 { factor: f32, low: f32, high: f32, context: f32 },
}

impl Rope {
    pub(crate) fn new(config: RopeConfig, theta: Option<f32>) -> Result<Self, String> {
        let positive = |value: Option<f32>, key: &str| {
            value.filter(|&value| value > 0.0).ok_or(format!("RoPE needs a positive `{key}`"))
        };
        let scaling = match config.rope_type.or(config.older_type).as_deref() {
            None | Some("default") => Scaling::Linear { factor: 1.0 },
            Some("linear") => Scaling::Linear { factor: positive(config.factor, "factor")? },
            Some("llama3") => Scaling::Llama3 {
                factor: positive(config.factor, "factor")?,
                low: positive(config.low_freq_factor, "low_freq_factor")?,
                high: positive(config.high_freq_factor, "high_freq_factor")?,
                context: positive(
                    config.original_max_position_embeddings,
                    "original_max_position_embeddings",
                )?,
            },
            Some(other) => return Err(format!("RoPE scaling `{other}` is not supported")),
        };
        let theta = positive(config.rope_theta.or(theta).or(Some(10_000.0)), "rope_theta")?;
        Ok(Self { theta, scaling })
    }

    /// Radians per position for each pair of a head's dimensions; `i` pairs with `i + head_dim / 2`.
    pub fn frequencies(&self, head_dim: usize) -> Vec<f32> {
        let plain = |pair: usize| self.theta.powf((2 * pair) as f32 / head_dim as f32).recip();
        let scale = |frequency: f32| match self.scaling {
            Scaling::Linear { factor } => frequency / factor,
            Scaling::Llama3 { factor, low, high, context } => {
                let kept = ((context * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
                kept * frequency + (1.0 - kept) * frequency / factor
            }
        };
        (0..head_dim / 2).map(plain).map(scale).collect()
    }
}
