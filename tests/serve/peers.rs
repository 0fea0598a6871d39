//! Handoffs between processes, with this test as the router, and peers that misbehave.

use serde_json::{Value, json};

use crate::client::{Client, prompt, with};
use crate::process::{Served, assert_same};
use crate::relay::{Fault, Relay};

/// The prefill request, and the fields that a router adds to the decode request.
pub(crate) async fn prefill(server: &Client, prompt: &[u64]) -> Value {
    let params = json!({"do_remote_decode": true, "do_remote_prefill": false, "remote_engine_id": null, "remote_block_ids": null, "remote_host": null, "remote_port": null});
    let mut reply = server
        .complete(json!({"prompt": prompt, "max_tokens": 1, "kv_transfer_params": params}))
        .await;
    json!({"kv_transfer_params": reply["kv_transfer_params"].take()})
}

async fn pulled(server: &Client) -> f64 {
    server.metric("terrace_kv_handoff_blocks_total").await
}

#[tokio::test]
async fn a_decode_process_pulls_what_it_lacks_and_ends_the_lease() {
    let (plain, first) = (Served::dummy(""), Served::dummy("--role prefill --kv-lease-s 3600"));
    let second = Served::dummy(&format!("--role decode --kv-peer {}", first.url));
    for (len, total, cached) in [(165, 10.0, 0), (165, 10.0, 160), (330, 20.0, 160)] {
        let prompt = prompt(0, len);
        let params = prefill(&first, &prompt).await;
        assert_eq!(first.metric("terrace_kv_blocks held").await, (len / 16) as f64);
        let found = second.answer_with(&prompt, params).await;
        assert_same(&found.tokens, &plain.answer(&prompt).await.tokens);
        assert_eq!((pulled(&second).await, found.hits.iter().sum()), (total, cached));
        first.until_settled().await;
    }
}

#[tokio::test]
async fn a_lease_that_no_one_claims_runs_out_and_a_late_decode_request_recomputes() {
    let first = Served::dummy("--role prefill --kv-lease-s 1 --kv-device 176tok");
    let second = Served::dummy(&format!("--role decode --kv-peer {}", first.url));
    let params = prefill(&first, &prompt(0, 165)).await;
    first.until_settled().await;
    first.answer(&prompt(1, 165)).await;
    let found = second.answer_with(&prompt(0, 165), params).await;
    assert_same(&found.tokens, &first.answer(&prompt(0, 165)).await.tokens);
    assert_eq!(pulled(&second).await, 0.0);
}

#[tokio::test]
async fn a_prefill_process_that_dies_between_the_two_requests_costs_a_recompute() {
    let first = Served::dummy("--role prefill");
    let second = Served::dummy(&format!("--role decode --kv-peer {}", first.url));
    let expected = first.answer(&prompt(0, 165)).await.tokens;
    let params = prefill(&first, &prompt(0, 165)).await;
    drop(first);
    assert_same(&second.answer_with(&prompt(0, 165), params).await.tokens, &expected);
    assert_eq!(pulled(&second).await, 0.0);
    second.until_settled().await;
}

#[tokio::test]
async fn an_address_in_a_request_is_never_dialled() {
    let (server, listener) =
        (Served::dummy("--role decode"), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let port = listener.local_addr().unwrap().port();
    let params = json!({"do_remote_prefill": true, "remote_engine_id": "x", "remote_block_ids": [0], "remote_host": "127.0.0.1", "remote_port": port});
    server.answer_with(&prompt(0, 165), json!({"kv_transfer_params": params})).await;
    listener.set_nonblocking(true).unwrap();
    assert_eq!(listener.accept().unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
}

#[tokio::test]
async fn a_peer_must_have_the_same_secret_and_formats() {
    let folder = tempfile::tempdir().unwrap();
    let secret = |text: &str| {
        std::fs::write(folder.path().join(text), format!("{text}, and long enough\n")).unwrap();
        format!("--kv-secret-file {}", folder.path().join(text).display())
    };
    let first = Served::dummy(&format!("--role prefill --kv-lease-s 1 {}", secret("right")));
    let cases = [
        (secret("right"), "is up", 10.0),
        (secret("wrong"), "the secrets differ", 0.0),
        (String::new(), "the secrets differ", 0.0),
        (secret("right") + " --quant fp8", "in fp8", 0.0),
        (secret("right") + " --kv-cache-dtype fp8", "in e4m3", 0.0),
    ];
    for (flags, logged, blocks) in cases {
        let second = Served::dummy(&format!("--kv-peer {} {flags}", first.url));
        second.answer_with(&prompt(0, 165), prefill(&first, &prompt(0, 165)).await).await;
        second.until_logged(logged).await;
        assert_eq!(pulled(&second).await, blocks, "{flags}");
    }
}

#[tokio::test]
async fn off_loopback_and_without_a_secret_no_peer_is_served() {
    let server = Served::dummy("--host 0.0.0.0");
    let client = Client::new(server.url.replace("0.0.0.0", "127.0.0.1"));
    assert_eq!(client.get("/v1/kv/peer").await.status(), 403);
}

#[tokio::test]
async fn a_pull_that_is_garbled_cut_or_stalled_costs_a_recompute() {
    let first = Served::dummy("--role prefill");
    let relay = Relay::to(&first).await;
    let second = Served::dummy(&format!("--role decode --kv-peer {}", relay.url));
    second.until_logged("is up").await;
    let faults =
        [Fault::None, Fault::Flip, Fault::Oversize, Fault::Rename, Fault::Cut, Fault::Stall];
    for (seed, fault) in (0..).zip(faults) {
        relay.set(fault);
        let found =
            second.answer_with(&prompt(seed, 165), prefill(&first, &prompt(seed, 165)).await).await;
        assert_same(&found.tokens, &first.answer(&prompt(seed, 165)).await.tokens);
        assert_eq!(pulled(&second).await, 10.0, "{fault:?}");
    }
    second.until_settled().await;
    first.until_settled().await;
}

#[tokio::test]
async fn a_client_that_leaves_during_a_pull_frees_the_blocks_of_both_processes() {
    let first = Served::dummy("--role prefill --kv-lease-s 3600");
    let relay = Relay::to(&first).await;
    let second = Served::dummy(&format!("--role decode --kv-peer {}", relay.url));
    second.until_logged("is up").await;
    relay.set(Fault::Stall);
    let body = with(
        json!({"prompt": prompt(0, 165), "stream": true}),
        prefill(&first, &prompt(0, 165)).await,
    );
    let response = second.send("/v1/completions", &body).await;
    second.until_metric("vllm:num_requests_running", 1.0).await;
    drop(response);
    second.until_metric("terrace_requests_cancelled_total", 1.0).await;
    relay.set(Fault::None);
    second.until_settled().await;
    first.until_settled().await;
    assert_eq!(second.metric("vllm:generation_tokens_total").await, 0.0);
}

#[tokio::test]
async fn a_lender_that_lies_or_dies_costs_a_recompute() {
    let lender = Served::dummy("--kv-remote 1024tok");
    let relay = Relay::to(&lender).await;
    let (server, prompt) = (Served::dummy(&format!("--kv-peer {}", relay.url)), prompt(0, 165));
    server.until_metric("terrace_kv_blocks remote", 64.0).await;
    let expected = server.answer(&prompt).await.tokens;
    for (fault, hits) in [(Fault::Forge, 0), (Fault::None, 160)] {
        assert_eq!(server.kv("demote", &prompt).await, [0, 0, 160, 0]);
        relay.set(fault);
        let found = server.answer(&prompt).await;
        assert_same(&found.tokens, &expected);
        assert_eq!(found.hits, [0, 0, hits, 0]);
    }
    server.kv("demote", &prompt).await;
    drop(lender);
    assert_same(&server.answer(&prompt).await.tokens, &expected);
    server.until_metric("terrace_kv_blocks remote", 0.0).await;
    server.until_settled().await;
}

#[tokio::test]
async fn a_decode_request_that_is_refused_ends_its_lease() {
    let first = Served::dummy("--role prefill --kv-lease-s 3600");
    let second = Served::dummy(&format!("--role decode --kv-peer {}", first.url));
    let body = json!({"prompt": prompt(0, 165), "max_tokens": 9999});
    second
        .refused(400, "/v1/completions", with(body, prefill(&first, &prompt(0, 165)).await))
        .await;
    first.until_settled().await;
}
