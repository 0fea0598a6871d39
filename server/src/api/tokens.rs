//! `POST /tokenize` and `POST /detokenize`, with vLLM's fields.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Request, State};
use serde_json::{Value, json};
use terrace_scheduler::TokenId;

use super::error::{ApiError, ApiResult};
use super::prompt::Prompt;
use super::{App, body, unsupported};

pub(super) async fn tokenize(
    State(app): State<Arc<App>>,
    request: Request,
) -> ApiResult<Json<Value>> {
    body::parse(&app, request, |app, fields| {
        let Prompt { tokens, .. } = match fields.take("messages")? {
            Some(messages) => app.chat_prompt(messages, fields)?.0,
            None => app.text_prompt("prompt", fields.require("prompt")?, fields.flag("add_special_tokens", true)?)?,
        };
        unsupported::refuse(fields)?;
        Ok(Json(json!({"count": tokens.len(), "max_model_len": app.limits.max_model_len, "tokens": tokens})))
    })
    .await
}

pub(super) async fn detokenize(
    State(app): State<Arc<App>>,
    request: Request,
) -> ApiResult<Json<Value>> {
    body::parse(&app, request, |app, fields| {
        let tokens: Vec<TokenId> = fields.require("tokens")?;
        app.check_tokens("tokens", &tokens)?;
        let text =
            app.tokenizer.decode(&tokens).map_err(|error| ApiError::invalid("tokens", error))?;
        Ok(Json(json!({"prompt": text})))
    })
    .await
}
