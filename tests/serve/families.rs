//! Each family against `transformers` in float32. See `fixtures/make_models.py`.
//!
//! `TERRACE_TEST_BACKEND` can put these on a GPU.

use serde_json::json;
use terrace_model::{LoadFormat, Weights, reference};

use crate::checkpoints::{Expected, assert_agrees, fixture, serve};
use crate::process::{Served, shape};
use crate::tiers::converse;

const FAMILIES: [&str; 21] = [
    "llama",
    "own-head",
    "mistral",
    "ministral",
    "mixtral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "smollm3",
    "granite",
    "granitemoe",
    "granitemoeshared",
    "qwen3_5",
    "qwen3_5-wrapped",
    "qwen3_5_moe",
    "qwen3_5_moe-wrapped",
    "gemma4",
    "gemma4-wrapped",
    "gemma4-moe",
    "gpt_oss-bf16",
    "gpt_oss",
];

#[test]
fn the_reference_operations_agree_on_every_token() {
    for name in FAMILIES {
        let weights = Weights::open(&fixture(name), LoadFormat::Auto, None).unwrap();
        let Expected { ids, logprobs, .. } = Expected::of(name);
        let logits = reference::logits(&weights, &ids).unwrap().to_vec2::<f32>().unwrap();
        for ((logits, &next), expected) in logits.iter().zip(&ids[1..]).zip(logprobs) {
            let total: f64 = logits.iter().map(|&logit| f64::from(logit).exp()).sum();
            let found = f64::from(logits[next as usize]) - total.ln();
            assert!((found - expected).abs() < 1e-3, "{name}: {found} for {expected}");
        }
    }
}

#[tokio::test]
async fn every_family_agrees_whole_in_chunks_and_a_token_at_a_time() {
    for name in FAMILIES {
        for flags in
            ["", "--max-num-batched-tokens 25 --block-size 7", "--max-num-batched-tokens 1"]
        {
            let tolerance = match name {
                // The CPU rounds the inputs of FP4 products to bytes.
                "gpt_oss" => 0.03,
                "gpt_oss-bf16" => 0.004,
                _ => 0.002,
            };
            assert_agrees(name, &serve(&fixture(name), flags), tolerance).await;
        }
    }
}

#[tokio::test]
async fn experts_give_the_same_answers_through_pools_and_tiers() {
    // A GPU rounds by the size of its batch, which now and then changes a token's experts.
    let top_k = if std::env::var_os("TERRACE_TEST_BACKEND").is_some() { 8 } else { 2 };
    let model = shape(json!({"model_type": "mixtral", "num_experts_per_tok": top_k}));
    let start = |flags: &str| Served::new(&Served::dummy_flags(model.path(), flags));
    let disk = tempfile::tempdir().unwrap();
    let server = start(&format!(
        "--prefill-workers 1 --decode-workers 1 --kv-transfer layerwise --kv-device 1000tok \
         --kv-host 2000tok --kv-disk 64MiB --kv-disk-dir {} --max-num-batched-tokens 100",
        disk.path().display()
    ));
    let hits = converse(&server, &start("")).await;
    assert!(hits[1] + hits[3] > 0, "{hits:?}");
}
