//! Bad requests get an error that names the cause, and disturb no other.

use serde_json::{Value, json};
use terrace_server::MAX_BODY_BYTES;

use crate::client::with;
use crate::scripted::{Setup, gated, saying};

const COMPLETIONS: &str = "/v1/completions";
const CHAT: &str = "/v1/chat/completions";

#[tokio::test]
async fn a_bad_field_is_named_and_a_running_stream_goes_on() {
    let (client, gate) = gated("script", b"a").await;
    let running =
        client.send(COMPLETIONS, &json!({"prompt": "?", "max_tokens": 9, "stream": true})).await;
    let cases = json!([
        {"prompt": [1, 300]}, {"prompt": [-1]}, {"prompt": []}, {"prompt": ""}, {"prompt": 5},
        {"prompt": null}, {"prompt": [[1], [4294967296_u64]]},
        {"logit_bias": {"300": 1}}, {"logit_bias": {"x": 1}}, {"logit_bias": {"1": 101}},
        {"temperature": -1}, {"temperature": "hot"}, {"top_p": 0}, {"top_p": 1.5}, {"top_k": -2},
        {"min_p": 2}, {"seed": 1.5}, {"n": 0}, {"n": 4}, {"max_tokens": 0}, {"max_tokens": -1},
        {"max_completion_tokens": 1e30}, {"min_tokens": 500}, {"stop": [""]}, {"stop": 7},
        {"stop_token_ids": [300]}, {"logprobs": 21}, {"presence_penalty": 3},
        {"frequency_penalty": -3}, {"repetition_penalty": 0}, {"stream": "yes"},
        {"stream_options": {"include_usage": true}}, {"cache_salt": 1}, {"suffix": "x"},
        {"best_of": 2}, {"kv_transfer_params": 1},
    ]);
    for case in cases.as_array().unwrap() {
        let field = case.as_object().unwrap().keys().next().unwrap();
        let error =
            client.refused(400, COMPLETIONS, with(json!({"prompt": "?"}), case.clone())).await;
        let named = error["param"].as_str().unwrap();
        assert!(named == field || (field, named) == (&"n".into(), "prompt"), "{case}: {error}");
    }
    drop(gate);
    assert_eq!(running.text().await.unwrap().matches(r#""text":"a""#).count(), 9);
}

#[tokio::test]
async fn a_bad_message_is_named_by_its_path() {
    let client = saying(b"a").await;
    let image = json!([{"role": "user", "content": [{"type": "image_url"}]}]);
    let cases = [
        (json!([]), "messages"),
        (
            json!([{"role": "user", "content": "?"}, {"role": "king", "content": "?"}]),
            "messages[1].role",
        ),
        (json!([{"role": "user"}]), "messages[0].content"),
        (image, "messages[0].content[0].type"),
    ];
    for (messages, field) in cases {
        assert_eq!(client.refused(400, CHAT, json!({"messages": messages})).await["param"], field);
    }
}

#[tokio::test]
async fn a_prompt_past_the_context_gets_both_numbers() {
    let error =
        saying(b"a").await.refused(400, COMPLETIONS, json!({"prompt": "x".repeat(512)})).await;
    let message = error["message"].as_str().unwrap();
    assert!(message.contains("512 tokens") && message.contains("400 tokens"), "{message}");
    assert_eq!(error["code"], "context_length_exceeded");
}

#[tokio::test]
async fn a_request_that_fits_the_context_but_not_the_cache_is_refused_and_the_next_runs() {
    let client = saying(b"a").await;
    for (prompt, max_tokens) in [(300, 1), (200, 100)] {
        let body = json!({"prompt": "x".repeat(prompt), "max_tokens": max_tokens});
        let error = client.refused(400, COMPLETIONS, body).await;
        assert!(error["message"].as_str().unwrap().contains("holds 256 tokens"), "{error}");
    }
    let reply = client.complete(json!({"prompt": "x".repeat(200), "max_tokens": 57})).await;
    assert_eq!(reply["usage"]["completion_tokens"], 57);
}

#[tokio::test]
async fn a_bad_body_route_or_model_gets_an_error_in_the_same_shape() {
    let client = saying(b"a").await;
    let bodies = [
        (vec![b' '; MAX_BODY_BYTES + 1], 413),
        (b"{".to_vec(), 400),
        (b"[]".to_vec(), 400),
        (vec![b'['; 100_000], 400),
        (vec![0xff], 400),
    ];
    for (body, status) in bodies {
        let response =
            client.http.post(format!("{}{CHAT}", client.url)).body(body).send().await.unwrap();
        assert_eq!(response.status(), status);
        assert!(response.json::<Value>().await.unwrap()["error"]["message"].is_string());
    }
    client.refused(404, "/v1/embeddings", json!({})).await;
    client.refused(405, "/health", json!({})).await;
    assert_eq!(
        client.refused(404, CHAT, json!({"model": "other"})).await["code"],
        "model_not_found"
    );
}

#[tokio::test]
async fn the_cache_routes_check_their_fields() {
    let client = saying(b"a").await;
    for case in [
        json!({"ttl_s": -1}),
        json!({"ttl_s": 1e99}),
        json!({"prompt": [[1], [2]]}),
        json!({"prompt": "x".repeat(401)}),
    ] {
        let error = client
            .refused(400, "/v1/kv/prefetch", with(json!({"prompt": "?"}), case.clone()))
            .await;
        assert!(case.get(error["param"].as_str().unwrap()).is_some(), "{error}");
    }
    let error = client.refused(400, "/v1/kv/demote", json!({"prompt": "?"})).await;
    assert!(error["message"].as_str().unwrap().contains("--kv-host"));
}

#[tokio::test]
async fn a_huge_prompt_is_refused_after_its_first_part_and_so_are_too_many_logprobs() {
    let client = saying(b"a").await;
    let error = client.refused(400, COMPLETIONS, json!({"prompt": "é".repeat(3 << 20)})).await;
    assert!(error["message"].as_str().unwrap().contains("over 524288 bytes"), "{error}");
    let (roomy, _) = Setup::roomy().start("script", b"a").await;
    let error = roomy.refused(400, COMPLETIONS, json!({"prompt": "é".repeat(3 << 20)})).await;
    assert!(error["message"].as_str().unwrap().contains("over 555968 tokens"), "{error}");
    let body = json!({"prompt": "?", "n": 2, "logprobs": 20, "max_tokens": 100_000});
    assert_eq!(client.refused(400, COMPLETIONS, body).await["param"], "logprobs");
}

#[tokio::test]
async fn a_common_mistake_is_explained_in_the_terms_of_the_client() {
    let client = saying(b"a").await;
    let flat = json!([{"type": "function", "name": "f"}]);
    for (status, path, more, words) in [
        (400, CHAT, json!({"max_tokens": 1.5}), "expected a whole number"),
        (400, CHAT, json!({"temperature": "hot"}), "expected a number"),
        (400, CHAT, json!({"messages": {}}), "must be a list, not an object"),
        (400, CHAT, json!({"response_format": "json"}), "expected an object"),
        (400, CHAT, json!({"tools": flat}), "`tools[0].function`: is missing"),
        (404, "/chat/completions", json!({}), "add /v1"),
        (404, "/v1/v1/messages", json!({}), "take /v1 off"),
    ] {
        let body = with(json!({"messages": [{"role": "user", "content": "?"}]}), more);
        let error = client.refused(status, path, body).await;
        assert!(error["message"].as_str().unwrap().contains(words), "{error}");
    }
}
