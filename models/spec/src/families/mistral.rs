//! Mistral, whose layers have a sliding window, and Ministral, where `layer_types` says which do.

use serde_json::json;

use super::family::Family;
use crate::config::Config;
use crate::{Attention, Mixer, ModelSpec, TensorNames};

pub(super) const MISTRAL: Family = Family {
    model_type: "mistral",
    classes: &["MistralForCausalLM"],
    defaults: || json!({"num_key_value_heads": 8, "max_position_embeddings": 131_072, "sliding_window": 4096}),
    spec: |config| Ok(ModelSpec { windows_in_full_group: true, ..spec(config)? }),
    tensors: &[TensorNames::LLAMA],
    honours: &[],
};

pub(super) const MINISTRAL: Family = Family {
    model_type: "ministral",
    classes: &["MinistralForCausalLM", "MistralForCausalLM"],
    spec,
    ..MISTRAL
};

fn spec(config: &Config) -> Result<ModelSpec, String> {
    config.spec(|layer| {
        let attention = Attention { window: config.window(layer, true)?, ..config.attention()? };
        Ok((Mixer::Attention(attention), config.mlp()?))
    })
}
