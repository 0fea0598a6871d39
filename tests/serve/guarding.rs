//! API keys, and what the log gives away.

use serde_json::json;

use crate::client::prompt;
use crate::process::{Served, TINY, terrace};

#[tokio::test]
async fn a_key_guards_every_route_but_health_and_metrics() {
    let server = Served::dummy("--api-key first-key --api-key second-key");
    let posts = "v1/chat/completions v1/completions v1/kv/lookup v1/kv/prefetch v1/kv/demote \
        tokenize detokenize unknown";
    let wrong = ["Bearer first-ke", "Bearer first-key2", "Bearer ", "first-key", "Basic first-key"];
    let strangers = wrong.map(|value| server.authorized(value));
    for stranger in strangers.iter().chain([&*server]) {
        for route in posts.split_whitespace() {
            let error = stranger.refused(401, &format!("/{route}"), json!({"prompt": "?"})).await;
            assert_eq!(error["code"], "invalid_api_key");
        }
        for route in ["/v1/models", "/v1/models/x", "/v1/kv/peer", "/health/", "/"] {
            let response = stranger.get(route).await;
            assert_eq!(response.status(), 401, "{route}");
            assert_eq!(response.headers()["www-authenticate"], "Bearer");
        }
        assert_eq!(stranger.get("/health").await.status(), 200);
    }
    assert_eq!(server.metric("terrace_requests_unauthorized_total").await, 6.0 * 13.0);
    for value in ["Bearer first-key", "bearer second-key"] {
        server.authorized(value).answer(&[1, 2]).await;
    }
}

#[tokio::test]
async fn peers_that_share_a_key_hand_blocks_over_and_others_do_not() {
    let prefill = Served::dummy("--role prefill --api-key shared");
    let tokens = prompt(1, 70);
    let request = json!({"prompt": tokens, "max_tokens": 1, "kv_transfer_params": {"do_remote_decode": true}});
    for (key, blocks) in [("shared", 4.0), ("other", 0.0)] {
        let flags = format!("--role decode --api-key {key} --kv-peer {}", prefill.url);
        let decode = Served::dummy(&flags);
        let reply = prefill.authorized("Bearer shared").complete(request.clone()).await;
        let params = json!({"kv_transfer_params": reply["kv_transfer_params"]});
        decode.authorized(&format!("Bearer {key}")).answer_with(&tokens, params).await;
        assert_eq!(decode.metric("terrace_kv_handoff_blocks_total").await, blocks);
        assert_eq!(decode.log().contains("first --api-key"), key == "other");
    }
}

#[test]
fn an_empty_key_stops_the_server_from_starting() {
    for variable in ["TERRACE_API_KEY", "VLLM_API_KEY"] {
        let output = terrace(&format!("serve {TINY} --port 0")).env(variable, "").output().unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stderr), "error: an API key is empty\n");
    }
}

#[tokio::test]
async fn the_most_detailed_log_has_no_prompt_answer_or_key() {
    let mut command = terrace(&format!("serve {TINY} --backend cpu --port 0"));
    command.env("RUST_LOG", "trace").env("TERRACE_API_KEY", "zebra-key\n");
    let server = Served::spawn(command);
    let client = server.authorized("Bearer zebra-key");
    let chat =
        json!({"messages": [{"role": "user", "content": "zebra"}], "guided_choice": ["zebra"]});
    let reply = client.post("/v1/chat/completions", chat).await;
    assert_eq!(reply["choices"][0]["message"]["content"], "zebra");
    client.stream("/v1/completions", json!({"prompt": "zebra"})).await;
    client.refused(400, "/v1/completions", json!({"prompt": "zebra", "n": "zebra"})).await;
    client.refused(400, "/v1/completions", json!({"prompt": "?", "guided_regex": "zebra("})).await;
    server.authorized("Bearer zebra").refused(401, "/tokenize", json!({"prompt": "zebra"})).await;
    let log = server.log();
    assert!(log.contains("INFO") && !log.contains("zebra") && !log.contains("'z'"), "{log}");
}
