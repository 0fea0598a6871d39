//! Llama, which the other families are described against.

use serde_json::json;

use super::family::Family;
use crate::config::Config;
use crate::{Mixer, ModelSpec, TensorNames};

pub(super) const LLAMA: Family = Family {
    model_type: "llama",
    classes: &["LlamaForCausalLM"],
    defaults: || json!({}),
    spec,
    tensors: &[TensorNames::LLAMA],
    honours: &[],
};

fn spec(config: &Config) -> Result<ModelSpec, String> {
    config.spec(|_| Ok((Mixer::Attention(config.biased_attention()?), config.biased_mlp()?)))
}
