//! What a server tells about itself before a run. None of this makes it generate a token.

use std::num::NonZeroU32;

use reqwest::RequestBuilder;
use serde_json::{Value, json};

use super::{Client, SetupError, bounded_body, refusal, root_cause};
use crate::report::{Failure, FailureKind};

/// The model that a run loads.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Served {
    /// Its name, unless neither the user nor the server gave one.
    pub model: Option<String>,
    /// Its context, if the server states it.
    pub max_model_len: Option<u64>,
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
            max_model_len: card.and_then(|card| card["max_model_len"].as_u64()),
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
    pub(crate) async fn block_size(&self) -> Option<NonZeroU32> {
        let metrics = self.body_of(self.http.get(self.routes.metrics.clone())).await?;
        let metrics = String::from_utf8_lossy(&metrics);
        let labels =
            metrics.lines().find_map(|line| line.strip_prefix("vllm:cache_config_info{"))?;
        let value =
            labels.split(',').find_map(|label| label.trim().strip_prefix("block_size=\""))?;
        value.split('"').next()?.parse().ok()
    }

    /// The tokens that `/tokenize` gives for `request`, if the server has that route.
    pub(crate) async fn tokenize(
        &self,
        model: Option<&str>,
        mut request: Value,
    ) -> Option<Vec<u32>> {
        if let Some(model) = model {
            request["model"] = json!(model);
        }
        let post = self.http.post(self.routes.tokenize.clone()).body(request.to_string());
        let mut answer: Value = serde_json::from_slice(&self.body_of(post).await?).ok()?;
        serde_json::from_value(answer.get_mut("tokens")?.take()).ok()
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
