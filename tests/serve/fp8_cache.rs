//! The scales of an FP8 KV cache. `TERRACE_TEST_BACKEND` can put these on a GPU.

use std::path::Path;

use safetensors::Dtype;
use tempfile::TempDir;
use terrace_model::KvDtype;

use crate::checkpoints::{Expected, difference, fixture, namespace, rewritten, serve};
use crate::process::terrace;
use crate::reference::prompt_logprobs;

const FP8: &str = "--kv-cache-dtype fp8";
/// Three bits of mantissa cost the tiny models 0.07 to 0.1, and saturating costs far more.
const TOLERANCE: f64 = 0.15;

/// The tiny Qwen3, which has two key heads, with scales in its first layer's attention.
fn with_scales(scales: &[(&str, &[f32])]) -> TempDir {
    rewritten("qwen3", |tensors| {
        for (name, values) in scales {
            let bytes = values.iter().flat_map(|value| value.to_le_bytes()).collect();
            let name = format!("model.layers.0.self_attn.{name}");
            tensors.insert(name, (Dtype::F32, vec![values.len()], bytes));
        }
    })
}

#[tokio::test]
async fn keys_and_values_in_the_thousands_or_thousandths_keep_their_precision() {
    for steps in ["", "--max-num-batched-tokens 1"] {
        let server = serve(&fixture("large-keys"), &format!("{FP8} {steps}"));
        assert!(difference("large-keys", &server).await < TOLERANCE);
    }
}

#[tokio::test]
async fn a_checkpoint_sets_how_values_round_but_cannot_make_them_saturate() {
    let ids = Expected::of("qwen3").ids;
    let logprobs = async |folder: &Path| {
        let server = serve(folder, FP8);
        assert!(difference("qwen3", &server).await < TOLERANCE);
        prompt_logprobs(&server, &ids).await
    };
    let compressed = with_scales(&[("k_scale", &[0.07]), ("v_scale", &[0.3])]);
    let modelopt = with_scales(&[("k_proj.k_scale", &[0.07; 2]), ("v_proj.v_scale", &[0.3])]);
    let scaled = logprobs(compressed.path()).await;
    assert_ne!(scaled, logprobs(&fixture("qwen3")).await);
    assert_eq!(scaled, logprobs(modelopt.path()).await);
    logprobs(with_scales(&[("kv_scale", &[1e-5, 1e4])]).path()).await;
}

#[test]
fn scales_are_part_of_the_block_hashes_of_an_fp8_cache_alone() {
    let (plain, scaled) = (fixture("qwen3"), with_scales(&[("v_scale", &[0.3])]));
    assert_ne!(namespace(&plain, KvDtype::Fp8), namespace(scaled.path(), KvDtype::Fp8));
    assert_eq!(namespace(&plain, KvDtype::Auto), namespace(scaled.path(), KvDtype::Auto));
}

#[test]
fn a_scale_that_cannot_be_used_is_refused_by_name() {
    for scales in [&[0.0][..], &[f32::NAN], &[1.0; 3]] {
        let folder = with_scales(&[("k_scale", scales)]);
        let bench =
            format!("bench {} --backend cpu --prompt 2 --gen 2 {FP8}", folder.path().display());
        let output = terrace(&bench).output().unwrap();
        let log = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(1) && log.contains("self_attn.k_scale`"), "{log}");
    }
}
