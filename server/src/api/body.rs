//! Reads a JSON body within its size limit, and hands out its fields with errors that name them.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::{BodyDataStream, HttpBody};
use axum::extract::Request;
use axum::http::{StatusCode, header};
use futures::StreamExt;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::App;
use super::error::{ApiError, ApiResult};

/// The largest request body.
pub const MAX_BODY_BYTES: usize = 8 << 20;
const LARGE_BODY_BYTES: usize = 64 << 10;
/// The most that large bodies may take together, from their arrival until they are parsed.
const MAX_HELD_BYTES: usize = 512 << 20;
/// A body gets a second more than the client's timeout for each this many bytes that arrive.
const SLOWEST_BYTES_PER_S: f64 = 65_536.0;

/// A permit for each byte of the large bodies that may be held, and parsed, at once.
pub(super) struct Budget {
    held: Arc<Semaphore>,
    parsing: Arc<Semaphore>,
}

impl Default for Budget {
    fn default() -> Self {
        let [held, parsing] = [MAX_HELD_BYTES, MAX_BODY_BYTES].map(Semaphore::new).map(Arc::new);
        Self { held, parsing }
    }
}

/// Reads the body, and calls `parse` with it on a thread that may block.
pub(super) async fn parse<T: Send + 'static>(
    app: &Arc<App>,
    request: Request,
    parse: impl FnOnce(&App, &mut Fields) -> ApiResult<T> + Send + 'static,
) -> ApiResult<T> {
    let (app, (bytes, held)) = (Arc::clone(app), read(app, request).await?);
    // Parsing takes many times a body's size in memory, so large bodies take turns.
    let turn = match bytes.len() > LARGE_BODY_BYTES {
        true => app.bodies.parsing.clone().acquire_many_owned(bytes.len() as u32).await.ok(),
        false => None,
    };
    let work = move || {
        let _permits = (turn, held);
        let invalid = |error| {
            ApiError::new(
                StatusCode::BAD_REQUEST,
                format!("the body is not a JSON object: {error}"),
            )
        };
        let mut fields = Fields::parse(&bytes).map_err(invalid)?;
        match fields.take::<String>("model")? {
            Some(model) if model != app.model => Err(ApiError::unknown_model(&model, &app.model)),
            _ => parse(&app, &mut fields),
        }
    };
    let failed = |_| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "reading the request failed");
    tokio::task::spawn_blocking(work).await.map_err(failed)?
}

async fn read(app: &App, request: Request) -> ApiResult<(Vec<u8>, Option<OwnedSemaphorePermit>)> {
    let too_large = || {
        ApiError::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("the body is over the limit of {MAX_BODY_BYTES} bytes"),
        )
    };
    let declared_too_large = request.body().size_hint().lower() > MAX_BODY_BYTES as u64;
    if declared_too_large && request.headers().contains_key(header::EXPECT) {
        return Err(too_large());
    }
    let (mut stream, mut bytes) = (request.into_body().into_data_stream(), Vec::new());
    let (start, patience) = (Instant::now(), app.options.client_timeout);
    let mut held: Option<OwnedSemaphorePermit> = None;
    let refusal = loop {
        if declared_too_large || bytes.len() > MAX_BODY_BYTES {
            break too_large();
        }
        let earned = Duration::from_secs_f64(bytes.len() as f64 / SLOWEST_BYTES_PER_S);
        let left = (patience + earned).saturating_sub(start.elapsed()).min(patience);
        let next = timeout(left, stream.next()).await.map_err(|_| {
            app.metrics.timed_out.increment(1);
            ApiError::new(StatusCode::REQUEST_TIMEOUT, "the body arrived too slowly")
        })?;
        let Some(chunk) = next else { return Ok((bytes, held)) };
        let chunk = chunk.map_err(|error| {
            ApiError::new(StatusCode::BAD_REQUEST, format!("the body was cut off: {error}"))
        })?;
        bytes.extend_from_slice(&chunk);
        if bytes.len() > LARGE_BODY_BYTES {
            match (app.bodies.held.clone().try_acquire_many_owned(chunk.len() as u32), &mut held) {
                (Ok(more), Some(held)) => held.merge(more),
                (Ok(first), None) => held = Some(first),
                (Err(_), _) => {
                    let problem = "too many large requests are arriving at once";
                    break ApiError::new(StatusCode::TOO_MANY_REQUESTS, problem);
                }
            }
        }
    };
    drop((bytes, held));
    discard(stream).await;
    Err(refusal)
}

/// Lets a client finish sending, briefly. Closing under it would reset the connection, and it would
/// never see the answer.
pub(super) async fn discard(mut stream: BodyDataStream) {
    let drain = async {
        while let Ok(Some(Ok(_))) = timeout(Duration::from_millis(200), stream.next()).await {}
    };
    let _ = timeout(Duration::from_secs(1), drain).await;
}

/// The fields of a body that have not been taken yet. `null` counts as absent.
pub(super) struct Fields(Map<String, Value>);

impl Fields {
    pub(super) fn parse(json: &[u8]) -> serde_json::Result<Self> {
        serde_json::from_slice(json).map(Self)
    }

    pub(super) fn take<T: DeserializeOwned>(&mut self, name: &str) -> ApiResult<Option<T>> {
        self.0.swap_remove(name).map_or(Ok(None), |value| convert(name, value))
    }

    pub(super) fn require<T: DeserializeOwned>(&mut self, name: &str) -> ApiResult<T> {
        self.take(name)?.ok_or_else(|| ApiError::invalid(name, "this field is required"))
    }

    pub(super) fn flag(&mut self, name: &str, default: bool) -> ApiResult<bool> {
        Ok(self.take(name)?.unwrap_or(default))
    }

    pub(super) fn within<T: DeserializeOwned + PartialOrd + Display>(
        &mut self,
        name: &str,
        range: RangeInclusive<T>,
    ) -> ApiResult<Option<T>> {
        match self.take::<T>(name)? {
            Some(value) if !range.contains(&value) => Err(ApiError::invalid(
                name,
                format!("must be from {} to {}, not {value}", range.start(), range.end()),
            )),
            value => Ok(value),
        }
    }
}

/// Converts the value of the field `name`. An error names the path to what is wrong inside it.
pub(super) fn convert<T: DeserializeOwned>(name: &str, value: Value) -> ApiResult<T> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let path = match error.path().to_string() {
            path if path == "." => String::new(),
            path if path.starts_with('[') => path,
            path => format!(".{path}"),
        };
        ApiError::invalid(&format!("{name}{path}"), error.inner())
    })
}
