//! What a request passes before its route: the API key, and a server that is shutting down.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::app::App;
use super::body;
use super::error::ApiError;
use crate::frontend::RequestError;
use crate::peer;

/// A request that passes carries its [`Tenant`](super::keys::Tenant) as an extension.
pub(super) async fn pass(
    State(app): State<Arc<App>>,
    mut request: Request,
    next: Next,
) -> Response {
    let path = request.uri().path();
    if matches!(path, "/health" | "/metrics") {
        return next.run(request).await;
    }
    let refusal = match app.options.keys.admit(request.headers()) {
        None => {
            app.frontend.metrics.unauthorized.increment(1);
            let problem = "this server needs a valid API key, sent as `Authorization: Bearer KEY` or `x-api-key: KEY`";
            ApiError::new(StatusCode::UNAUTHORIZED, problem).with_code("invalid_api_key")
        }
        // Peers may still come for blocks that were prefilled for them.
        Some(_) if path != peer::ROUTE && app.frontend.draining.load(Ordering::Relaxed) => {
            RequestError::shutting_down().into()
        }
        Some(tenant) => {
            request.extensions_mut().insert(tenant);
            return next.run(request).await;
        }
    };
    refuse(request, refusal).await
}

/// The body is read first, or a client that is still sending it would see only a broken connection.
pub(super) async fn refuse(request: Request, refusal: ApiError) -> Response {
    if !request.headers().contains_key(header::EXPECT) {
        body::discard(request.into_body().into_data_stream()).await;
    }
    refusal.into_response()
}
