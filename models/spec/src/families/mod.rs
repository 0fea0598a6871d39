//! The families of models, a file for each, and the choice among them.

mod deepseek_v3;
mod family;
mod gemma4;
mod glm4_moe;
mod gpt_oss;
mod granite;
mod granitemoe;
mod llama;
mod minimax_m2;
mod mistral;
mod mixtral;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen3_moe;
mod smollm3;

use serde_json::Value;

pub(crate) use self::family::Family;
use crate::Purpose;

const FAMILIES: &[Family] = &[
    llama::LLAMA,
    mistral::MISTRAL,
    mistral::MINISTRAL,
    mixtral::MIXTRAL,
    qwen2::QWEN2,
    qwen3::QWEN3,
    qwen3_moe::QWEN3_MOE,
    smollm3::SMOLLM3,
    granite::GRANITE,
    granitemoe::GRANITEMOE,
    granitemoe::GRANITEMOE_SHARED,
    qwen3_5::QWEN3_5,
    qwen3_5::QWEN3_5_MOE,
    gemma4::GEMMA4,
    gpt_oss::GPT_OSS,
    qwen3_5::QWEN3_NEXT,
    deepseek_v3::DEEPSEEK_V3,
    deepseek_v3::KIMI_K2,
    glm4_moe::GLM4_MOE,
    minimax_m2::MINIMAX_M2,
];

/// The family of `text`, which is `outer` or a part of it.
pub(crate) fn find(outer: &Value, text: &Value, purpose: Purpose) -> Result<Family, String> {
    let (kind, class) = (text["model_type"].as_str(), text["architectures"][0].as_str());
    let name = class.or(kind).ok_or("neither `model_type` nor `architectures` is given")?;
    let usable =
        FAMILIES.iter().filter(|family| purpose == Purpose::Simulate || !family.tensors.is_empty());
    // What is around a text model decides the names of its tensors, and what it is used for.
    let is_wrapper_known = |family: &Family| {
        let (wrapper, class) = (outer["model_type"].as_str(), outer["architectures"][0].as_str());
        wrapper.is_some_and(|it| family.model_type.strip_suffix("_text") == Some(it))
            && class.is_none_or(|class| family.classes.contains(&class))
    };
    let is_wrapped = purpose == Purpose::Serve && outer["text_config"].is_object();
    let found = usable.clone().find(|family| {
        kind.is_none_or(|kind| kind == family.model_type)
            && class.is_none_or(|class| family.classes.contains(&class))
            && (!is_wrapped || is_wrapper_known(family))
    });
    found.copied().ok_or_else(|| {
        format!(
            "architecture `{}` (model type `{}`) is not {}; these types are: {}",
            outer["architectures"][0].as_str().unwrap_or(name),
            outer["model_type"].as_str().filter(|_| is_wrapped).or(kind).unwrap_or("none"),
            if purpose == Purpose::Serve { "supported" } else { "modelled" },
            usable.map(|family| family.model_type).collect::<Vec<_>>().join(", ")
        )
    })
}
