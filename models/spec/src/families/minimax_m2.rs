//! MiniMax-M2: grouped-query attention, and experts in every layer.

use serde::Deserialize;
use serde_json::json;

use super::family::Family;
use crate::config::{Config, Count};
use crate::{Mixer, Mlp, ModelSpec, Moe};

pub(super) const MINIMAX_M2: Family = Family {
    model_type: "minimax_m2",
    classes: &["MiniMaxM2ForCausalLM"],
    defaults: || json!({"shared_intermediate_size": 0}),
    spec,
    tensors: &[],
    honours: &[],
};

#[derive(Deserialize)]
struct Keys {
    shared_intermediate_size: Count,
}

fn spec(config: &Config) -> Result<ModelSpec, String> {
    let shared_intermediate = config.read::<Keys>()?.shared_intermediate_size.0;
    let moe = Moe { shared_intermediate, ..config.moe()? };
    config.spec(|_| Ok((Mixer::Attention(config.attention()?), Mlp::Moe(moe))))
}
