//! What a request passes before its route: the API key, and a server that is shutting down.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::error::ApiError;
use super::{App, body};
use crate::peer;

/// The keys that a server accepts. With none, it accepts anyone.
///
/// Only their hashes are kept. Those are equally long, and `blake3::Hash` compares in constant time.
#[derive(Clone, Default)]
pub struct ApiKeys(Vec<blake3::Hash>);

impl fmt::Debug for ApiKeys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} keys", self.0.len())
    }
}

impl ApiKeys {
    /// Fails on a key that a header could not carry.
    pub fn new(keys: &[String]) -> Result<Self, &'static str> {
        let hash = |key: &String| match key.bytes().all(|byte| byte.is_ascii_graphic()) {
            _ if key.is_empty() => Err("an API key is empty"),
            true => Ok(blake3::hash(key.as_bytes())),
            false => Err("an API key may have only ASCII characters, and no blanks"),
        };
        keys.iter().map(hash).collect::<Result<_, _>>().map(Self)
    }

    fn admit(&self, headers: &HeaderMap) -> bool {
        let offered = headers.get(header::AUTHORIZATION).and_then(|value| {
            let (scheme, key) = value.to_str().ok()?.split_once(' ')?;
            scheme.eq_ignore_ascii_case("bearer").then(|| blake3::hash(key.trim().as_bytes()))
        });
        let is_known = |offered| self.0.iter().fold(false, |any, key| any | (*key == offered));
        self.0.is_empty() || offered.is_some_and(is_known)
    }
}

pub(super) async fn pass(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    let refusal = match request.uri().path() {
        "/health" | "/metrics" => None,
        _ if !app.options.keys.admit(request.headers()) => {
            app.metrics.unauthorized.increment(1);
            let problem = "this server needs a valid API key, sent as `Authorization: Bearer KEY`";
            Some(ApiError::new(StatusCode::UNAUTHORIZED, problem).with_code("invalid_api_key"))
        }
        // Peers may still come for blocks that were prefilled for them.
        peer::ROUTE => None,
        _ => app.draining.load(Ordering::Relaxed).then(ApiError::shutting_down),
    };
    let Some(refusal) = refusal else { return next.run(request).await };
    if !request.headers().contains_key(header::EXPECT) {
        body::discard(request.into_body().into_data_stream()).await;
    }
    refusal.into_response()
}
