//! `POST /v1/chat/completions`

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::response::Response;
use serde_json::{Value, json};
use terrace_scheduler::{MAX_TOP_LOGPROBS, TokenId};

use super::App;
use super::body::Fields;
use super::choice::Delta;
use super::error::{ApiError, ApiResult};
use super::generation::Order;
use super::params::Params;
use super::reply::{Dialect, answer};
use crate::Tokenizer;

const CHAT: Dialect = Dialect {
    id_prefix: "chatcmpl",
    object: "chat.completion",
    chunk_object: "chat.completion.chunk",
    parse,
    content,
    opening: Some(|| ("delta", json!({"role": "assistant", "content": ""}))),
    logprobs,
};

pub(super) async fn create(State(app): State<Arc<App>>, request: Request) -> ApiResult<Response> {
    answer(app, request, &CHAT).await
}

fn parse(app: &App, fields: &mut Fields) -> ApiResult<Order> {
    let mut params = Params::take(app, fields)?;
    params.sampling.logprobs = match (
        fields.flag("logprobs", false)?,
        fields.within("top_logprobs", 0..=MAX_TOP_LOGPROBS)?,
    ) {
        (true, top) => Some(top.unwrap_or(0)),
        (false, None | Some(0)) => None,
        (false, Some(_)) => {
            return Err(ApiError::invalid("top_logprobs", "needs `logprobs: true`"));
        }
    };
    if fields.flag("echo", false)? {
        return Err(ApiError::invalid("echo", "only /v1/completions can echo its prompt"));
    }
    let (text, add_special_tokens) = app.render_messages(fields.require("messages")?, fields)?;
    let prompts = vec![app.text_prompt("messages", text, add_special_tokens)?];
    Ok(Order { field: "messages", prompts, params, echo: false, default_max_tokens: usize::MAX })
}

fn content(text: String, streamed: bool) -> (&'static str, Value) {
    match streamed {
        true if text.is_empty() => ("delta", json!({})),
        true => ("delta", json!({"content": text})),
        false => ("message", json!({"role": "assistant", "content": text})),
    }
}

fn logprobs(delta: &Delta, tokenizer: &Tokenizer) -> Value {
    let entry = |&(token, logprob): &(TokenId, f32)| {
        let bytes = tokenizer.bytes(token);
        json!({"token": String::from_utf8_lossy(bytes), "logprob": logprob, "bytes": bytes})
    };
    let content = delta.rated.iter().filter_map(|rated| {
        let logprobs = rated.logprobs.as_ref()?;
        let mut item = entry(&(rated.token, logprobs.logprob));
        item["top_logprobs"] = logprobs.top.iter().map(entry).collect();
        Some(item)
    });
    Value::from_iter([("content", content.collect::<Value>())])
}
