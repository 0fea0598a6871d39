//! OpenAI's Responses API: `POST /v1/responses`, and `GET` and `DELETE /v1/responses/ID`.

mod custom;
mod input;
mod reply;
mod request;
mod tools;

use std::sync::Arc;
use std::time::Instant;

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Request, State};
use axum::http::Uri;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde_json::{Value, json};

use self::input::Input;
use super::app::App;
use super::error::{ApiError, ApiResult};
use super::keys::Tenant;
use super::render::{self, Prompts};
use super::{blocks, body, handoff};
use crate::frontend::Generation;

pub(super) async fn create(State(app): State<Arc<App>>, request: Request) -> ApiResult<Response> {
    let (arrived, host) = (Instant::now(), handoff::host(&request));
    let gathered = body::parse_and_hold(&app, request, |app, fields| {
        let input = Input::gather(&app.responses, fields)?;
        Ok((input, fields.take_all()))
    });
    // A small body can bring back a long conversation, so the rest waits in the lane for all of it.
    let ((input, mut fields), held) = gathered.await?;
    let (lanes, shared) = (&app.bodies.lanes, app.clone());
    let read = lanes.run(input.bytes, move || request::take(&shared, input, &mut fields));
    let (prepared, mut reply) = read.await?;
    reply.held = held;
    let generation = Generation::start(app.frontend.clone(), prepared, arrived).await?;
    blocks::reply(reply, generation, host).await
}

pub(super) async fn render(State(app): State<Arc<App>>, request: Request) -> ApiResult<Response> {
    let gathered = body::parse_and_hold(&app, request, |app, fields| {
        render::disarm(fields)?;
        Ok((Input::gather(&app.responses, fields)?, fields.take_all()))
    });
    let (((input, mut fields), _held), shared) = (gathered.await?, app.clone());
    let read = app.bodies.lanes.run(input.bytes, move || {
        let (prepared, _) = request::take(&shared, input, &mut fields)?;
        Ok(render::reply(&shared, &prepared, Prompts::One))
    });
    read.await
}

type Id = Result<Path<String>, PathRejection>;

fn id_in(path: Id) -> ApiResult<String> {
    path.map(|Path(id)| id).map_err(|error| ApiError::invalid("response_id", error))
}

pub(super) async fn retrieve(
    State(app): State<Arc<App>>,
    Extension(tenant): Extension<Tenant>,
    uri: Uri,
    id: Id,
) -> ApiResult<Response> {
    // A client that reads events would find none in the JSON, and report no error.
    if uri.query().is_some_and(|query| query.split('&').any(|pair| pair == "stream=true")) {
        return Err(ApiError::invalid("stream", "a stored response cannot be streamed"));
    }
    let stored = app.responses.get(tenant, "response_id", &id_in(id)?)?;
    Ok(reply::from_store(&stored).into_response())
}

pub(super) async fn delete(
    State(app): State<Arc<App>>,
    Extension(tenant): Extension<Tenant>,
    id: Id,
) -> ApiResult<Json<Value>> {
    let id = id_in(id)?;
    app.responses.delete(tenant, "response_id", &id)?;
    Ok(Json(json!({"id": id, "object": "response", "deleted": true})))
}
