//! Operations that finish or join the work of those before them, against the CPU.

use serde_json::{Value, json};
use terrace_model::{Capacity, Format, Model, Quant, Weights};
use terrace_scheduler::Sampling;
use terrace_spec::ModelSpec;

use super::agreement::run;
use super::hybrids::{assert_agrees, gemma, qwen, roomy};
use super::{gpu, spec_with};
use crate::chain::chains;
use crate::{CudaBackend, Gpu};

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

/// These weights fill the ring. This does not guard the fence before a stage's release: it passes without it.
#[test]
fn chains_give_the_same_bits_every_time() {
    let Some(gpu) = gpu() else { return };
    let spec = spec_with(json!({
        "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 1, "head_dim": 64,
        "num_attention_heads": 12,
    }));
    let weights = Weights::dummy(spec, Some(Quant::Nvfp4)).unwrap();
    let capacity = Capacity { max_seqs: 1, ..roomy(16) };
    let mut cuda = CudaBackend::load(gpu, &weights, &capacity).unwrap();
    let info = cuda.info().clone();
    let sampling = |_| Sampling { temperature: 1.0, logprobs: Some(0), ..Sampling::default() };
    let mut answer = || run(&mut cuda, (&info, capacity), &[vec![7]], sampling, 2000);
    let first = answer();
    assert!((0..5).all(|_| answer() == first));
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
