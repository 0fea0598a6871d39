//! Qwen3-Next and Qwen3.5: linear attention in most layers, and gated attention in the rest.

use serde::Deserialize;
use serde_json::json;

use super::family::Family;
use super::qwen3_moe::SparseLayers;
use crate::config::{Config, Count, LayerType, Size};
use crate::{Attention, GatedDeltaNet, Mixer, Mlp, ModelSpec, Moe};

pub(super) const QWEN3_5: Family = Family {
    model_type: "qwen3_5_text",
    classes: &["Qwen3_5ForCausalLM"],
    defaults: || json!({"full_attention_interval": 4, "attn_output_gate": true, "linear_conv_kernel_dim": 4}),
    spec: |config| spec(config, None),
    tensors: &[],
};

pub(super) const QWEN3_5_MOE: Family = Family {
    model_type: "qwen3_5_moe_text",
    classes: &["Qwen3_5MoeForCausalLM"],
    spec: |config| spec(config, Some(config.moe()?)),
    ..QWEN3_5
};

pub(super) const QWEN3_NEXT: Family =
    Family { model_type: "qwen3_next", classes: &["Qwen3NextForCausalLM"], ..QWEN3_5_MOE };

#[derive(Deserialize)]
struct Keys {
    full_attention_interval: Size,
    attn_output_gate: bool,
    linear_num_key_heads: Size,
    linear_num_value_heads: Size,
    linear_key_head_dim: Size,
    linear_value_head_dim: Size,
    linear_conv_kernel_dim: Size,
    #[serde(default)]
    shared_expert_intermediate_size: Count,
}

fn spec(config: &Config, moe: Option<Moe>) -> Result<ModelSpec, String> {
    let (keys, sparse): (Keys, SparseLayers) = (config.read()?, config.read()?);
    let full = Mixer::Attention(Attention { gate: keys.attn_output_gate, ..config.attention()? });
    let linear = Mixer::Linear(GatedDeltaNet {
        key_heads: keys.linear_num_key_heads.0,
        value_heads: keys.linear_num_value_heads.0,
        key_dim: keys.linear_key_head_dim.0,
        value_dim: keys.linear_value_head_dim.0,
        conv_kernel: keys.linear_conv_kernel_dim.0,
    });
    let shared_intermediate = keys.shared_expert_intermediate_size.0;
    config.spec(|layer| {
        let is_full = match config.layer_type(layer) {
            Some(kind) => kind == LayerType::Full,
            None => (layer + 1).is_multiple_of(keys.full_attention_interval.0),
        };
        let mlp = match moe.filter(|_| sparse.contains(layer)) {
            Some(moe) => Mlp::Moe(Moe { shared_intermediate, ..moe }),
            None => config.mlp()?,
        };
        Ok((if is_full { full } else { linear }, mlp))
    })
}
