//! The `render` routes: the tokens that a request would have, for a router that matches them with
//! KV events. A body is read and checked as it is for an answer.

use std::sync::Arc;

use axum::Json;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde_json::Value;
use terrace_scheduler::TokenId;

use super::app::App;
use super::error::ApiResult;
use super::fields::Fields;
use super::reply::Dialect;
use super::{body, params, unsupported};
use crate::frontend::{PreparedRequest, TRANSFER_FIELD};

#[derive(Serialize)]
struct Rendered<'a> {
    request_id: String,
    model: &'a str,
    token_ids: &'a [TokenId],
}

/// What a route gives for a request.
#[derive(Clone, Copy)]
pub(super) enum Prompts {
    One,
    List,
}

pub(super) async fn completion(
    app: Arc<App>,
    request: Request,
    dialect: &'static Dialect,
    prompts: Prompts,
) -> ApiResult<Response> {
    body::parse(&app, request, move |app, fields| {
        disarm(fields)?;
        let params = params::take(app, fields, "stop")?;
        let request = (dialect.parse)(app, fields, params)?;
        unsupported::refuse(fields)?;
        Ok(reply(app, &request.prepare(&app.frontend)?, prompts))
    })
    .await
}

/// Keeps the reading of a body from ending its leases, or using up one of the seeds of `--seed`.
pub(super) fn disarm(fields: &mut Fields) -> ApiResult<()> {
    fields.take::<Value>(TRANSFER_FIELD)?;
    fields.set_default("seed", 0.into());
    Ok(())
}

pub(super) fn reply(app: &App, request: &PreparedRequest, prompts: Prompts) -> Response {
    let mut all = request.prompt_tokens().map(|token_ids| Rendered {
        request_id: format!("{:032x}", rand::random::<u128>()),
        model: &app.model,
        token_ids,
    });
    match prompts {
        Prompts::One => Json(all.next()).into_response(),
        Prompts::List => Json(all.collect::<Vec<_>>()).into_response(),
    }
}
