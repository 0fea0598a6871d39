//! The whole backend against the reference operations, on dummy weights.

use std::sync::Arc;

use terrace_kvcache::Size;
use terrace_model::{Capacity, KvDtype, Model, Quant, Weights, reference};
use terrace_scheduler::{Batch, BlockTables, Chunk};
use terrace_spec::{ModelSpec, Purpose};

use crate::{CpuBackend, CpuOptions, Isa};

const TOKENS: usize = 70;
const VOCAB: usize = 300;

fn weights(keys: &str, quant: Quant) -> Weights {
    let config = format!(
        r#"{{{keys}, "hidden_size": 160, "intermediate_size": 96, "vocab_size": {VOCAB},
            "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}}"#
    );
    Weights::dummy(ModelSpec::from_json(&config, Purpose::Serve).unwrap(), Some(quant)).unwrap()
}

fn tokens() -> Vec<u32> {
    (0..TOKENS).map(|at| (at * at * 7 % VOCAB) as u32).collect()
}

/// The logits of one sequence, computed `step` tokens at a time.
fn logits(weights: &Weights, isa: Isa, threads: usize, step: usize) -> Vec<f32> {
    let (kv_device, kv_dtype) = (Some(Size::Tokens(80)), KvDtype::Auto);
    let capacity =
        Capacity { block_size: 16, kv_device, kv_dtype, max_tokens: TOKENS, max_seqs: 1 };
    let options = CpuOptions { threads, isa, round_like_cuda: false };
    let mut backend = CpuBackend::load(weights, &capacity, options).unwrap();
    let run = |(index, tokens): (usize, &[u32])| {
        let tables = Arc::new(BlockTables::take(backend.info().groups, 5, &mut (0..)));
        let chunk = Chunk::of_tokens(index * step, tokens.into(), tables);
        backend.logits(&Batch { chunks: vec![chunk] }).unwrap()
    };
    tokens().chunks(step).enumerate().flat_map(run).collect()
}

const MODELS: [&str; 3] = [
    r#""model_type": "smollm3", "attention_bias": true, "mlp_bias": true, "no_rope_layers": [0, 1]"#,
    r#""model_type": "qwen3_moe", "num_experts": 19, "num_experts_per_tok": 4, "moe_intermediate_size": 64"#,
    r#""model_type": "granitemoeshared", "shared_intermediate_size": 32, "attention_multiplier": 0.1"#,
];

#[test]
fn every_format_and_instruction_set_agrees_with_the_reference() {
    for (quant, tolerance) in [(Quant::Bf16, 0.003), (Quant::Fp8, 0.02), (Quant::Nvfp4, 0.05)] {
        for (keys, isa) in MODELS.iter().flat_map(|keys| Isa::supported().map(move |it| (keys, it)))
        {
            let weights = weights(keys, quant);
            let expected = reference::logits(&weights, &tokens()).unwrap();
            let expected: Vec<f32> = expected.flatten_all().unwrap().to_vec1().unwrap();
            let found = logits(&weights, isa, 2, TOKENS);
            let total: f32 = found.iter().zip(&expected).map(|(a, b)| (a - b).abs()).sum();
            let mean = total / expected.len() as f32;
            assert!(mean < tolerance, "{quant:?} {isa:?} {keys}: {mean}");
        }
    }
}

#[test]
fn experts_give_the_same_bits_in_any_step_and_on_any_number_of_threads() {
    for quant in [Quant::Bf16, Quant::Fp8, Quant::Nvfp4] {
        let weights = weights(MODELS[1], quant);
        let whole = logits(&weights, Isa::detect(), 1, TOKENS);
        for (threads, step) in [(2, 1), (3, 1), (3, 23)] {
            assert!(
                logits(&weights, Isa::detect(), threads, step) == whole,
                "{quant:?} {threads} {step}"
            );
        }
    }
}
