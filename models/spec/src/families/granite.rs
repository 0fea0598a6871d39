//! Granite: Llama with multipliers on embeddings, attention, residuals and logits.

use serde::Deserialize;
use serde_json::json;

use super::family::Family;
use crate::config::Config;
use crate::{Attention, Mixer, Mlp, ModelSpec, TensorNames};

pub(super) const GRANITE: Family = Family {
    model_type: "granite",
    classes: &["GraniteForCausalLM"],
    defaults: || {
        json!({
            "embedding_multiplier": 1, "attention_multiplier": 1, "residual_multiplier": 1,
            "logits_scaling": 1,
        })
    },
    spec: |config| spec_with(config, config.biased_mlp()?),
    tensors: &[TensorNames::LLAMA],
};

#[derive(Deserialize)]
struct Keys {
    embedding_multiplier: Multiplier,
    attention_multiplier: Multiplier,
    residual_multiplier: Multiplier,
    logits_scaling: Multiplier,
}

#[derive(Deserialize)]
#[serde(try_from = "f32")]
struct Multiplier(f32);

impl TryFrom<f32> for Multiplier {
    type Error = String;

    fn try_from(value: f32) -> Result<Self, String> {
        let is_valid = value > 0.0 && value.is_normal();
        is_valid.then_some(Self(value)).ok_or_else(|| format!("{value} is not a positive number"))
    }
}

/// A Granite with `mlp` in every layer.
pub(super) fn spec_with(config: &Config, mlp: Mlp) -> Result<ModelSpec, String> {
    let keys: Keys = config.read()?;
    let attention = Attention { scale: keys.attention_multiplier.0, ..config.biased_attention()? };
    Ok(ModelSpec {
        embedding_scale: keys.embedding_multiplier.0,
        residual_scale: keys.residual_multiplier.0,
        logit_scale: keys.logits_scaling.0.recip(),
        ..config.spec(|_| Ok((Mixer::Attention(attention), mlp)))?
    })
}
