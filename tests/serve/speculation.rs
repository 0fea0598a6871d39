//! A server that speculates gives the answers of one that does not.
//!
//! `TERRACE_TEST_BACKEND` can put these on a GPU.

use std::collections::BTreeMap;

use futures::future::join_all;
use serde_json::{Value, json};

use crate::checkpoints::fixture;
use crate::client::{Client, prompt, until, with};
use crate::process::{Served, TINY, shape, terrace};

const NGRAM: &str = r#"--speculative-config {"method":"ngram","num_speculative_tokens":4,"prompt_lookup_min":1,"prompt_lookup_max":4,"fixed_length":true}"#;

fn draft_model(folder: impl std::fmt::Display, more: &str) -> String {
    format!(
        r#"--speculative-config {{"model":"{folder}","num_speculative_tokens":4,"fixed_length":true{more}}}"#
    )
}

fn is_on_cpu() -> bool {
    std::env::var_os("TERRACE_TEST_BACKEND").is_none()
}

fn serve(folder: impl std::fmt::Display, flags: &str) -> Served {
    let backend = std::env::var("TERRACE_TEST_BACKEND").unwrap_or("cpu".into());
    let device = if flags.contains("--kv-device") { "" } else { "--kv-device 16MiB" };
    Served::new(&format!(
        "{folder} --tokenizer {TINY} --backend {backend} --threads 1 {device} {flags}"
    ))
}

/// The tokens in drafts, and those of them that were accepted.
async fn drafted(server: &Client) -> [f64; 2] {
    [
        server.metric("vllm:spec_decode_num_draft_tokens_total").await,
        server.metric("vllm:spec_decode_num_accepted_tokens_total").await,
    ]
}

async fn assert_some_accepted_and_some_not(server: &Client, case: &str) {
    let [all, accepted] = drafted(server).await;
    assert!(0.0 < accepted && accepted < all, "{case}: {accepted} of {all}");
}

/// A request whose answer is mostly `a` and `b`, so that a lookup is often right and often wrong.
fn request(seed: u64, more: Value) -> Value {
    let prompt: Vec<_> =
        prompt(seed, 20 + 37 * seed as usize % 90).iter().map(|id| id % 256).collect();
    let body = json!({
        "prompt": prompt, "max_tokens": 70, "seed": seed, "logprobs": 2, "ignore_eos": true,
        "logit_bias": {"66": 12, "67": 12},
    });
    with(body, more)
}

/// Checks that two replies have the same tokens. Their logprobs are the same to the bit on a CPU. On
/// a GPU they are near, and a near tie may part the texts.
#[track_caller]
fn assert_same_answer(found: &Value, expected: &Value, case: &Value) {
    if is_on_cpu() {
        assert_eq!(found["choices"], expected["choices"], "{case}");
        return assert_eq!(
            found["usage"]["completion_tokens"],
            expected["usage"]["completion_tokens"]
        );
    }
    let steps = |reply: &Value| {
        let list = |key: &str| reply["choices"][0]["logprobs"][key].as_array().unwrap().clone();
        list("tokens").into_iter().zip(list("token_logprobs"))
    };
    let differences: Vec<_> = (steps(found).zip(steps(expected)))
        .take_while(|(a, b)| a.0 == b.0)
        .map(|(a, b)| (a.1.as_f64().unwrap_or(0.0) - b.1.as_f64().unwrap_or(0.0)).abs())
        .collect();
    // Rounding moves a rare logprob of the recurrent fixtures by 0.4, with drafts or without.
    let allowed = 0.5 + 0.04 * differences.len() as f64;
    assert!(differences.iter().sum::<f64>() < allowed, "{differences:?} in {case}");
}

/// Sends all of `requests` at once to `server`, and compares each answer with that of `plain`.
async fn assert_as_if_plain(server: &Client, plain: &Client, requests: &[Value]) -> Vec<Value> {
    let replies = join_all(requests.iter().map(|body| server.complete(body.clone()))).await;
    let mut parted = 0;
    for (body, found) in requests.iter().zip(&replies) {
        let expected = plain.complete(body.clone()).await;
        assert_same_answer(found, &expected, body);
        parted += usize::from(found["choices"][0]["text"] != expected["choices"][0]["text"]);
    }
    assert!(parted <= requests.len().div_ceil(2), "near ties do not part {parted} answers");
    replies
}

#[tokio::test]
async fn every_way_to_sample_and_to_stop_gives_the_same_answer() {
    let cases = json!([
        {"temperature": 0},
        {"temperature": 0.8, "top_p": 0.9, "top_k": 20, "min_p": 0.01},
        {"temperature": 0, "repetition_penalty": 1.2},
        {"temperature": 0, "frequency_penalty": 0.1, "presence_penalty": 0.5},
        {"frequency_penalty": 0.1, "n": 3},
        {"stop": ["abba"]},
        {"stop_token_ids": [67], "min_tokens": 20},
        {"stop_token_ids": [66], "min_tokens": 33, "temperature": 0},
        {"echo": true, "max_tokens": 9},
    ]);
    let plain = serve(TINY, "");
    for flags in [NGRAM.into(), draft_model(TINY, r#","quantization":"nvfp4""#)] {
        let server = serve(TINY, &flags);
        for case in cases.as_array().unwrap() {
            let before = drafted(&server).await;
            let requests = [1, 2, 3, 4].map(|seed| request(seed, case.clone()));
            assert_as_if_plain(&server, &plain, &requests).await;
            assert!(drafted(&server).await[1] > before[1], "{case} {flags}");
        }
        assert_some_accepted_and_some_not(&server, &flags).await;
        server.until_settled().await;
    }
}

#[tokio::test]
async fn a_grammar_masks_every_position_of_a_draft() {
    let (plain, server) = (serve(TINY, ""), serve(TINY, NGRAM));
    let item = json!({"type": "object", "properties": {"name": {"enum": ["ab", "ba"]}}, "required": ["name"], "additionalProperties": false});
    let schema = json!({"type": "array", "items": item, "minItems": 6, "maxItems": 6});
    for grammar in [json!({"regex": "((ab|ba|aab),){12}"}), json!({"json": schema})] {
        let before = drafted(&server).await;
        let more = json!({"structured_outputs": grammar, "max_tokens": 200, "ignore_eos": false});
        let requests = [1, 2, 3, 4].map(|seed| request(seed, more.clone()));
        assert_as_if_plain(&server, &plain, &requests).await;
        assert!(drafted(&server).await[1] > before[1], "{grammar}");
    }
    assert_some_accepted_and_some_not(&server, "grammars").await;
}

#[tokio::test]
async fn windows_and_states_roll_back_and_the_next_turn_finds_the_answer() {
    for name in ["qwen3_5", "qwen3_5_moe", "gemma4", "gpt_oss", "mistral"] {
        let folder = fixture(name).display().to_string();
        let plain = serve(&folder, "");
        for flags in [NGRAM.into(), draft_model(&folder, r#","quantization":"nvfp4""#)] {
            let server = serve(&folder, &flags);
            let requests =
                [1, 2, 3].map(|seed| request(seed, json!({"logit_bias": {"66": 50, "67": 50}})));
            let replies = assert_as_if_plain(&server, &plain, &requests).await;
            assert_some_accepted_and_some_not(&server, name).await;

            let prompt = requests[0]["prompt"].as_array().unwrap().clone();
            let text = replies[0]["choices"][0]["text"].as_str().unwrap();
            let answer: Vec<_> = text.bytes().map(|letter| json!(66 + letter - b'a')).collect();
            let computed = prompt.len() + answer.len() - 1;
            let next = json!({"prompt": ([prompt, answer, vec![json!(5); 20]].concat())});
            let reply = assert_as_if_plain(&server, &plain, &[request(4, next)]).await.remove(0);
            let cached = &reply["usage"]["prompt_tokens_details"]["cached_tokens"];
            assert_eq!(*cached, computed / 16 * 16, "{name}");
            server.until_settled().await;
        }
    }
}

#[tokio::test]
async fn pools_and_a_crowded_cache_change_nothing() {
    let plain = serve(TINY, "");
    let requests: Vec<_> = (1..13).map(|seed| request(seed, json!({}))).collect();
    for speculation in [NGRAM.into(), draft_model(TINY, r#","quantization":"nvfp4""#)] {
        for flags in [
            "--kv-device 320tok --kv-host 4096tok --kv-load always",
            "--prefill-workers 1 --decode-workers 2 --kv-transfer layerwise --min-prefill-tokens 0",
        ] {
            let server = serve(TINY, &format!("{flags} {speculation}"));
            assert_as_if_plain(&server, &plain, &requests).await;
            assert_some_accepted_and_some_not(&server, flags).await;
            server.until_settled().await;
        }
    }
}

#[test]
fn a_worker_that_only_prefills_loads_no_draft_model() {
    let speculation = draft_model(TINY, r#","quantization":"nvfp4""#);
    let log = serve(TINY, &format!("--prefill-workers 2 --decode-workers 1 {speculation}")).log();
    assert_eq!(log.matches(" weights on ").count(), 3 + 1, "{log}");
}

/// How often each run of three tokens stands at the same place in answers of many seeds.
async fn frequencies(
    server: &Client,
    seeds: std::ops::Range<u64>,
    more: Value,
) -> BTreeMap<String, f64> {
    let mut counts = BTreeMap::new();
    for seed in seeds {
        let body = json!({
            "prompt": "abaabbab", "max_tokens": 5, "n": 100, "seed": 1000 * seed, "ignore_eos": true,
            "logit_bias": {"66": 50, "67": 50},
        });
        for choice in server.complete(with(body, more.clone())).await["choices"].as_array().unwrap()
        {
            *counts.entry(choice["text"].as_str().unwrap()[1..4].into()).or_default() += 1.0;
        }
    }
    counts
}

/// Pearson's statistic for two samples of the same size.
fn chi_squared(ours: &BTreeMap<String, f64>, theirs: &BTreeMap<String, f64>) -> f64 {
    assert!(ours.len() == 8 && ours.keys().eq(theirs.keys()), "{ours:?} {theirs:?}");
    ours.values().zip(theirs.values()).map(|(a, b)| (a - b).powi(2) / (a + b)).sum()
}

#[tokio::test]
async fn answers_to_other_seeds_have_the_same_distribution() {
    /// With 7 degrees of freedom, one pair of samples in a thousand is further apart.
    const LIMIT: f64 = 24.32;
    let (plain, warm) = (serve(TINY, ""), json!({"temperature": 2}));
    let expected = frequencies(&plain, 0..30, warm.clone()).await;
    for flags in [NGRAM.into(), draft_model(TINY, r#","quantization":"nvfp4""#)] {
        let server = serve(TINY, &flags);
        let found = frequencies(&server, 30..60, warm.clone()).await;
        assert!(chi_squared(&found, &expected) < LIMIT, "{found:?} for {expected:?}");
        assert!(drafted(&server).await[0] > 3000.0);
        assert_some_accepted_and_some_not(&server, &flags).await;
    }
    // The test is keen enough to notice one token's logit being off by a quarter of the temperature.
    let biased = with(warm, json!({"logit_bias": {"66": 50.5, "67": 50}}));
    assert!(chi_squared(&frequencies(&plain, 30..60, biased).await, &expected) > LIMIT);
}

#[tokio::test]
async fn a_model_accepts_all_of_its_own_drafts_and_the_metrics_count_them() {
    let server =
        Served::new(&format!("{TINY} --threads 1 {}", draft_model(TINY, r#","max_model_len":50"#)));
    // Past the draft model's context the answer goes on without drafts.
    let body = json!({"prompt": vec![5; 20], "max_tokens": 60, "seed": 1, "ignore_eos": true});
    assert_eq!(server.complete(body).await["usage"]["completion_tokens"], 60);
    assert_eq!(drafted(&server).await, [24.0, 24.0]);
    assert_eq!(server.metric("vllm:spec_decode_num_drafts_total").await, 6.0);
    assert_eq!(server.metric("vllm:spec_decode_num_accepted_tokens_per_pos_total 3").await, 6.0);
}

#[tokio::test]
async fn by_default_a_repeating_answer_is_drafted() {
    let server = Served::dummy("--speculative-config.method ngram -sc.num_speculative_tokens=6");
    let body = json!({"prompt": [1], "max_tokens": 500, "logit_bias": {"66": 100}});
    assert_eq!(server.complete(body).await["choices"][0]["text"], "B".repeat(500));
    assert!(drafted(&server).await[1] > 0.0);
}

#[test]
fn what_cannot_speculate_is_refused_with_its_cause() {
    let (smaller, renamed) = (shape(json!({"vocab_size": 900})), tempfile::tempdir().unwrap());
    for file in std::fs::read_dir(TINY).unwrap().map(|entry| entry.unwrap().path()) {
        std::fs::copy(&file, renamed.path().join(file.file_name().unwrap())).unwrap();
    }
    let path = renamed.path().join("tokenizer.json");
    let mut tokenizer: Value = std::fs::read_to_string(&path).unwrap().parse().unwrap();
    let vocab = &mut tokenizer["model"]["vocab"];
    (vocab["a"], vocab["b"]) = (vocab["b"].take(), vocab["a"].take());
    std::fs::write(path, tokenizer.to_string()).unwrap();
    for (flags, cause) in [
        (draft_model(smaller.path().display(), ""), "another vocabulary, of 900 tokens"),
        (draft_model(renamed.path().display(), ""), r#"another vocabulary: token 66 is "b" in it"#),
        (draft_model("./none", ""), "the draft model"),
        (r#"-sc {"method":"mtp","num_speculative_tokens":1}"#.into(), "`mtp` is not served"),
        (format!("{NGRAM} --backend timing"), "no real tokens to draft"),
    ] {
        let output =
            terrace(&format!("serve {TINY} --port 0 --load-format dummy {flags}")).output();
        let error = String::from_utf8(output.unwrap().stderr).unwrap();
        assert!(error.contains(cause), "{error}");
    }
}

#[tokio::test]
async fn the_log_says_what_was_drafted() {
    let (server, plain) = (serve(TINY, NGRAM), serve(TINY, ""));
    assert!(server.log().contains("drafts of up to 4 tokens from n-gram"), "{}", server.log());
    for server in [&server, &plain] {
        server.complete(request(1, json!({"max_tokens": 1}))).await;
    }
    server.until_logged("; no drafts").await;
    plain.until_logged("output tokens/s").await;
    assert!(!plain.log().contains("draft"), "{}", plain.log());
    // Each line counts only the drafts since the line before.
    for seed in [1, 2] {
        server.complete(request(seed, json!({}))).await;
        let [all, accepted] = drafted(&server).await;
        assert!(accepted > 0.0);
        until("the lines add up to the metrics", async || {
            let log = server.log();
            let counts = log.lines().filter_map(|line| line.strip_suffix(" draft tokens accepted"));
            let counts = counts.map(|line| line.rsplit("; ").next().unwrap().split_once(" of "));
            let number = |text: &str| text.parse::<f64>().unwrap();
            let add = |sum: [f64; 2], (some, of)| [sum[0] + number(of), sum[1] + number(some)];
            counts.flatten().fold([0.0; 2], add) == [all, accepted]
        })
        .await;
    }
}
