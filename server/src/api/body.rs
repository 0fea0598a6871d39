//! Reads a JSON body within its size limit, and hands out its fields with errors that name them.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{BodyDataStream, HttpBody};
use axum::extract::Request;
use axum::http::{StatusCode, header};
use futures::StreamExt;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use tokio::time::timeout;

use super::App;
use super::error::{ApiError, ApiResult};

/// The largest request body.
pub const MAX_BODY_BYTES: usize = 8 << 20;
const LARGE_BODY_BYTES: usize = 64 << 10;

/// Reads the body, and calls `parse` with it on a thread that may block.
pub(super) async fn parse<T: Send + 'static>(
    app: &Arc<App>,
    request: Request,
    parse: impl FnOnce(&App, &mut Fields) -> ApiResult<T> + Send + 'static,
) -> ApiResult<T> {
    let (app, bytes) = (Arc::clone(app), read(request).await?);
    // Parsing takes many times a body's size in memory, so large bodies take turns.
    let turn = match bytes.len() > LARGE_BODY_BYTES {
        true => Arc::clone(&app.parsing).acquire_many_owned(bytes.len() as u32).await.ok(),
        false => None,
    };
    let work = move || {
        let _turn = turn;
        let invalid = |error| {
            ApiError::new(
                StatusCode::BAD_REQUEST,
                format!("the body is not a JSON object: {error}"),
            )
        };
        let mut fields = Fields(serde_json::from_slice(&bytes).map_err(invalid)?);
        match fields.take::<String>("model")? {
            Some(model) if model != app.model => Err(ApiError::unknown_model(&model, &app.model)),
            _ => parse(&app, &mut fields),
        }
    };
    let failed = |_| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "reading the request failed");
    tokio::task::spawn_blocking(work).await.map_err(failed)?
}

async fn read(request: Request) -> ApiResult<Vec<u8>> {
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
    while !declared_too_large && bytes.len() <= MAX_BODY_BYTES {
        let Some(chunk) = stream.next().await else { return Ok(bytes) };
        let cut_off = |error| {
            ApiError::new(StatusCode::BAD_REQUEST, format!("the body was cut off: {error}"))
        };
        bytes.extend_from_slice(&chunk.map_err(cut_off)?);
    }
    discard(stream).await;
    Err(too_large())
}

/// Lets a client finish sending, briefly. Closing under it would reset the connection, and it would
/// never see the answer.
async fn discard(mut stream: BodyDataStream) {
    let drain = async {
        while let Ok(Some(Ok(_))) = timeout(Duration::from_millis(200), stream.next()).await {}
    };
    let _ = timeout(Duration::from_secs(1), drain).await;
}

/// The fields of a body that have not been taken yet. `null` counts as absent.
pub(super) struct Fields(Map<String, Value>);

impl Fields {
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
