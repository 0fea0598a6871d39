//! gpt-oss: attention sinks, a window in every other layer, and experts with biases in all.

use serde::Deserialize;
use serde_json::json;

use super::family::Family;
use crate::config::{Config, Positive};
use crate::{Activation, Attention, Mixer, Mlp, ModelSpec, Moe, TensorNames};

pub(super) const GPT_OSS: Family = Family {
    model_type: "gpt_oss",
    classes: &["GptOssForCausalLM"],
    defaults: || {
        json!({
            "head_dim": 64, "num_key_value_heads": 8, "attention_bias": true, "sliding_window": 128,
            "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5, "rope_theta": 150_000,
            "num_local_experts": 128, "num_experts_per_tok": 4, "swiglu_alpha": 1.702,
            "swiglu_limit": 7,
            "rope_parameters": {
                "rope_type": "yarn", "factor": 32, "truncate": false,
                "original_max_position_embeddings": 4096,
            },
        })
    },
    spec,
    tensors: &[TensorNames {
        router: "mlp.router",
        interleaved_experts: true,
        ..TensorNames::FUSED_EXPERTS
    }],
    honours: &["swiglu_limit"],
};

#[derive(Deserialize)]
struct Keys {
    swiglu_alpha: Positive,
    swiglu_limit: Positive,
}

fn spec(config: &Config) -> Result<ModelSpec, String> {
    let Keys { swiglu_alpha: Positive(alpha), swiglu_limit: Positive(limit) } = config.read()?;
    let spec = config.spec(|layer| {
        let window = config.window(layer, layer.is_multiple_of(2))?;
        let attention = Attention { window, sinks: true, ..config.biased_attention()? };
        Ok((Mixer::Attention(attention), Mlp::Moe(Moe { bias: true, ..config.moe()? })))
    })?;
    Ok(ModelSpec { activation: Activation::ClampedSwiglu { alpha, limit }, ..spec })
}
