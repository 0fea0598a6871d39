//! SIGTERM, and threads that die.

use serde_json::{Value, json};
use terrace_scheduler::{Backend, BackendError, Batch, ChunkOutput};

use crate::client::{prompt, until};
use crate::process::Served;
use crate::scripted::Setup;

const COMPLETIONS: &str = "/v1/completions";

/// A server whose tokens take about 7 ms each.
fn timed(flags: &str) -> Served {
    Served::new(&format!("Llama-3.1-8B --backend timing --hardware h100 {flags}"))
}

async fn until_draining(server: &Served) {
    server.until_logged("shutting down").await;
    let is_unhealthy = async || {
        let response = server.http.get(format!("{}/health", server.url)).send().await;
        response.is_ok_and(|response| response.status() == 503)
    };
    until("it is unhealthy", is_unhealthy).await;
}

#[tokio::test]
async fn requests_in_progress_end_well_and_new_ones_are_refused() {
    let mut server = timed("--shutdown-timeout 600");
    let body = json!({"prompt": "?", "max_tokens": 600});
    let (client, same) = (server.clone(), body.clone());
    let whole = tokio::spawn(async move { client.complete(same).await });
    let client = server.clone();
    let streamed = tokio::spawn(async move { client.stream(COMPLETIONS, body).await });
    server.until_metric("vllm:num_requests_running", 2.0).await;
    server.terminate();
    until_draining(&server).await;
    let error = server.refused(503, COMPLETIONS, json!({"prompt": "?"})).await;
    assert_eq!(error["code"], "shutting_down");

    assert_eq!(whole.await.unwrap()["usage"]["completion_tokens"], 600);
    assert_eq!(streamed.await.unwrap().last().unwrap()["choices"][0]["finish_reason"], "length");
    assert_eq!(server.exit_code().await, Some(0));
}

#[tokio::test]
async fn what_outlasts_the_time_gets_an_error_and_a_second_signal_does_not_wait() {
    for (seconds, code) in [(1, 0), (600, 1)] {
        let mut server = timed(&format!("--shutdown-timeout {seconds}"));
        let body = json!({"prompt": "?", "max_tokens": 100_000, "stream": true});
        let stream = server.send(COMPLETIONS, &body).await;
        server.terminate();
        if code == 1 {
            until_draining(&server).await;
            server.terminate();
        }
        let text = stream.text().await.unwrap_or_default();
        assert_eq!(text.contains("shutting_down"), code == 0);
        assert_eq!(server.exit_code().await, Some(code));
    }
}

#[tokio::test]
async fn a_prefill_worker_stays_until_its_blocks_are_pulled() {
    let mut prefill = Served::dummy("--role prefill --shutdown-timeout 600 --kv-lease-s 600");
    let decode = Served::dummy(&format!("--role decode --kv-peer {}", prefill.url));
    let tokens = prompt(1, 70);
    let request = json!({"prompt": tokens, "max_tokens": 1, "kv_transfer_params": {"do_remote_decode": true}});
    let params = prefill.complete(request).await["kv_transfer_params"].take();
    prefill.terminate();
    until_draining(&prefill).await;
    decode.answer_with(&tokens, json!({"kv_transfer_params": params})).await;
    assert_eq!(decode.metric("terrace_kv_handoff_blocks_total").await, 4.0);
    assert_eq!(prefill.exit_code().await, Some(0));
}

/// Panics on its own thread, or makes the scheduler's panic by giving it no outputs.
struct Faulty {
    panics: bool,
}

impl Backend for Faulty {
    fn depth(&self) -> usize {
        1
    }

    fn submit(&mut self, _: &Batch) -> Result<(), BackendError> {
        assert!(!self.panics, "this panic is part of a test");
        Ok(())
    }

    fn collect(&mut self) -> Result<Vec<ChunkOutput>, BackendError> {
        Ok(Vec::new())
    }
}

#[tokio::test]
async fn a_thread_that_panics_fails_its_requests_and_the_health_check() {
    for panics in [true, false] {
        let client = Setup::default().serve("faulty", Box::new(Faulty { panics })).await;
        assert_eq!(client.get("/health").await.status(), 200);
        let chunks: Vec<Value> = client.stream(COMPLETIONS, json!({"prompt": "?"})).await;
        assert_eq!(chunks[0]["error"]["type"], "server_error");
        assert_eq!(client.get("/health").await.status(), 503);
        client.refused(503, COMPLETIONS, json!({"prompt": "?"})).await;
    }
}
