//! `terrace eval` and `terrace bench`.

use std::path::Path;

use serde_json::{Value, json};

use crate::process::{TINY, shape, terrace};

pub(crate) fn report(arguments: &str) -> Value {
    let output = terrace(&format!("{arguments} --json")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

#[tokio::test]
async fn quantizing_smollm2_keeps_within_its_limits_of_divergence() {
    let text = Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared/text/wikitext2-test-head.txt");
    if !text.exists() {
        return crate::skip(format_args!("{} is absent", text.display()));
    }
    let Some(folder) = crate::smol().await else { return };
    for (quant, limit) in [("fp8", 0.02), ("nvfp4", 0.16)] {
        let found = report(&format!("eval {folder} --text {} --quant {quant}", text.display()));
        let number = |key: &str| found[key].as_f64().unwrap();
        assert!((number("reference_perplexity") - 21.19).abs() < 0.02, "{found}");
        assert!(number("kl") > limit / 4.0 && number("kl") <= limit, "{found}");
    }
}

#[test]
fn eval_reports_the_cost_of_an_fp8_cache() {
    let eval = |flags: &str| report(&format!("eval {TINY} --text LICENSE --window 100 {flags}"));
    let (plain, fp8) = (eval(""), eval("--kv-cache-dtype fp8"));
    assert_eq!((&plain["kl"], &plain["perplexity"]), (&json!(0.0), &fp8["reference_perplexity"]));
    assert!((0.0001..0.1).contains(&fp8["kl"].as_f64().unwrap()), "{fp8}");
}

#[test]
fn bench_reports_weights_that_shrink_with_their_format() {
    let folder = shape(json!({"vocab_size": 32, "hidden_size": 256, "intermediate_size": 512}));
    let bytes = ["bf16", "fp8", "nvfp4", "mxfp4"].map(|quant| {
        let flags = format!(
            "--load-format dummy --backend cpu --quant {quant} --prompt 8 --gen 2 --batch 2"
        );
        let found = report(&format!("bench {} {flags}", folder.path().display()));
        assert!(found["prefill_tokens_per_s"].is_f64() && found["decode_tokens_per_s"].is_f64());
        found["weight_bytes"].as_f64().unwrap()
    });
    assert!(bytes[1] < 0.53 * bytes[0] && bytes[2] < 0.31 * bytes[0], "{bytes:?}");
    assert!(bytes[3] < 0.96 * bytes[2], "{bytes:?}");
}

#[test]
fn bench_names_the_flag_that_is_in_its_way() {
    for (flags, cause) in [
        ("--prompt 0 --gen 0", "nothing to measure"),
        ("--prompt 8 --gen 4 --batch 4 --max-num-seqs 2", "--max-num-seqs"),
        ("--prompt 20 --gen 4 --batch 4 --kv-device 64tok", "128 tokens, but it holds 64"),
        ("--prompt 64 --gen 64 --kv-device 16tok", "prefill's token and --gen more"),
        ("--prompt 100000 --kv-device 16tok", "at least one of output\n"),
    ] {
        let output = terrace(&format!("bench {TINY} --backend cpu {flags}")).output().unwrap();
        let log = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && log.contains(cause), "{flags}: {log}");
    }
}
