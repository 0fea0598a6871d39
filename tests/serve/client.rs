//! Talks to a server.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

/// Long enough for a busy machine. Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Clone)]
pub(crate) struct Client {
    pub(crate) url: String,
    pub(crate) http: reqwest::Client,
}

/// `base` with the fields of `more`.
pub(crate) fn with(mut base: Value, more: Value) -> Value {
    base.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    base
}

/// A prompt of token ids below 1000 that shares no block with that of another seed.
pub(crate) fn prompt(seed: u64, len: usize) -> Vec<u64> {
    let next = |state: &u64| Some(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1));
    std::iter::successors(Some(seed), next)
        .skip(2)
        .map(|state| (state >> 33) % 1000)
        .take(len)
        .collect()
}

pub(crate) async fn until(what: &str, mut test: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    while !test().await {
        assert!(start.elapsed() < PATIENCE, "never: {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

/// A greedy completion.
#[derive(Debug)]
pub(crate) struct Answer {
    /// The tokens and their logprobs.
    pub(crate) tokens: Value,
    /// By tier.
    pub(crate) hits: [u64; 4],
}

pub(crate) fn tiers(object: &Value) -> [u64; 4] {
    ["device", "host", "remote", "disk"].map(|tier| object[tier].as_u64().unwrap())
}

impl Client {
    pub(crate) fn new(url: String) -> Self {
        Self { url, http: reqwest::Client::builder().no_proxy().timeout(PATIENCE).build().unwrap() }
    }

    /// The same server, with this `Authorization` header in every request.
    pub(crate) fn authorized(&self, value: &str) -> Self {
        let headers = [(reqwest::header::AUTHORIZATION, value.parse().unwrap())];
        let builder = reqwest::Client::builder().default_headers(headers.into_iter().collect());
        Self { url: self.url.clone(), http: builder.no_proxy().timeout(PATIENCE).build().unwrap() }
    }

    pub(crate) async fn send(&self, path: &str, body: &Value) -> reqwest::Response {
        self.http.post(format!("{}{path}", self.url)).json(body).send().await.unwrap()
    }

    pub(crate) async fn get(&self, path: &str) -> reqwest::Response {
        self.http.get(format!("{}{path}", self.url)).send().await.unwrap()
    }

    /// The answer to a request that must succeed.
    pub(crate) async fn post(&self, path: &str, body: Value) -> Value {
        let response = self.send(path, &body).await;
        assert_eq!(response.status(), 200, "{}", response.text().await.unwrap());
        response.json().await.unwrap()
    }

    /// The error of a request that must get this status.
    pub(crate) async fn refused(&self, status: u16, path: &str, body: Value) -> Value {
        let response = self.send(path, &body).await;
        assert_eq!(response.status(), status, "{body}");
        let error = response.json::<Value>().await.unwrap()["error"].take();
        assert!(error["message"].is_string() && error["type"].is_string(), "{error}");
        error
    }

    pub(crate) async fn complete(&self, body: Value) -> Value {
        self.post("/v1/completions", body).await
    }

    /// The chunks of a stream, which must be valid UTF-8 and end with `[DONE]`.
    pub(crate) async fn stream(&self, path: &str, body: Value) -> Vec<Value> {
        let bytes =
            self.send(path, &with(body, json!({"stream": true}))).await.bytes().await.unwrap();
        let text = String::from_utf8(bytes.into()).unwrap();
        let mut data: Vec<_> =
            text.lines().filter_map(|line| line.strip_prefix("data: ")).collect();
        assert_eq!(data.pop(), Some("[DONE]"), "{text}");
        data.into_iter().map(|chunk| chunk.parse().unwrap()).collect()
    }

    pub(crate) async fn answer(&self, prompt: &[u64]) -> Answer {
        self.answer_with(prompt, json!({})).await
    }

    pub(crate) async fn answer_with(&self, prompt: &[u64], more: Value) -> Answer {
        let body = json!({"prompt": prompt, "max_tokens": 6, "temperature": 0, "logprobs": 0});
        let mut reply = self.complete(with(body, more)).await;
        let hits = tiers(&reply["usage"]["prompt_tokens_details"]["hit_tokens"]);
        assert_eq!(
            reply["usage"]["prompt_tokens_details"]["cached_tokens"],
            hits.iter().sum::<u64>()
        );
        Answer { tokens: reply["choices"][0]["logprobs"]["top_logprobs"].take(), hits }
    }

    /// Calls one of the cache routes, waits for it, and returns where the prompt's tokens are.
    pub(crate) async fn kv(&self, route: &str, prompt: &[u64]) -> [u64; 4] {
        let body = json!({"prompt": prompt, "wait": true});
        tiers(&self.post(&format!("/v1/kv/{route}"), body).await["cached"])
    }

    /// The sum of the samples of a metric whose lines have all the other words of `query`.
    pub(crate) async fn metric(&self, query: &str) -> f64 {
        let text = self.get("/metrics").await.text().await.unwrap();
        let (name, labels) = query.split_once(' ').unwrap_or((query, ""));
        let samples = text.lines().filter_map(|line| line.strip_prefix(name)?.strip_prefix('{'));
        let values: Vec<f64> = samples
            .filter(|line| {
                labels.split_whitespace().all(|label| line.contains(&format!("\"{label}\"")))
            })
            .map(|line| line.rsplit(' ').next().unwrap().parse().unwrap())
            .collect();
        assert!(!values.is_empty(), "no metric {query}");
        values.iter().sum()
    }

    pub(crate) async fn until_metric(&self, query: &str, value: f64) {
        until(&format!("{query} is {value}"), async || self.metric(query).await == value).await;
    }

    /// Waits until no request, transfer or lease holds a block in any tier.
    pub(crate) async fn until_settled(&self) {
        self.until_metric("terrace_kv_blocks held", 0.0).await;
    }
}
