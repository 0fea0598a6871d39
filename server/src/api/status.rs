//! The routes that describe the server: `/v1/models`, `/version`, `/health` and `/metrics`.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::header;
use axum::response::IntoResponse;
use serde_json::{Value, json};

use super::app::App;
use super::error::{ApiError, ApiResult};

pub(super) async fn models(State(app): State<Arc<App>>) -> Json<Value> {
    let cards: Vec<_> = app.names().map(|name| card(&app, name)).collect();
    Json(json!({"object": "list", "data": cards}))
}

pub(super) async fn version() -> Json<Value> {
    Json(json!({"version": env!("CARGO_PKG_VERSION")}))
}

pub(super) async fn model(
    State(app): State<Arc<App>>,
    name: Result<Path<String>, PathRejection>,
) -> ApiResult<Json<Value>> {
    let Path(name) = name.map_err(|error| ApiError::invalid("model", error))?;
    match app.serves(&name) {
        true => Ok(Json(card(&app, &name))),
        false => Err(ApiError::unknown_model(&name, app.names())),
    }
}

pub(super) async fn health(State(app): State<Arc<App>>) -> ApiResult<Json<Value>> {
    match app.frontend.worker.is_alive() && !app.frontend.draining.load(Ordering::Relaxed) {
        true => Ok(Json(json!({"status": "ok"}))),
        false => Err(app.frontend.unavailable().into()),
    }
}

pub(super) async fn metrics(State(app): State<Arc<App>>) -> impl IntoResponse {
    (
        [(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")],
        app.frontend.metrics.registry.render(),
    )
}

fn card(app: &App, name: &str) -> Value {
    json!({
        "id": name,
        "object": "model",
        "created": app.started,
        "owned_by": "terrace",
        "max_model_len": app.frontend.limits.max_model_len,
    })
}
