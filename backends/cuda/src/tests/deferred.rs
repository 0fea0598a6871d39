//! Operations that finish or join the work of those before them, against the CPU.

use serde_json::{Value, json};
use terrace_model::{Capacity, Format, Quant};
use terrace_spec::ModelSpec;

use super::hybrids::{assert_agrees, gemma, qwen, roomy};
use super::{gpu, spec_with};
use crate::Gpu;
use crate::chain::chains;

/// Rows of 1,280 and 2,304 columns end within a stripe of `chain.cu`, and leave some of its warps idle.
fn sizes(mut config: Value) -> Value {
    (config["hidden_size"], config["intermediate_size"]) = (1280.into(), 2304.into());
    config["vocab_size"] = 5004.into();
    config
}

pub(super) fn llama(layers: usize, biases: bool) -> ModelSpec {
    spec_with(sizes(json!({
        "num_attention_heads": 12, "head_dim": 64, "num_hidden_layers": layers,
        "attention_bias": biases, "mlp_bias": biases,
    })))
}

/// Other kernels come between their matmuls.
fn hybrids() -> [ModelSpec; 2] {
    [qwen(sizes(json!({}))), gemma(sizes(json!({"num_hidden_layers": 2})))]
}

fn assert_one_stream_agrees(gpu: &Gpu, spec: &ModelSpec, quant: Quant) {
    assert_eq!(chains(spec, gpu.target, &[Format::Fp8]), gpu.target.shared_bytes > 224 << 10);
    assert_agrees(gpu, spec, quant, Capacity { max_seqs: 1, ..roomy(16) }, &[20]);
}

#[test]
fn chains_agree() {
    let Some(gpu) = gpu() else { return };
    assert_one_stream_agrees(&gpu, &llama(2, true), Quant::Fp8);
    // A block then has more pairs of rows than threads.
    assert_one_stream_agrees(&Gpu { multiprocessors: 3, ..gpu }, &llama(2, true), Quant::Nvfp4);
}

#[test]
fn chains_of_hybrid_models_agree() {
    let Some(gpu) = gpu() else { return };
    hybrids().iter().for_each(|spec| assert_one_stream_agrees(&gpu, spec, Quant::Nvfp4));
}

/// Steps of up to 64 tokens have too few tiles to fill the GPU, so their matmuls are split.
fn assert_splits_agree(spec: &ModelSpec, quant: Quant) {
    let Some(gpu) = gpu() else { return };
    let capacity = Capacity { max_tokens: 64, max_seqs: 40, ..roomy(16) };
    assert_agrees(&gpu, spec, quant, capacity, &[[150].as_slice(), &[6; 36]].concat());
}

#[test]
fn norms_and_rope_add_up_split_matmuls() {
    assert_splits_agree(&llama(2, false), Quant::Fp8);
}

#[test]
fn hybrid_models_add_up_split_matmuls() {
    hybrids().iter().for_each(|spec| assert_splits_agree(spec, Quant::Nvfp4));
}
