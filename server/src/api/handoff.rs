//! The HTTP side of a handoff between processes: what a prefill request answers with, and the route
//! by which peers connect.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::Value;

use super::app::App;
use super::error::{ApiError, ApiResult};
use crate::frontend::{Generation, TRANSFER_FIELD};
use crate::peer::PROTOCOL;

/// The address that a request was sent to.
pub(super) fn host(request: &Request) -> Option<Authority> {
    request.headers().get(header::HOST)?.as_bytes().try_into().ok()
}

/// Adds what a router passes on to the decode request, if this is a prefill request.
pub(super) fn add_to_reply(reply: &mut Value, generation: &Generation, host: Option<&Authority>) {
    let host = host.map(|host| (host.host(), host.port_u16().unwrap_or(80)));
    if let Some(params) = generation.handover(host) {
        reply[TRANSFER_FIELD] = params;
    }
}

/// `GET /v1/kv/peer`
pub(super) async fn connect(
    State(app): State<Arc<App>>,
    mut request: Request,
) -> ApiResult<Response> {
    let network = app.frontend.open_network()?.clone();
    if request.headers().get(header::UPGRADE).is_none_or(|protocol| protocol != PROTOCOL) {
        let problem = format!("this route is for peers, which upgrade to {PROTOCOL}");
        return Err(ApiError::new(StatusCode::UPGRADE_REQUIRED, problem));
    }
    if !network.accept(hyper::upgrade::on(&mut request), app.frontend.worker.core.clone()) {
        return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, "too many peers are connected"));
    }
    let headers = [(header::CONNECTION, "upgrade"), (header::UPGRADE, PROTOCOL)];
    Ok((StatusCode::SWITCHING_PROTOCOLS, headers).into_response())
}
