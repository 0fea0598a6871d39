//! What a server tells about itself before a run. None of this makes it generate a token.

use std::num::NonZeroU32;

use reqwest::{RequestBuilder, Url};
use serde_json::{Value, json};

use super::{Client, Endpoint, SetupError, bounded_body, refusal, root_cause};
use crate::report::{Failure, FailureKind};

/// The model that a run loads.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Served {
    /// Its name, unless neither the user nor the server gave one.
    pub model: Option<String>,
    /// Its context, if the server states it.
    pub max_model_len: Option<u64>,
    /// Whether the server is llama.cpp's, whose `/tokenize` and cache are unlike vLLM's.
    pub is_llama_cpp: bool,
    /// The server's first model, if it lists some and the user's is none of them.
    pub listed_instead: Option<String>,
}

impl Client {
    /// Checks that the server answers, and finds `model` or else its first one.
    pub(crate) async fn served(&self, model: Option<&str>) -> Result<Served, SetupError> {
        let url = self.routes.origin();
        let request = self.http.get(self.routes.models.clone()).timeout(self.probe_timeout);
        let response = match request.send().await {
            Ok(response) => response,
            Err(error) => return Err(SetupError::Unreachable { url, cause: explain(error) }),
        };
        let status = response.status().as_u16();
        // A key may be allowed to generate and not to list.
        if status == 401 || status == 403 && model.is_none() {
            let message = refusal(response).await.message;
            return Err(SetupError::Unauthorized { url, status, message });
        }
        let list: Value = serde_json::from_slice(&bounded_body(response).await).unwrap_or_default();
        let mut cards = list["data"].as_array().into_iter().flatten();
        let card = cards.find(|card| model.is_none_or(|model| card["id"] == model));
        Ok(Served {
            model: model.or_else(|| card?["id"].as_str()).map(str::to_owned),
            max_model_len: card
                .and_then(|card| card["max_model_len"].as_u64().or(card["meta"]["n_ctx"].as_u64())),
            is_llama_cpp: list["data"][0]["owned_by"] == "llamacpp",
            listed_instead: list["data"][0]["id"]
                .as_str()
                .filter(|_| card.is_none())
                .map(str::to_owned),
        })
    }

    /// Checks that the server takes `hint`. One that is only too busy for it will do.
    pub(crate) async fn try_hint(&self, hint: Vec<u8>) -> Result<(), SetupError> {
        let cause = match tokio::time::timeout(self.probe_timeout, self.prefetch(hint)).await {
            Ok(Ok(()) | Err(Failure { kind: FailureKind::Http(429), .. })) => return Ok(()),
            Ok(Err(failure)) => failure,
            Err(_) => Failure::new(FailureKind::Timeout, "no answer in time"),
        };
        let route = self.routes.prefetch.path().to_owned();
        Err(SetupError::NoHints { url: self.routes.origin(), route, cause })
    }

    /// The size of the server's cache blocks, from the metric that vLLM and Terrace export.
    pub(crate) async fn block_size(&self, served: &Served) -> Option<NonZeroU32> {
        // llama.cpp reuses a prompt up to the very token at which it differs.
        if served.is_llama_cpp {
            return Some(NonZeroU32::MIN);
        }
        let metrics = self.body_of(self.http.get(self.routes.metrics.clone())).await?;
        let metrics = String::from_utf8_lossy(&metrics);
        let labels =
            metrics.lines().find_map(|line| line.strip_prefix("vllm:cache_config_info{"))?;
        let value =
            labels.split(',').find_map(|label| label.trim().strip_prefix("block_size=\""))?;
        value.split('"').next()?.parse().ok()
    }

    /// The tokens of `text`, bare or as a request to an endpoint has them, if the server tells.
    pub(crate) async fn tokenize(
        &self,
        served: &Served,
        text: &str,
        sent_to: Option<Endpoint>,
    ) -> Option<Vec<u32>> {
        let chat = json!({"messages": [{"role": "user", "content": text}]});
        let request = match (served.is_llama_cpp, sent_to) {
            (false, Some(Endpoint::Chat)) => chat,
            (false, _) => json!({"prompt": text, "add_special_tokens": sent_to.is_some()}),
            (true, Some(Endpoint::Chat)) => {
                let rendered = self.ask(&self.routes.apply_template, served, chat).await?;
                json!({"content": rendered["prompt"].as_str()?, "add_special": true})
            }
            (true, _) => json!({"content": text, "add_special": sent_to.is_some()}),
        };
        let mut answer = self.ask(&self.routes.tokenize, served, request).await?;
        serde_json::from_value(answer.get_mut("tokens")?.take()).ok()
    }

    async fn ask(&self, route: &Url, served: &Served, mut request: Value) -> Option<Value> {
        if let Some(model) = &served.model {
            request["model"] = json!(model);
        }
        let post = self.http.post(route.clone()).body(request.to_string());
        serde_json::from_slice(&self.body_of(post).await?).ok()
    }

    async fn body_of(&self, request: RequestBuilder) -> Option<Vec<u8>> {
        let response = request.timeout(self.probe_timeout).send().await.ok()?;
        Some(bounded_body(response.error_for_status().ok()?).await)
    }
}

fn explain(error: reqwest::Error) -> String {
    if error.is_timeout() {
        return "no answer in time; a longer --timeout waits for a busy server".into();
    }
    match root_cause(&error.without_url()) {
        cause if cause.contains("certificate") => format!("{cause}; pass --ca-cert or --insecure"),
        cause if cause.contains("corrupt message") => format!("{cause}; is it http, not https?"),
        cause => cause,
    }
}
