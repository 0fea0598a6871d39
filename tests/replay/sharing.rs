//! A real server counts the prompt lengths and the cache hits that the trace predicts.

use serde_json::Value;

use crate::{Desk, count, predicted_hits, repository};

const REAL_TOKENIZER: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

#[track_caller]
fn assert_within_5_percent(reported: &Value, predicted: u64) {
    assert!(count(reported).abs_diff(predicted) * 20 <= predicted, "{reported} for {predicted}");
}

#[test]
fn a_shrunk_slice_of_mooncake_gets_the_predicted_hits() {
    let mooncake = repository().join("../shared/traces/mooncake/conversation_trace.jsonl");
    if !mooncake.exists() {
        assert_ne!(std::env::var("CI").as_deref(), Ok("true"), "{mooncake:?} is missing");
        return eprintln!("skipped: {mooncake:?} is absent");
    }
    let desk = Desk::new();
    desk.write("mooncake.jsonl", std::fs::read(mooncake).unwrap());
    desk.run("trace convert mooncake.jsonl --limit 1000 --shrink-to 3000 -o slice.jsonl");
    let predicted: u64 = predicted_hits(&desk.lines("slice.jsonl")).iter().sum();

    let server = desk.serve("");
    let report = desk.json(&format!(
        "replay mooncake.jsonl --limit 1000 --shrink-to 3000 --concurrency 2 --url {}",
        server.url
    ));
    assert_eq!(report["completed"], 1000);
    assert_eq!(report["prompt_drift"]["requests"], 0);
    assert!(predicted * 10 > count(&report["input_tokens"]), "the slice shares too little");
    assert_within_5_percent(&report["cached_tokens"], predicted);
    assert_within_5_percent(&report["expected_cached_tokens"], predicted);
}

/// Replays the chat sample as ids, text and chat, with `tokenizer` and with the server's
/// `/tokenize`. One server takes all the runs, so each must also miss the cache of those before.
fn check_every_kind_of_prompt(desk: &Desk, url: &str, tokenizer: &str) {
    desk.run("trace convert traces/samples/chat.jsonl --limit 30 --max-output 2 -o chat.jsonl");
    let trace = desk.lines("chat.jsonl");
    let predicted: u64 = predicted_hits(&trace).iter().sum();
    let mut seed = 0;
    for counter in [format!("--tokenizer {tokenizer}"), String::new()] {
        for kind in ["--prompt-format ids", "--prompt-format text", "--endpoint chat"] {
            seed += 1;
            let flags = format!("{counter} {kind} --reuse-cache --seed {seed}");
            desk.run(&format!(
                "replay chat.jsonl --concurrency 1 --ignore-turns --rows rows --url {url} {flags}"
            ));
            let rows = desk.lines("rows");
            assert_eq!(rows.len(), 30);
            for (row, request) in rows.iter().zip(&trace[1..]) {
                assert_eq!(row["input_tokens"], request["input_tokens"], "{flags}");
                assert_eq!(row["output_tokens"], request["output_tokens"], "{flags}");
            }
            // An earlier run may have left the template's opening in the cache.
            for row in &rows[1..] {
                assert_eq!(row["cached_tokens"], row["expected_cached_tokens"], "{flags}: {row}");
            }
            let cached: u64 = rows.iter().map(|row| count(&row["cached_tokens"])).sum();
            assert_within_5_percent(&cached.into(), predicted);
        }
    }
}

#[test]
fn lengths_and_hits_are_exact_with_the_synthetic_tokenizer() {
    let desk = Desk::new();
    check_every_kind_of_prompt(&desk, &desk.serve("").url, "model");
}

#[test]
fn lengths_and_hits_are_exact_with_a_real_tokenizer_and_chat_template() {
    let desk = Desk::with_vocabulary(49_152);
    let server = desk.serve(&format!("--tokenizer {REAL_TOKENIZER}"));
    check_every_kind_of_prompt(&desk, &server.url, REAL_TOKENIZER);
}

#[test]
fn a_model_that_knows_only_bytes_gets_prompts_of_the_right_length() {
    let desk = Desk::with_vocabulary(256);
    let server = desk.serve("");
    let load = "--isl 100 --osl 2 --requests 3 --concurrency 1";
    assert_eq!(desk.json(&format!("replay {load} --url {}", server.url))["input_tokens"], 300);
}

#[test]
fn a_second_run_hits_the_cache_of_the_first_only_when_asked() {
    let desk = Desk::new();
    let server = desk.serve("");
    let load =
        format!("replay --isl 100 --osl 1 --requests 5 --concurrency 1 --url {}", server.url);
    let cached = ["", "", "--reuse-cache", "--reuse-cache"]
        .map(|flag| count(&desk.json(&format!("{load} {flag}"))["cached_tokens"]));
    assert_eq!(cached, [0, 0, 0, 5 * 96]);
}
