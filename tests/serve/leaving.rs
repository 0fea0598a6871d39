//! Clients that leave, a queue that fills, and a backend that fails.

use serde_json::json;
use terrace_scheduler::BackendError;
use tokio::task::JoinHandle;

use crate::client::{Client, until};
use crate::scripted::gated;

/// A request of three steps of prefill, which is read to its end unless the task is aborted.
fn ask(client: &Client, letter: &str, stream: bool) -> JoinHandle<String> {
    let body = json!({"prompt": letter.repeat(40), "max_tokens": 200, "stream": stream});
    let client = client.clone();
    tokio::spawn(async move { client.send("/v1/completions", &body).await.text().await.unwrap() })
}

#[tokio::test]
async fn a_client_that_leaves_while_prefilling_or_decoding_stops_the_work() {
    for (steps, stream) in [(1, true), (1, false), (5, true), (5, false)] {
        let (client, gate) = gated("script", b"a").await;
        let request = ask(&client, "a", stream);
        (0..steps).for_each(|_| gate.send(Ok(())).unwrap());
        let sampled = f64::from(steps.max(2) - 2);
        client.until_metric("vllm:num_requests_running", 1.0).await;
        client.until_metric("vllm:generation_tokens_total", sampled).await;
        request.abort();
        client.until_metric("terrace_requests_cancelled_total", 1.0).await;
        drop(gate);
        client.until_settled().await;
        assert_eq!(client.metric("vllm:generation_tokens_total").await, sampled);
    }
}

#[tokio::test]
async fn a_full_queue_answers_429_and_a_queued_client_that_leaves_frees_its_place() {
    let (client, gate) = gated("script", b"a").await;
    let running = ask(&client, "a", false);
    client.until_metric("vllm:num_requests_running", 1.0).await;
    let queued = [ask(&client, "b", true), ask(&client, "c", false)];
    client.until_metric("vllm:num_requests_waiting", 2.0).await;
    let response = client.send("/v1/completions", &json!({"prompt": "d"})).await;
    assert_eq!((response.status().as_u16(), &response.headers()["retry-after"]), (429, &1.into()));

    queued.iter().for_each(JoinHandle::abort);
    client.until_metric("terrace_requests_cancelled_total", 2.0).await;
    let next = ask(&client, "d", false);
    drop(gate);
    for answer in [running, next] {
        assert!(answer.await.unwrap().contains(&"a".repeat(200)));
    }
    assert_eq!(client.metric("vllm:prefix_cache_queries_total").await, 80.0);
}

#[tokio::test]
async fn a_backend_that_fails_ends_its_requests_and_turns_the_server_unhealthy() {
    let (client, gate) = gated("script", b"a").await;
    let requests = [ask(&client, "a", true), ask(&client, "b", false)];
    client.until_metric("vllm:num_requests_running", 1.0).await;
    assert_eq!(client.get("/health").await.status(), 200);
    gate.send(Err(BackendError::new("the device is gone"))).unwrap();
    for request in requests {
        assert!(request.await.unwrap().contains("server_error"));
    }
    until("it is unhealthy", async || client.get("/health").await.status() == 503).await;
}
