//! `POST /tokenize` and `POST /detokenize`, with vLLM's fields.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde_json::json;
use terrace_scheduler::TokenId;

use super::app::App;
use super::error::{ApiError, ApiResult};
use super::{body, messages, unsupported};
use crate::frontend::{MODERATE_TEXT_BYTES, Prompt};

#[derive(Serialize)]
struct Tokenized<'a> {
    count: usize,
    max_model_len: usize,
    tokens: &'a [TokenId],
}

pub(super) async fn tokenize(State(app): State<Arc<App>>, request: Request) -> ApiResult<Response> {
    body::parse(&app, request, |app, fields| {
        let Prompt { tokens, .. } = match fields.take("messages")? {
            Some(messages) => {
                app.frontend.chat_prompt(messages::conversation(messages, fields)?)?
            }
            None => {
                let text = fields.require("prompt")?;
                app.frontend.text_prompt(
                    "prompt",
                    text,
                    fields.flag("add_special_tokens", true)?,
                )?
            }
        };
        unsupported::refuse(fields)?;
        let (count, max_model_len) = (tokens.len(), app.frontend.limits.max_model_len);
        Ok(Json(Tokenized { count, max_model_len, tokens: &tokens }).into_response())
    })
    .await
}

pub(super) async fn detokenize(
    State(app): State<Arc<App>>,
    request: Request,
) -> ApiResult<Response> {
    body::parse(&app, request, |app, fields| {
        let tokens: Vec<TokenId> = fields.require("tokens")?;
        // As many as `/tokenize` can give.
        let most = app.frontend.limits.max_model_len.max(MODERATE_TEXT_BYTES);
        if tokens.len() > most {
            return Err(ApiError::invalid("tokens", format!("may list at most {most} tokens")));
        }
        app.frontend.check_tokens("tokens", &tokens)?;
        let most = app.frontend.max_text_bytes();
        if app.frontend.tokenizer.text_bytes(&tokens) > most {
            return Err(ApiError::invalid("tokens", format!("may spell at most {most} bytes")));
        }
        let text = app
            .frontend
            .tokenizer
            .decode(&tokens)
            .map_err(|error| ApiError::invalid("tokens", error))?;
        Ok(Json(json!({"prompt": text})).into_response())
    })
    .await
}
