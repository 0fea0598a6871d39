//! Qwen3.5, Gemma 4 and gpt-oss against the CPU, with heads of their published sizes.

use serde_json::{Value, json};
use terrace_kvcache::{Bytes, Size};
use terrace_model::{Capacity, KvDtype, Quant, Weights};
use terrace_spec::ModelSpec;

use super::agreement::{TOLERANCE, capacity, mean_difference};
use super::{gpu, spec_with};
use crate::Gpu;
use crate::device::{LEAST_SHARED_BYTES, Target};

fn merged(mut config: Value, changes: Value) -> ModelSpec {
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    spec_with(config)
}

pub(super) fn qwen(changes: Value) -> ModelSpec {
    let config = json!({
        "model_type": "qwen3_5_text", "num_hidden_layers": 3, "num_attention_heads": 6,
        "num_key_value_heads": 1, "linear_num_key_heads": 2, "linear_num_value_heads": 6,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    });
    merged(config, changes)
}

pub(super) fn gemma(changes: Value) -> ModelSpec {
    let config = json!({
        "model_type": "gemma4_text", "num_hidden_layers": 3, "num_attention_heads": 8,
        "num_key_value_heads": 2, "sliding_window": 100, "final_logit_softcapping": 5,
        "hidden_size_per_layer_input": 0, "intermediate_size": 352,
    });
    merged(config, changes)
}

fn gemma_moe(widths: [usize; 3]) -> ModelSpec {
    gemma(json!({
        "attention_k_eq_v": true, "num_global_key_value_heads": 1, "enable_moe_block": true,
        "num_experts": 6, "top_k_experts": 4, "hidden_size": widths[0],
        "intermediate_size": widths[1], "moe_intermediate_size": widths[2],
    }))
}

fn gpt_oss(widths: [usize; 2]) -> ModelSpec {
    spec_with(json!({
        "model_type": "gpt_oss", "num_hidden_layers": 2, "num_attention_heads": 16,
        "num_key_value_heads": 2, "num_local_experts": 6, "swiglu_limit": 1.5,
        "hidden_size": widths[0], "intermediate_size": widths[1],
    }))
}

/// Each family, dense and with experts where it has both.
pub(super) fn families() -> [ModelSpec; 5] {
    [
        qwen(json!({})),
        qwen(json!({
            "model_type": "qwen3_5_moe_text", "num_experts": 512, "num_experts_per_tok": 10,
            "moe_intermediate_size": 32, "shared_expert_intermediate_size": 96,
            "linear_num_value_heads": 4, "attention_bias": true,
        })),
        gemma(json!({
            "num_hidden_layers": 4, "num_key_value_heads": 1, "num_kv_shared_layers": 2,
            "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "full_attention"],
            "use_double_wide_mlp": true, "hidden_size_per_layer_input": 64,
            "vocab_size_per_layer_input": 5003,
        })),
        gemma_moe([576, 352, 96]),
        gpt_oss([576, 160]),
    ]
}

/// With room for the states of all requests.
pub(super) fn roomy(block_size: usize) -> Capacity {
    Capacity { kv_device: Some(Size::Bytes(Bytes(128 << 20))), ..capacity(block_size) }
}

pub(super) fn assert_agrees(
    gpu: &Gpu,
    spec: &ModelSpec,
    quant: Quant,
    capacity: Capacity,
    lengths: &[usize],
) {
    let weights = Weights::dummy(spec.clone(), Some(quant)).unwrap();
    let difference = mean_difference(gpu, &weights, capacity, lengths, false);
    let case = format!("{} with {:?} in {quant:?}", spec.family(), spec.activation);
    println!("{case}: mean logprob difference {difference:.4}");
    assert!(difference <= TOLERANCE, "{case}: {difference}");
}

fn assert_every_format_agrees(specs: &[ModelSpec]) {
    let Some(gpu) = gpu() else { return };
    for spec in specs {
        for quant in [Quant::Bf16, Quant::Fp8, Quant::Nvfp4, Quant::Mxfp4] {
            assert_agrees(&gpu, spec, quant, roomy(16), &[700, 64, 1, 17, 2, 140, 9, 30, 3]);
        }
    }
}

#[test]
fn qwen3_5_agrees_in_every_format() {
    assert_every_format_agrees(&families()[..2]);
}

#[test]
fn gemma4_agrees_in_every_format() {
    assert_every_format_agrees(&families()[2..4]);
}

#[test]
fn gpt_oss_agrees_in_every_format() {
    assert_every_format_agrees(&families()[4..]);
}

#[test]
fn the_published_widths_agree() {
    let Some(gpu) = gpu() else { return };
    assert_agrees(&gpu, &gpt_oss([2880, 2880]), Quant::Mxfp4, roomy(16), &[290, 20, 1]);
    assert_agrees(&gpu, &gemma_moe([2816, 2112, 704]), Quant::Fp8, roomy(16), &[290, 20, 1]);
}

#[test]
fn the_kernels_for_the_smallest_gpus_agree_with_odd_blocks() {
    let Some(mut gpu) = gpu() else { return };
    gpu.target = Target { hopper: false, shared_bytes: LEAST_SHARED_BYTES, ..gpu.target };
    let widest = gemma(json!({"num_attention_heads": 16, "num_key_value_heads": 1}));
    for spec in [qwen(json!({})), widest, gpt_oss([576, 160])] {
        assert_agrees(&gpu, &spec, Quant::Bf16, roomy(7), &[400, 140, 1]);
    }
}

#[test]
fn an_fp8_cache_agrees() {
    let Some(gpu) = gpu() else { return };
    let capacity = Capacity { kv_dtype: KvDtype::Fp8, ..roomy(16) };
    let [qwen, _, gemma, ..] = families();
    for spec in [qwen, gemma] {
        assert_agrees(&gpu, &spec, Quant::Bf16, capacity, &[400, 140, 1]);
    }
}

/// With four multiprocessors, thread blocks take many tiles, and a few sequences count as a large batch.
#[test]
fn the_kernels_for_a_full_load_agree() {
    let Some(gpu) = gpu() else { return };
    let gpu = Gpu { multiprocessors: 4, ..gpu };
    let [qwen, _, gemma, _, gpt_oss] = families();
    let llama = spec_with(json!({"num_hidden_layers": 1, "head_dim": 128}));
    let lengths = [400, 140, 1, 33, 250, 16, 90];
    let mut cases =
        vec![(&llama, Quant::Bf16, KvDtype::Fp8, 16), (&llama, Quant::Bf16, KvDtype::Fp8, 7)];
    for (spec, quant) in [(&qwen, Quant::Nvfp4), (&gemma, Quant::Bf16), (&gpt_oss, Quant::Mxfp4)] {
        cases.extend([(spec, quant, KvDtype::Auto, 16), (spec, Quant::Bf16, KvDtype::Auto, 7)]);
    }
    for (spec, quant, kv_dtype, block_size) in cases {
        assert_agrees(&gpu, spec, quant, Capacity { kv_dtype, ..roomy(block_size) }, &lengths);
    }
}
