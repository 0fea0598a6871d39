//! CORS: which web pages may call the server from a browser. By default none may.
//!
//! A browser sends a simple POST without asking first, so to withhold the CORS headers only hides
//! the answer. The request itself has to be refused.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;

use super::app::App;
use super::error::ApiError;
use super::{gate, handoff};

/// It comes before the API key is checked, because a browser sends none with its preflight.
pub(super) async fn allow(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    let allowed = &app.options.allowed_origins;
    let origin = request.headers().get(header::ORIGIN).cloned();
    let page = origin.as_ref().map(|origin| String::from_utf8_lossy(origin.as_bytes()));
    let is_listed = page.as_ref().is_some_and(|page| {
        allowed.iter().any(|each| each == "*" || each.eq_ignore_ascii_case(page))
    });
    let mut response = match page {
        Some(_) if is_listed && request.method() == Method::OPTIONS => preflight(&request),
        Some(page) if !is_listed && !is_same_origin(&app, &request, &page) => {
            let problem = format!(
                "web pages may call this server only if --allowed-origins lists them, and it does not list {page}"
            );
            let error = ApiError::new(StatusCode::FORBIDDEN, problem);
            gate::refuse(request, error.with_code("origin_not_allowed")).await
        }
        _ => next.run(request).await,
    };
    let headers = response.headers_mut();
    if !allowed.is_empty() {
        headers.append(header::VARY, HeaderValue::from_static("origin"));
    }
    let origin = origin.filter(|_| is_listed);
    headers.extend(origin.map(|origin| (header::ACCESS_CONTROL_ALLOW_ORIGIN, origin)));
    response
}

/// Whether the page and the API have one address, as they have behind a proxy that serves both.
fn is_same_origin(app: &App, request: &Request, page: &str) -> bool {
    // No script can set this header, and it holds even if the proxy has changed `Host`.
    if let Some(site) = request.headers().get("sec-fetch-site") {
        return site == "same-origin";
    }
    let (Some((scheme, address)), Some(host)) = (page.split_once("://"), handoff::host(request))
    else {
        return false;
    };
    // Any site can point its own name at 127.0.0.1 (DNS rebinding). That matters where loopback is
    // the server's only guard.
    let name = host.host().trim_matches(['[', ']']);
    let can_be_rebound =
        scheme != "https" && name != "localhost" && name.parse::<IpAddr>().is_err();
    let trusts_loopback = app.frontend.on_loopback.get() == Some(&true)
        && app.options.keys.admit(&HeaderMap::new()).is_some();
    host == address && !(can_be_rebound && trusts_loopback)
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
