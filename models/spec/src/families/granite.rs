//! Granite: Llama with multipliers on embeddings, attention, residuals and logits.

use serde::Deserialize;
use serde_json::json;

use super::family::Family;
use crate::config::{Config, Positive};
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
    honours: &[],
};

#[derive(Deserialize)]
struct Keys {
    embedding_multiplier: Positive,
    attention_multiplier: Positive,
    residual_multiplier: Positive,
    logits_scaling: Positive,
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
