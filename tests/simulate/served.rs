//! The timing model behind the real HTTP API.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use serde_json::{Value, json};

use crate::{command, repository};

pub(crate) struct Server(Child, pub(crate) String);

impl Server {
    fn start(flags: &str) -> Self {
        Self::with(&format!("--backend timing {flags}"))
    }

    pub(crate) fn with(flags: &str) -> Self {
        let mut serve = command(repository(), &format!("serve --port 0 {flags}"));
        let mut server = Self(
            serve.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap(),
            String::new(),
        );
        BufReader::new(server.0.stdout.as_mut().unwrap()).read_line(&mut server.1).unwrap();
        server.1 = server.1.split_whitespace().last().expect("the server starts").to_owned();
        server
    }

    async fn post(&self, route: &str, body: &Value) -> Value {
        let sent = reqwest::Client::new().post(format!("{}{route}", self.1)).json(body).send();
        sent.await.unwrap().error_for_status().unwrap().json().await.unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

/// The model is slow, so that 5% is far more than a busy machine adds.
#[test]
fn replay_against_the_timing_backend_agrees_with_simulate() {
    let cases = [
        "Llama-3.1-405B --hardware h200 --tp 4 --quant fp8",
        "Llama-3.1-405B --hardware h200 --tp 4 --quant fp8 --prefill-workers 1 --decode-workers 2",
    ];
    std::thread::scope(|scope| {
        for flags in cases {
            scope.spawn(move || {
                let (server, load) = (
                    Server::start(flags),
                    "--isl 6000 --osl 80 --requests 3 --rate 0.8 --burstiness inf",
                );
                let real = crate::json(repository(), &format!("replay --url {} {load}", server.1));
                let simulated =
                    crate::json(repository(), &format!("simulate --model {flags} {load}"));
                for latency in ["ttft_ms", "tpot_ms"] {
                    let [real, simulated] =
                        [&real, &simulated].map(|run| run[latency]["p50"].as_f64().unwrap());
                    assert!(
                        (real / simulated - 1.0).abs() < 0.05,
                        "{flags}: {latency} {real} against {simulated}"
                    );
                }
            });
        }
    });
}

#[tokio::test]
async fn answers_are_placeholders_of_the_right_length_and_blocks_move_between_tiers() {
    let server = Server::start("Qwen3-30B-A3B --hardware tpuv7 --dp 2 --kv-host 10GB");
    let prompt: Vec<u32> = (300..941).collect();
    let answer = server
        .post("/v1/completions", &json!({"prompt": prompt, "max_tokens": 3, "logprobs": 2}))
        .await;
    assert_eq!(answer["choices"][0]["text"], " t1641 t1642 t1643");
    assert_eq!(answer["choices"][0]["logprobs"]["token_logprobs"].as_array().unwrap().len(), 3);

    let chain = json!({"prompt": prompt, "wait": true});
    server.post("/v1/kv/demote", &chain).await;
    assert_eq!(
        server.post("/v1/kv/lookup", &json!({"prompt": prompt})).await["cached"]["host"],
        640
    );
    server.post("/v1/kv/prefetch", &chain).await;
    assert_eq!(
        server.post("/v1/kv/lookup", &json!({"prompt": prompt})).await["cached"]["device"],
        640
    );
}
