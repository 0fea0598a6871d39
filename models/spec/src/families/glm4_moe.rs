//! GLM-4.5: grouped-query attention, with the experts of DeepSeek-V3.

use serde_json::json;

use super::deepseek_v3::MlpKeys;
use super::family::Family;
use crate::config::Config;
use crate::{Mixer, ModelSpec};

pub(super) const GLM4_MOE: Family = Family {
    model_type: "glm4_moe",
    classes: &["Glm4MoeForCausalLM"],
    defaults: || json!({}),
    spec,
    tensors: &[],
    honours: &[],
};

fn spec(config: &Config) -> Result<ModelSpec, String> {
    let mlps: MlpKeys = config.read()?;
    config.spec(|layer| Ok((Mixer::Attention(config.attention()?), mlps.mlp(config, layer)?)))
}
