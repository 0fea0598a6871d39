//! CORS: which web pages may call the server from a browser. By default none may.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderValue, Method, header};
use axum::middleware::Next;
use axum::response::Response;

use super::app::App;

/// It comes before the API key is checked, because a browser sends none with its preflight.
pub(super) async fn allow(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    let allowed = &app.options.allowed_origins;
    if allowed.is_empty() {
        return next.run(request).await;
    }
    let is_allowed = |origin: &&HeaderValue| {
        let is_same = |each: &String| each.as_bytes().eq_ignore_ascii_case(origin.as_bytes());
        allowed.iter().any(|each| each == "*" || is_same(each))
    };
    let origin = request.headers().get(header::ORIGIN).filter(is_allowed).cloned();
    let mut response = match origin.is_some() && request.method() == Method::OPTIONS {
        true => preflight(&request),
        false => next.run(request).await,
    };
    let headers = response.headers_mut();
    headers.append(header::VARY, HeaderValue::from_static("origin"));
    headers.extend(origin.map(|origin| (header::ACCESS_CONTROL_ALLOW_ORIGIN, origin)));
    response
}

fn preflight(request: &Request) -> Response {
    let mut response = Response::default();
    let asked = request.headers().get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
    let headers = response.headers_mut();
    headers.extend(asked.map(|names| (header::ACCESS_CONTROL_ALLOW_HEADERS, names)));
    headers.extend([
        (header::ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET, POST, DELETE")),
        (header::ACCESS_CONTROL_MAX_AGE, HeaderValue::from_static("600")),
    ]);
    response
}
