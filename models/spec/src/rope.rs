//! Rotary position embedding: its settings and the frequencies that follow from them.

use std::f32::consts::TAU;

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::files::field;

/// The `rope_scaling` or `rope_parameters` object of a configuration.
#[derive(Debug, Default, Deserialize)]
struct RopeConfig {
    rope_type: Option<String>,
    #[serde(rename = "type")]
    older_type: Option<String>,
    rope_theta: Option<f32>,
    factor: Option<f32>,
    low_freq_factor: Option<f32>,
    high_freq_factor: Option<f32>,
    original_max_position_embeddings: Option<f32>,
    attention_factor: Option<f32>,
    beta_fast: Option<f32>,
    beta_slow: Option<f32>,
    mscale: Option<f32>,
    mscale_all_dim: Option<f32>,
    /// vLLM multiplies the attention factor by it; `transformers` does not know it.
    attn_factor: Option<f32>,
    partial_rotary_factor: Option<f32>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

/// How positions turn into angles.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rope {
    theta: f32,
    /// The share of a head that is rotated, from its start.
    partial: f32,
    scaling: Scaling,
}

/// In the last two, a frequency that turns fewer than `low` times in the original context is divided
/// by the factor, one that turns more than `high` times is kept, and those between are blended.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Scaling {
    /// Every frequency is divided by the factor.
    Linear { factor: f32 },
    /// The same for this share of the pairs. The others do not turn.
    Proportional { factor: f32, share: f32 },
    /// Blends by the number of turns.
    Llama3 { factor: f32, low: f32, high: f32, context: f32 },
    /// Blends by the index of the pair, between whole indices if `truncate` is set (Peng et al.).
    Yarn { factor: f32, low: f32, high: f32, context: f32, truncate: bool, attention_factor: f32 },
}

fn positive(value: Option<f32>, key: &str) -> Result<f32, String> {
    let value = value.filter(|&value| value > 0.0 && value.is_finite());
    value.ok_or(format!("RoPE needs a positive `{key}`"))
}

impl RopeConfig {
    /// Refuses settings such as `llama_4_scaling_beta`, which would change the angles.
    fn check_others(&self) -> Result<(), String> {
        let is_harmless = |key: &str, value: &Value| match key {
            "extrapolation_factor" => *value == 1.0,
            "truncate" => value.is_boolean() || value.is_null(),
            // The sections of multimodal RoPE all have the same position in text.
            "finetuned" | "mrope_section" | "mrope_interleaved" => true,
            _ => value.is_null(),
        };
        match self.others.iter().find(|(key, value)| !is_harmless(key, value)) {
            Some((key, _)) => Err(format!("the RoPE setting `{key}` is not supported")),
            None => Ok(()),
        }
    }

    /// `longest` is the model's `max_position_embeddings`.
    fn yarn(&self, context: f32, longest: Option<f32>) -> Result<Scaling, String> {
        let factor = positive(self.factor.or(longest.map(|longest| longest / context)), "factor")?;
        let given = |value: Option<f32>| value.filter(|&value| value != 0.0);
        let gain = |weight: f32| 1.0 + 0.1 * weight * factor.ln().max(0.0);
        let derived = match given(self.mscale).zip(given(self.mscale_all_dim)) {
            Some((mscale, all_dim)) => gain(mscale) / gain(all_dim),
            None => gain(1.0),
        };
        Ok(Scaling::Yarn {
            factor,
            low: positive(given(self.beta_slow).or(Some(1.0)), "beta_slow")?,
            high: positive(given(self.beta_fast).or(Some(32.0)), "beta_fast")?,
            context,
            truncate: self.others.get("truncate").is_none_or(|truncate| truncate == true),
            attention_factor: positive(
                Some(self.attention_factor.unwrap_or(derived) * self.attn_factor.unwrap_or(1.0)),
                "attention_factor",
            )?,
        })
    }
}

impl Rope {
    /// Reads either spelling from the keys of a `config.json`.
    pub(crate) fn from_config(keys: &Value) -> Result<Self, String> {
        let older = keys.get("rope_scaling").is_some_and(|it| *it != Value::Object(Map::new()));
        let key = if older { "rope_scaling" } else { "rope_parameters" };
        let config: RopeConfig = field(keys, key)?.unwrap_or_default();
        let longest = field(keys, "max_position_embeddings")?;
        let original = "original_max_position_embeddings";
        let context = field(keys, original)?.or(config.original_max_position_embeddings);
        let context = || positive(context.or(longest), original);
        let key = "partial_rotary_factor";
        let mut partial = config.partial_rotary_factor.or(field(keys, key)?).unwrap_or(1.0);
        if !(0.0..=1.0).contains(&partial) {
            return Err(format!("`{key}` is {partial}, which is not from 0 to 1"));
        }
        let scaling = match config.rope_type.as_ref().or(config.older_type.as_ref()).map(|s| &**s) {
            None | Some("default") => Scaling::Linear { factor: 1.0 },
            Some("linear") => Scaling::Linear { factor: positive(config.factor, "factor")? },
            Some("proportional") => Scaling::Proportional {
                factor: positive(config.factor.or(Some(1.0)), "factor")?,
                share: std::mem::replace(&mut partial, 1.0),
            },
            Some("llama3") => Scaling::Llama3 {
                factor: positive(config.factor, "factor")?,
                low: positive(config.low_freq_factor, "low_freq_factor")?,
                high: positive(config.high_freq_factor, "high_freq_factor")?,
                context: context()?,
            },
            Some("yarn") => config.yarn(context()?, longest)?,
            Some(other) => return Err(format!("RoPE scaling `{other}` is not supported")),
        };
        config.check_others()?;
        let theta = positive(config.rope_theta.or(field(keys, "rope_theta")?), "rope_theta")?;
        Ok(Self { theta, partial, scaling })
    }

    /// Refuses it if it leaves out the end of a head, for a family that would pass over that setting.
    pub(crate) fn whole(self) -> Result<Self, String> {
        match self.partial {
            1.0 => Ok(self),
            share => {
                Err(format!("`partial_rotary_factor: {share}` is not supported for this family"))
            }
        }
    }

    /// How many of a head's first dimensions are rotated.
    pub fn rotary_dim(&self, head_dim: usize) -> usize {
        (head_dim as f32 * self.partial) as usize
    }

    /// Radians per position for each pair of a head's rotated dimensions; `i` pairs with
    /// `i + rotary_dim / 2`.
    pub fn frequencies(&self, head_dim: usize) -> Vec<f32> {
        let dim = self.rotary_dim(head_dim);
        let frequency = |pair: usize| {
            let plain = self.theta.powf((2 * pair) as f32 / dim as f32).recip();
            let (kept, factor) = match self.scaling {
                Scaling::Linear { factor } => return plain / factor,
                Scaling::Proportional { factor, share } => {
                    let turns = pair < (share * dim as f32) as usize / 2;
                    return if turns { plain / factor } else { 0.0 };
                }
                Scaling::Llama3 { factor, low, high, context } => {
                    ((context * plain / TAU - low) / (high - low), factor)
                }
                Scaling::Yarn { factor, low, high, context, truncate, .. } => {
                    let pair_that_turns =
                        |turns: f32| (context / (turns * TAU)).log(self.theta) * dim as f32 / 2.0;
                    let (first, last) = (pair_that_turns(high), pair_that_turns(low));
                    let (first, last) =
                        if truncate { (first.floor(), last.ceil()) } else { (first, last) };
                    let (first, last) = (first.max(0.0), last.min(dim as f32 - 1.0));
                    let span = if first == last { 0.001 } else { last - first };
                    (1.0 - (pair as f32 - first) / span, factor)
                }
            };
            let kept = kept.clamp(0.0, 1.0);
            kept * plain + (1.0 - kept) * plain / factor
        };
        (0..dim / 2).map(frequency).collect()
    }

    /// What rotation multiplies the rotated part of a query or key by.
    pub fn attention_factor(&self) -> f32 {
        match self.scaling {
            Scaling::Yarn { attention_factor, .. } => attention_factor,
            _ => 1.0,
        }
    }

    /// The context that YaRN stretches a model to, and otherwise 0. Qwen's instructions for it leave
    /// `max_position_embeddings` as it was.
    pub(crate) fn context(&self) -> u32 {
        match self.scaling {
            Scaling::Yarn { factor, context, .. } => (factor * context) as u32,
            _ => 0,
        }
    }
}
