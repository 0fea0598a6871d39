//! SmolLM3: some layers have no RoPE, and only those may have a window.

use serde::Deserialize;
use serde_json::json;

use super::family::Family;
use crate::config::{Config, Size};
use crate::{Mixer, ModelSpec, TensorNames};

pub(super) const SMOLLM3: Family = Family {
    model_type: "smollm3",
    classes: &["SmolLM3ForCausalLM"],
    defaults: || {
        json!({
            "num_key_value_heads": 4, "max_position_embeddings": 32_768, "rope_theta": 2e6,
            "tie_word_embeddings": true, "no_rope_layer_interval": 4, "use_sliding_window": false,
        })
    },
    spec,
    tensors: &[TensorNames::LLAMA],
    honours: &[],
};

#[derive(Deserialize)]
struct Keys {
    /// Despite its name, it holds 1 for a layer with RoPE.
    no_rope_layers: Option<Vec<u8>>,
    no_rope_layer_interval: Size,
    use_sliding_window: bool,
}

fn spec(config: &Config) -> Result<ModelSpec, String> {
    let keys: Keys = config.read()?;
    config.spec(|layer| {
        let rotates = match &keys.no_rope_layers {
            Some(list) => *list.get(layer).ok_or("`no_rope_layers` is too short")? != 0,
            None => !(layer + 1).is_multiple_of(keys.no_rope_layer_interval.0),
        };
        let mut attention = config.biased_attention()?;
        attention.rope = attention.rope.filter(|_| rotates);
        attention.window = config.window(layer, keys.use_sliding_window && !rotates)?;
        Ok((Mixer::Attention(attention), config.biased_mlp()?))
    })
}
