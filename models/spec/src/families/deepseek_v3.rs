//! DeepSeek-V3 and Kimi K2: latent attention, and experts after a few dense layers.

use serde::Deserialize;
use serde_json::json;

use super::family::Family;
use crate::config::{Config, Count, Size};
use crate::{Mixer, Mlp, ModelSpec, Moe};

pub(super) const DEEPSEEK_V3: Family = Family {
    model_type: "deepseek_v3",
    classes: &["DeepseekV3ForCausalLM"],
    defaults: || json!({}),
    spec,
    tensors: &[],
    honours: &[],
};

pub(super) const KIMI_K2: Family = Family { model_type: "kimi_k2", ..DEEPSEEK_V3 };

#[derive(Deserialize)]
struct Keys {
    #[serde(default)]
    q_lora_rank: Count,
    kv_lora_rank: Size,
    qk_nope_head_dim: Size,
    qk_rope_head_dim: Size,
    v_head_dim: Size,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct MlpKeys {
    first_k_dense_replace: usize,
    moe_layer_freq: usize,
    n_shared_experts: Count,
}

impl MlpKeys {
    pub(super) fn mlp(&self, config: &Config, layer: usize) -> Result<Mlp, String> {
        if layer < self.first_k_dense_replace || !layer.is_multiple_of(self.moe_layer_freq.max(1)) {
            return config.mlp();
        }
        let moe = config.moe()?;
        Ok(Mlp::Moe(Moe { shared_intermediate: self.n_shared_experts.0 * moe.intermediate, ..moe }))
    }
}

fn spec(config: &Config) -> Result<ModelSpec, String> {
    let (keys, mlps): (Keys, MlpKeys) = (config.read()?, config.read()?);
    let mixer = Mixer::Latent {
        heads: config.query_heads(),
        q_rank: Some(keys.q_lora_rank.0).filter(|&rank| rank > 0),
        kv_rank: keys.kv_lora_rank.0,
        nope_dim: keys.qk_nope_head_dim.0,
        rope_dim: keys.qk_rope_head_dim.0,
        value_dim: keys.v_head_dim.0,
    };
    config.spec(|layer| Ok((mixer, mlps.mlp(config, layer)?)))
}
