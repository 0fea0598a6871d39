//! Anthropic's Messages API: `POST /v1/messages` and `/v1/messages/count_tokens`.

mod reply;
mod request;

use std::sync::Arc;
use std::time::Instant;

use axum::Json;
use axum::extract::{Request, State};
use axum::response::Response;
use serde_json::{Value, json};

use self::reply::MessageReply;
use super::app::App;
use super::error::ApiResult;
use super::{blocks, body, handoff, params, unsupported};
use crate::frontend::{Generation, GenerationRequest};

pub(super) async fn create(State(app): State<Arc<App>>, request: Request) -> ApiResult<Response> {
    let (arrived, host) = (Instant::now(), handoff::host(&request));
    let parsed = body::parse_and_hold(&app, request, |app, fields| {
        let params = params::take_for_one(app, fields, "max_tokens", "stop_sequences")?;
        let (conversation, output) = request::take(fields)?;
        unsupported::refuse(fields)?;
        let request = GenerationRequest::chat(&app.frontend, conversation, output, params)?;
        Ok(request.prepare(&app.frontend)?)
    });
    let (prepared, held) = parsed.await?;
    let generation = Generation::start(app.frontend.clone(), prepared, arrived).await?;
    drop(held);
    blocks::reply(MessageReply::new(app.model.clone()), generation, host).await
}

pub(super) async fn count_tokens(
    State(app): State<Arc<App>>,
    request: Request,
) -> ApiResult<Json<Value>> {
    body::parse(&app, request, |app, fields| {
        let prompt = app.frontend.chat_prompt(request::take(fields)?.0)?;
        Ok(Json(json!({"input_tokens": prompt.tokens.len()})))
    })
    .await
}
