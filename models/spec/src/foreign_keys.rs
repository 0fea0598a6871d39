//! Refuses the keys that ask a family for something that it does not do.
//!
//! Published configurations are full of keys that only their trainers read, so an unknown key is
//! ignored. Those here change the arithmetic in some family of `transformers` or vLLM. Each may be
//! present only with a value that changes nothing, or that the spec has taken up.

use serde_json::json;

use crate::config::{Config, LayerType};
use crate::{Activation, Attention, Mixer, ModelSpec, Purpose};

/// Keys that change nothing only if they are false, zero or empty.
const SWITCHES: &[&str] = &[
    "add_bias_linear",
    "alibi",
    "apply_residual_connection_post_layernorm",
    "attention_k_eq_v",
    "attention_sinks",
    "attn_logit_softcapping",
    "attn_output_gate",
    "attn_temperature_tuning",
    "clip_qkv",
    "dual_chunk_attention_config",
    "enable_moe_block",
    "final_logit_softcapping",
    "first_k_dense_replace",
    "hidden_size_per_layer_input",
    "kv_lora_rank",
    "llama_4_scaling",
    "lm_head_bias",
    "n_shared_experts",
    "num_kv_shared_layers",
    "parallel_attn",
    "per_layer_config",
    "q_lora_rank",
    "rope_interleave",
    "rope_interleaved",
    "rope_local_base_freq",
    "scale_depth",
    "shared_expert_intermediate_size",
    "sliding_window_pattern",
    "swiglu_limit",
    "use_mrope",
    "use_parallel_residual",
    "use_routing_bias",
];

/// Keys that change nothing only if they are one.
const FACTORS: &[&str] = &[
    "logit_scale",
    "n_group",
    "partial_rotary_factor",
    "rope_ratio",
    "rotary_pct",
    "routed_scaling_factor",
    "scale_emb",
    "topk_group",
];

const EXPERT_COUNTS: [&str; 3] = ["num_experts", "num_local_experts", "n_routed_experts"];

/// Refuses what would make even the time of the model wrong.
pub(crate) fn check_layers(
    config: &Config,
    spec: &ModelSpec,
    purpose: Purpose,
) -> Result<(), String> {
    let keys = &config.keys;
    if keys.get("index_topk").is_some() {
        return Err("sparse attention (`index_topk`) is not modelled".into());
    }
    // A server sees from the tensors whether there really are experts.
    let is_dense = purpose == Purpose::Simulate && spec.moe().is_none();
    let has_experts = |key: &&str| keys[key].as_u64().is_some_and(|count| count > 1);
    if let Some(key) = EXPERT_COUNTS.into_iter().find(has_experts).filter(|_| is_dense) {
        return Err(format!("`{key}` is {}, but no layer of this model has experts", keys[key]));
    }
    for (index, layer) in spec.layers.iter().enumerate() {
        let built = match layer.mixer {
            Mixer::Linear(_) => LayerType::Linear,
            mixer if mixer.window().is_some() => LayerType::Sliding,
            _ => LayerType::Full,
        };
        if config.layer_type(index).is_some_and(|stated| stated != built) {
            let stated = &keys["layer_types"][index];
            return Err(format!("`layer_types` has {stated}, which this family does not support"));
        }
    }
    Ok(())
}

/// Refuses what would make the output of a served model wrong.
pub(crate) fn check_arithmetic(
    config: &Config,
    spec: &ModelSpec,
    honoured: &[&str],
) -> Result<(), String> {
    let attention = spec.attentions().next().ok_or("`layer_types` has no layer of attention")?;
    let (moe, dim) = (spec.moe(), attention.heads.dim);
    for Attention { heads, rope, .. } in spec.attentions() {
        let rotated = rope.map_or(0, |rope| rope.rotary_dim(heads.dim));
        if let Some(odd) = [heads.dim, rotated].into_iter().find(|dim| !dim.is_multiple_of(2)) {
            return Err(format!("`head_dim` gives RoPE {odd} dimensions; it needs an even number"));
        }
    }
    let rotates = |layer: usize| {
        u8::from(spec.layers[layer].mixer.attention().is_some_and(|it| it.rope.is_some()))
    };
    for (key, value) in config.keys.as_object().into_iter().flatten() {
        let is =
            |number: f32| value.as_f64().is_some_and(|v| (v as f32 / number - 1.0).abs() < 1e-6);
        let is_off = [json!(false), json!(0), json!(0.0), json!({}), json!([])].contains(value);
        let is_honoured = match key.as_str() {
            key if honoured.contains(&key) => true,
            key if SWITCHES.contains(&key) => is_off,
            key if FACTORS.contains(&key) => is(1.0),
            "hidden_act" | "hidden_activation" if spec.activation == Activation::GeluTanh => {
                value == "gelu_pytorch_tanh" || value == "gelu_new"
            }
            "hidden_act" | "hidden_activation" | "output_gate_type" => {
                value == "silu" || value == "swish"
            }
            // Only the tokens of an image see later ones.
            "use_bidirectional_attention" => is_off || value == "vision",
            "position_embedding_type" => value == "rope",
            "scoring_func" => value == "softmax",
            "attention_chunk_size" | "interleaved_sliding_window" => {
                is_off || value.as_u64().is_some_and(|keys| keys >= spec.max_context as u64)
            }
            "is_causal" => value == true,
            "attention_bias" | "qkv_bias" | "bias" | "use_bias" => is_off || attention.qkv_bias,
            "attention_out_bias" => is_off || attention.output_bias,
            "mlp_bias" => is_off || spec.layers[0].mlp.has_bias(),
            "use_qk_norm" | "qk_layernorm" | "qk_norm" => is_off || attention.qk_norm,
            "rotary_dim" | "v_head_dim" => is(dim as f32),
            "query_pre_attn_scalar" => is(attention.scale.powi(-2)),
            "attention_multiplier" => is(attention.scale),
            "embedding_multiplier" => is(spec.embedding_scale),
            "residual_multiplier" => is(spec.residual_scale),
            "logits_scaling" => is(spec.logit_scale.recip()),
            "no_rope_layers" => (0..spec.layers.len()).all(|layer| value[layer] == rotates(layer)),
            "norm_topk_prob" => moe.is_none_or(|moe| *value == moe.renormalize),
            "shared_intermediate_size" => {
                is(moe.map_or(0, |m| m.shared_intermediate) as f32) || is_off
            }
            _ => true,
        };
        if !is_honoured {
            return Err(format!("`{key}: {value}` is not supported for this family"));
        }
    }
    Ok(())
}
