//! What a released version wrote still opens. The files are in `fixtures/released`.

use std::fs;

use serde_json::json;

use crate::process::{Served, TINY};
use crate::quality::report;

const FOLDER: &str = "tests/serve/fixtures/released/0.1.0";

#[tokio::test]
async fn a_disk_cache_is_hit_and_gives_the_answer_that_computing_gives() {
    let copy = tempfile::tempdir().unwrap();
    for file in fs::read_dir(format!("{FOLDER}/disk")).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), copy.path().join(file.file_name())).unwrap();
    }
    let disk = format!("--kv-disk 64MiB --kv-disk-dir {} --kv-load always", copy.path().display());
    let server = Served::new(&format!("{TINY} --config {FOLDER}/config.toml {disk}"));
    let prompt: Vec<u64> = (0..200).map(|at| 3 + at * at % 90).collect();
    let loaded = server.answer(&prompt).await;
    assert_eq!(loaded.hits, [0, 0, 0, 192]);
    let computed = server.answer_with(&prompt, json!({"cache_salt": "other"})).await;
    // The blocks may come from another instruction set, so only the tokens must be equal.
    let tokens = |answer: &serde_json::Value| -> Vec<String> {
        let steps = answer.as_array().unwrap().iter();
        steps.flat_map(|step| step.as_object().unwrap().keys().cloned()).collect()
    };
    assert_eq!(tokens(&loaded.tokens), tokens(&computed.tokens));
}

#[test]
fn a_quantized_checkpoint_is_still_close_to_its_original() {
    let flags = format!("--reference {TINY} --backend cpu --text LICENSE --window 100");
    let kl = report(&format!("eval {FOLDER}/quantized {flags}"))["kl"].as_f64().unwrap();
    assert!((0.001..0.15).contains(&kl), "{kl}");
}

#[test]
fn a_recording_is_simulated_whole_with_a_profile_and_prices() {
    let trace = format!("{FOLDER}/recorded.jsonl");
    let rows = fs::read_to_string(&trace).unwrap().lines().count() - 1;
    let machine = format!("--hardware {FOLDER}/h100.toml --prices {FOLDER}/prices.toml");
    let simulated = report(&format!("simulate {trace} --model Llama-3.1-8B {machine}"));
    assert_eq!(simulated["completed"], rows);
}

#[test]
fn reports_can_be_compared() {
    let diff = report(&format!("diff {FOLDER}/replay.json {FOLDER}/simulate.json"));
    let replay = fs::read_to_string(format!("{FOLDER}/replay.json")).unwrap();
    let median = &serde_json::from_str::<serde_json::Value>(&replay).unwrap()["ttft_ms"]["p50"];
    assert!(median.is_number() && diff.to_string().contains(&median.to_string()), "{diff}");
}
