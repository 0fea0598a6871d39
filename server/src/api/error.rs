//! Errors in OpenAI's shape.

use std::fmt::Display;

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

/// A message may quote the client's input, which can be megabytes long.
const MAX_MESSAGE_BYTES: usize = 600;

pub(super) type ApiResult<T> = Result<T, ApiError>;

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub(super) struct ApiError {
    status: StatusCode,
    message: String,
    param: Option<String>,
    code: Option<&'static str>,
}

impl ApiError {
    pub(super) fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: shorten(&message.into()), param: None, code: None }
    }

    /// A 400 about one field.
    pub(super) fn invalid(param: &str, problem: impl Display) -> Self {
        Self {
            param: Some(shorten(param)),
            ..Self::new(StatusCode::BAD_REQUEST, format!("`{param}`: {problem}"))
        }
    }

    pub(super) fn unknown_model(asked: &str, served: &str) -> Self {
        let problem = format!("this server has only `{served}`, not `{asked}`");
        Self { status: StatusCode::NOT_FOUND, ..Self::invalid("model", problem) }
            .with_code("model_not_found")
    }

    pub(super) fn worker_stopped() -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "the model has stopped; see the server's log")
    }

    pub(super) fn shutting_down() -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "the server is shutting down")
            .with_code("shutting_down")
    }

    pub(super) fn with_code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    pub(super) fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}})
    }
}

fn shorten(text: &str) -> String {
    match text.len() > MAX_MESSAGE_BYTES {
        true => format!("{}…", &text[..text.floor_char_boundary(MAX_MESSAGE_BYTES)]),
        false => text.into(),
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.body())).into_response();
        let (name, value) = match self.status {
            StatusCode::TOO_MANY_REQUESTS => (header::RETRY_AFTER, "1"),
            StatusCode::UNAUTHORIZED => (header::WWW_AUTHENTICATE, "Bearer"),
            _ => return response,
        };
        response.headers_mut().insert(name, HeaderValue::from_static(value));
        response
    }
}
