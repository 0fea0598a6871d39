//! `POST /v1/chat/completions`

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::response::Response;
use serde_json::{Value, json};
use terrace_scheduler::{MAX_TOP_LOGPROBS, TokenId};

use super::app::App;
use super::error::{ApiError, ApiResult};
use super::fields::Fields;
use super::pieces::Pieces;
use super::render::{self, Prompts};
use super::reply::{Dialect, answer};
use super::{messages, structured_output};
use crate::Tokenizer;
use crate::chat::{AnswerParts, CallPart};
use crate::frontend::{Delta, GenerationRequest, Params, TokenLogprobs};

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

pub(super) async fn render(State(app): State<Arc<App>>, request: Request) -> ApiResult<Response> {
    render::completion(app, request, &CHAT, Prompts::One).await
}

fn parse(app: &App, fields: &mut Fields, mut params: Params) -> ApiResult<GenerationRequest> {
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
    let conversation = messages::conversation(fields.require("messages")?, fields)?;
    let output = structured_output::take(fields)?;
    Ok(GenerationRequest::chat(&app.frontend, conversation, output, params)?)
}

fn content(delta: Delta, streamed: bool) -> (&'static str, Value) {
    let (text, AnswerParts { reasoning, calls }) = (delta.text, delta.parts);
    let mut message =
        if streamed { json!({}) } else { json!({"role": "assistant", "content": null}) };
    if !text.is_empty() || !streamed && calls.is_empty() && reasoning.is_empty() {
        message["content"] = text.into();
    }
    if !reasoning.is_empty() {
        // vLLM has had both names, and clients know one or the other.
        message["reasoning"] = reasoning.as_str().into();
        message["reasoning_content"] = reasoning.into();
    }
    if !calls.is_empty() {
        message["tool_calls"] = calls.into_iter().map(|part| call(part, streamed)).collect();
    }
    (if streamed { "delta" } else { "message" }, message)
}

fn call(CallPart { index, name, arguments }: CallPart, streamed: bool) -> Value {
    let mut call = match name {
        Some(name) => json!({
            "id": format!("call_{:032x}", rand::random::<u128>()),
            "type": "function",
            "function": {"name": name, "arguments": arguments},
        }),
        None => json!({"function": {"arguments": arguments}}),
    };
    if streamed {
        call["index"] = index.into();
    }
    call
}

fn logprobs(token_logprobs: Vec<TokenLogprobs>, tokenizer: Arc<Tokenizer>) -> Pieces {
    let content =
        token_logprobs.into_iter().filter_map(move |TokenLogprobs { token, logprobs, .. }| {
            let entry = |&(token, logprob): &(TokenId, f32)| {
                let bytes = tokenizer.bytes(token);
                json!({"token": String::from_utf8_lossy(bytes), "logprob": logprob, "bytes": bytes})
            };
            let logprobs = logprobs?;
            let mut item = entry(&(token, logprobs.logprob));
            item["top_logprobs"] = logprobs.top.iter().map(entry).collect();
            Some(item)
        });
    Pieces::object(&json!({}), [("content", Pieces::list(content))])
}
