//! gpt-oss: a window in every other layer, and experts in all.

use serde_json::json;

use super::family::Family;
use crate::config::Config;
use crate::{Attention, Mixer, Mlp, ModelSpec};

pub(super) const GPT_OSS: Family = Family {
    model_type: "gpt_oss",
    classes: &["GptOssForCausalLM"],
    defaults: || json!({"sliding_window": 128}),
    spec,
    tensors: &[],
};

fn spec(config: &Config) -> Result<ModelSpec, String> {
    config.spec(|layer| {
        let window = config.window(layer, layer.is_multiple_of(2))?;
        Ok((Mixer::Attention(Attention { window, ..config.attention()? }), Mlp::Moe(config.moe()?)))
    })
}
