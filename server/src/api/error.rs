//! Errors in OpenAI's shape, and in Anthropic's.

use std::fmt::Display;

use axum::Json;
use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::frontend::{ErrorKind, RequestError};

/// A message may quote the client's input, which can be megabytes long.
const MAX_MESSAGE_BYTES: usize = 600;

pub(super) type ApiResult<T> = Result<T, ApiError>;

#[derive(Clone, Debug, thiserror::Error)]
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

    pub(super) fn unknown_model(asked: &str, served: impl Iterator<Item = impl Display>) -> Self {
        let served: Vec<_> = served.map(|name| format!("`{name}`")).collect();
        let problem = format!("this server has only {}, not `{asked}`", served.join(" and "));
        Self::invalid("model", problem)
            .with_status(StatusCode::NOT_FOUND)
            .with_code("model_not_found")
    }

    pub(super) fn with_status(self, status: StatusCode) -> Self {
        Self { status, ..self }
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

    pub(super) fn anthropic_body(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "api_error",
            _ => "invalid_request_error",
        };
        // Agents know by these words that they have to shorten the conversation.
        let start =
            if self.code == Some("context_length_exceeded") { "prompt is too long: " } else { "" };
        json!({"type": "error", "error": {"type": kind, "message": format!("{start}{self}")}})
    }
}

impl From<RequestError> for ApiError {
    fn from(RequestError { kind, problem, field, code }: RequestError) -> Self {
        let status = match kind {
            ErrorKind::Invalid => StatusCode::BAD_REQUEST,
            ErrorKind::Forbidden => StatusCode::FORBIDDEN,
            ErrorKind::TooSlow => StatusCode::REQUEST_TIMEOUT,
            ErrorKind::Busy => StatusCode::TOO_MANY_REQUESTS,
            ErrorKind::Internal => StatusCode::INTERNAL_SERVER_ERROR,
            ErrorKind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        };
        let error = match field {
            Some(field) => Self::invalid(&field, problem),
            None => Self::new(status, problem),
        };
        Self { status, code, ..error }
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
        let status = self.status;
        response.extensions_mut().insert(self);
        let (name, value) = match status {
            StatusCode::TOO_MANY_REQUESTS => (header::RETRY_AFTER, "1"),
            StatusCode::UNAUTHORIZED => (header::WWW_AUTHENTICATE, "Bearer"),
            _ => return response,
        };
        response.headers_mut().insert(name, HeaderValue::from_static(value));
        response
    }
}

/// Gives every error under `/v1/messages` the shape of that API, whichever layer made it.
pub(super) async fn reshape(request: Request, next: Next) -> Response {
    let is_anthropic = request.uri().path().starts_with("/v1/messages");
    let mut response = next.run(request).await;
    if let Some(error) = response.extensions_mut().remove::<ApiError>().filter(|_| is_anthropic) {
        response.headers_mut().remove(header::CONTENT_LENGTH);
        *response.body_mut() = error.anthropic_body().to_string().into();
    }
    response
}
