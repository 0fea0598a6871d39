//! Each request field has its effect on a real model.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::client::with;
use crate::process::{Served, TINY};

/// The names of the sampled tokens.
async fn tokens(server: &Served, more: Value) -> Vec<Value> {
    let body =
        json!({"prompt": "Once", "max_tokens": 40, "logprobs": 0, "ignore_eos": true, "seed": 1});
    let mut reply = server.complete(with(body, more)).await;
    let logprobs = reply["choices"][0]["logprobs"].take();
    assert!(logprobs["token_logprobs"].as_array().unwrap().iter().all(Value::is_f64), "{logprobs}");
    logprobs["tokens"].as_array().unwrap().clone()
}

#[tokio::test]
async fn each_filter_at_its_extreme_gives_the_greedy_text() {
    let server = Served::new(TINY);
    let greedy = tokens(&server, json!({"temperature": 0})).await;
    let extremes = json!([
        {"temperature": 0.0001}, {"temperature": 1e-40}, {"top_p": 0.0001}, {"top_p": 1e-60},
        {"top_k": 1}, {"min_p": 1},
    ]);
    for extreme in extremes.as_array().unwrap() {
        assert_eq!(tokens(&server, extreme.clone()).await, greedy, "{extreme}");
    }
    assert_ne!(tokens(&server, json!({})).await, greedy);
}

#[tokio::test]
async fn a_seed_repeats_and_choices_differ() {
    let server = Served::new(TINY);
    assert_eq!(tokens(&server, json!({})).await, tokens(&server, json!({})).await);
    assert_ne!(tokens(&server, json!({})).await, tokens(&server, json!({"seed": 2})).await);
    let reply = server
        .complete(json!({"prompt": [[0, 5, 6], [0, 7]], "n": 3, "seed": 1, "ignore_eos": true}))
        .await;
    let choices = reply["choices"].as_array().unwrap();
    assert_eq!(choices.iter().map(|choice| &choice["text"]).collect::<HashSet<_>>().len(), 6);
    assert_eq!(
        (&reply["usage"]["prompt_tokens"], &reply["usage"]["completion_tokens"]),
        (&json!(5), &json!(96))
    );
}

#[tokio::test]
async fn each_penalty_makes_for_fewer_repeats() {
    let server = Served::new(TINY);
    let distinct = async |penalty: Value| {
        let sampled =
            tokens(&server, with(json!({"temperature": 0, "max_tokens": 100}), penalty)).await;
        sampled.iter().collect::<HashSet<_>>().len()
    };
    let plain = distinct(json!({})).await;
    for penalty in ["repetition_penalty", "frequency_penalty", "presence_penalty"] {
        assert!(distinct(json!({penalty: 2})).await > plain, "{penalty}");
    }
}

#[tokio::test]
async fn the_end_of_sequence_obeys_bias_min_tokens_and_ignore_eos() {
    let server = Served::new(TINY);
    let cases = [
        (json!({}), 1, "stop"),
        (json!({"min_tokens": 5}), 6, "stop"),
        (json!({"ignore_eos": true}), 9, "length"),
    ];
    for (more, count, reason) in cases {
        let body = json!({"prompt": "Once", "max_completion_tokens": 9, "logit_bias": {"1": 100}});
        let reply = server.complete(with(body, more)).await;
        assert_eq!(reply["usage"]["completion_tokens"], count);
        assert_eq!(reply["choices"][0]["finish_reason"], reason);
    }
}

#[tokio::test]
async fn chat_takes_parts_and_lists_the_top_logprobs() {
    let server = Served::new(TINY);
    let chat = async |content: Value| {
        let messages = json!([{"role": "user", "content": content}]);
        let body = json!({"messages": messages, "max_tokens": 4, "temperature": 0, "logprobs": true, "top_logprobs": 3});
        server.post("/v1/chat/completions", body).await["choices"][0].take()
    };
    let choice = chat(json!("Hi")).await;
    assert_eq!(choice, chat(json!([{"type": "text", "text": "Hi"}])).await);
    let first = &choice["logprobs"]["content"][0];
    let top: Vec<_> =
        first["top_logprobs"].as_array().unwrap().iter().map(|t| t["logprob"].as_f64()).collect();
    assert!(top.len() == 3 && top[0] == first["logprob"].as_f64() && top[1] > top[2], "{first}");
}

#[tokio::test]
async fn only_the_same_salt_shares_a_prefix() {
    let server = Served::new(TINY);
    for (salt, cached) in [(json!("a"), 0), (json!("b"), 0), (json!(null), 0), (json!("a"), 32)] {
        let reply = server.complete(json!({"prompt": "x".repeat(40), "cache_salt": salt})).await;
        assert_eq!(reply["usage"]["prompt_tokens_details"]["cached_tokens"], cached);
    }
}
