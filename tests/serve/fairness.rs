//! One long or large request does not hold up the others.

use serde_json::json;

use crate::client::prompt;
use crate::process::{Served, assert_same, shape};

const COMPLETIONS: &str = "/v1/completions";

/// Whether a short request that arrives during a long prefill is answered before that ends.
async fn short_request_goes_first(flags: &str) -> bool {
    let model = shape(json!({"max_position_embeddings": 16_384, "num_hidden_layers": 16}));
    let flags = format!("--kv-device 16384tok {flags}");
    let server = Served::new(&Served::dummy_flags(model.path(), &flags));
    let long = json!({"prompt": prompt(0, 8192), "max_tokens": 1});
    let short = async {
        server.until_metric("vllm:num_requests_running", 1.0).await;
        server.answer(&prompt(1, 8)).await;
    };
    tokio::select! {
        biased;
        _ = server.complete(long) => false,
        () = short => true,
    }
}

#[tokio::test]
async fn on_a_cpu_a_short_request_passes_a_long_prefill_unless_the_token_budget_is_given() {
    assert!(short_request_goes_first("").await);
    assert!(!short_request_goes_first("--max-num-batched-tokens 512").await);
    assert!(short_request_goes_first("--max-num-batched-tokens 512 --max-step-ms 100").await);
}

#[tokio::test]
async fn a_small_request_passes_one_that_does_not_fit() {
    let model = shape(json!({"max_position_embeddings": 32_768}));
    let server = Served::new(&Served::dummy_flags(model.path(), "--kv-device 32768tok"));
    let endless = json!({"prompt": prompt(0, 100), "max_tokens": 30_000, "stream": true});
    let _stream = server.send(COMPLETIONS, &endless).await;
    server.until_metric("vllm:num_requests_running", 1.0).await;
    let large = json!({"prompt": prompt(1, 32_760), "max_tokens": 1});
    let small = async {
        server.until_metric("vllm:num_requests_waiting", 1.0).await;
        server.answer(&prompt(2, 20)).await;
        assert_eq!(server.metric("vllm:num_requests_waiting").await, 1.0);
    };
    tokio::select! {
        _ = server.complete(large) => panic!("the large request went first"),
        () = small => {}
    }
}

#[tokio::test]
async fn a_lease_gives_way_to_a_new_request_and_a_late_pull_gets_the_right_tokens() {
    let first = Served::dummy("--role prefill --kv-lease-s 3600 --kv-device 176tok");
    let second = Served::dummy(&format!("--role decode --kv-peer {}", first.url));
    let remote = json!({"do_remote_decode": true});
    let request = json!({"prompt": prompt(0, 165), "max_tokens": 1, "kv_transfer_params": remote});
    let params = first.complete(request).await["kv_transfer_params"].take();
    // This takes the free block, and overwrites the last four of the ten that were leased.
    first.answer(&prompt(1, 70)).await;
    first.until_settled().await;

    let late = second.answer_with(&prompt(0, 165), json!({"kv_transfer_params": params})).await;
    assert_same(&late.tokens, &Served::dummy("").answer(&prompt(0, 165)).await.tokens);
    assert_eq!(second.metric("terrace_kv_handoff_blocks_total").await, 6.0);
    first.until_settled().await;
    second.until_settled().await;
}
