//! What reaches the client of the tokens that were sampled.

use serde_json::{Value, json};

use crate::client::with;
use crate::scripted::{gated, saying};

const CHAT: &str = "/v1/chat/completions";

/// The text and finish reason, which must be the same streamed and not, on both routes.
async fn text(bytes: &[u8], more: Value) -> (String, String) {
    let client = saying(bytes).await;
    let fields = json!({"prompt": "?", "messages": [{"role": "user", "content": "?"}]});
    let body = with(with(fields, json!({"max_tokens": bytes.len()})), more);
    let mut results = Vec::new();
    for (path, whole, part) in
        [("/v1/completions", "/text", "/text"), (CHAT, "/message/content", "/delta/content")]
    {
        let join = |chunks: &[Value], pointer: &str| -> String {
            let parts = chunks.iter().map(|chunk| chunk["choices"][0].pointer(pointer));
            parts.filter_map(|part| part?.as_str()).collect()
        };
        let reply = [client.post(path, body.clone()).await];
        results.push((join(&reply, whole), join(&reply, "/finish_reason")));
        let chunks = client.stream(path, body.clone()).await;
        results.push((join(&chunks, part), join(&chunks, "/finish_reason")));
    }
    results.dedup();
    assert_eq!(results.len(), 1, "{results:?}");
    results.remove(0)
}

#[tokio::test]
async fn a_stream_has_one_usage_chunk_or_none() {
    let client = saying(b"abc").await;
    let body = json!({"messages": [{"role": "user", "content": "?"}], "max_tokens": 3, "n": 2});
    for (options, count) in [
        (json!(null), 0),
        (json!({"include_usage": false}), 0),
        (json!({"include_usage": true}), 1),
    ] {
        let chunks =
            client.stream(CHAT, with(body.clone(), json!({"stream_options": options}))).await;
        assert_eq!(chunks.iter().filter(|chunk| !chunk["usage"].is_null()).count(), count);
        for last in &chunks[chunks.len() - count..] {
            assert_eq!(
                (&last["choices"], &last["usage"]["completion_tokens"]),
                (&json!([]), &json!(6))
            );
        }
    }
}

#[tokio::test]
async fn continuous_usage_counts_in_every_chunk() {
    let options = json!({"include_usage": true, "continuous_usage_stats": true});
    let body = json!({"prompt": "?", "max_tokens": 3, "stream_options": options});
    let chunks = saying(b"abc").await.stream("/v1/completions", body).await;
    let counts: Vec<_> =
        chunks.iter().map(|c| c["usage"]["completion_tokens"].as_u64().unwrap()).collect();
    assert!(counts.starts_with(&[1, 2, 3]) && counts.ends_with(&[3]), "{counts:?}");
}

#[tokio::test]
async fn split_cut_and_stray_bytes_give_valid_text() {
    let crab = "a🦀b".as_bytes();
    assert_eq!(text(crab, json!({})).await.0, "a🦀b");
    assert_eq!(text(crab, json!({"max_tokens": 3})).await.0, "a\u{fffd}");
    assert_eq!(text(b"a\x80b\xf0\x9fc", json!({})).await.0, "a\u{fffd}b\u{fffd}c");
}

#[tokio::test]
async fn no_part_of_a_stop_string_is_sent_and_a_near_miss_is_flushed() {
    let cases = [
        ("one END two", "one ", "stop"),
        ("one ENOUGH", "one ENOUGH", "length"),
        ("one EN", "one EN", "length"),
        ("EENEND", "EEN", "stop"),
        ("a🦐🦀!b", "a🦐", "stop"),
    ];
    for (said, sent, reason) in cases {
        let found = text(said.as_bytes(), json!({"stop": ["END", "🦀!"]})).await;
        assert_eq!(found, (sent.into(), reason.into()));
    }
}

#[tokio::test]
async fn the_model_name_stays_text_in_metrics() {
    let (client, _) = gated("a\\\"} 1\nb\\\\", b"a").await;
    let metrics = client.get("/metrics").await.text().await.unwrap();
    assert!(
        metrics.contains(r#"vllm:num_requests_running{model_name="a\\\"} 1\nb\\\\"} 0"#),
        "{metrics}"
    );
}

#[tokio::test]
async fn the_metrics_of_vllm_dashboards_count_a_request() {
    let client = saying(b"a").await;
    for _ in 0..2 {
        client.complete(json!({"prompt": "123456789", "max_tokens": 3})).await;
    }
    let expected = [
        ("num_requests_waiting", 0),
        ("num_requests_running", 0),
        ("kv_cache_usage_perc", 0),
        ("cache_config_info 4 64", 1),
        ("time_to_first_token_seconds_count", 2),
        ("inter_token_latency_seconds_count", 4),
        ("e2e_request_latency_seconds_count", 2),
        ("request_queue_time_seconds_bucket +Inf", 2),
        ("prompt_tokens_total", 18),
        ("generation_tokens_total", 6),
        ("prefix_cache_queries_total", 18),
        ("prefix_cache_hits_total", 8),
        ("request_success_total length", 2),
    ];
    for (name, value) in expected {
        assert_eq!(client.metric(&format!("vllm:{name}")).await, f64::from(value), "{name}");
    }
}
