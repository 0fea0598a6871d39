//! Reads a body within its size limit, and parses it in the lane for its size.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::{BodyDataStream, HttpBody};
use axum::extract::Request;
use axum::http::{StatusCode, header};
use futures::StreamExt;
use terrace_traces::write::{FINISH_REASON_HEADER, TOOL_CALLS};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;

use super::app::App;
use super::body_budget::MAX_BODY_BYTES;
use super::error::{ApiError, ApiResult};
use super::fields::Fields;
use super::keys::Tenant;

const LARGE_BODY_BYTES: usize = 64 << 10;
/// A body gets a second more than the client's timeout for each this many bytes that arrive.
const SLOWEST_BYTES_PER_S: f64 = 65_536.0;

/// A large body's share of the [budget](super::body_budget::Budget).
pub(super) type Held = Option<OwnedSemaphorePermit>;

/// Reads the body, and calls `parse` with it on a thread that may block.
pub(super) async fn parse<T: Send + 'static>(
    app: &Arc<App>,
    request: Request,
    parse: impl FnOnce(&App, &mut Fields) -> ApiResult<T> + Send + 'static,
) -> ApiResult<T> {
    Ok(parse_and_hold(app, request, parse).await?.0)
}

/// The same, for a result that has yet to wait in a queue with no bound of its own.
pub(super) async fn parse_and_hold<T: Send + 'static>(
    app: &Arc<App>,
    request: Request,
    parse: impl FnOnce(&App, &mut Fields) -> ApiResult<T> + Send + 'static,
) -> ApiResult<(T, Held)> {
    let tenant: Tenant = *request.extensions().get().expect("the gate has admitted it");
    let calls_tool = request.headers().get(FINISH_REASON_HEADER).is_some_and(|it| it == TOOL_CALLS);
    let (bytes, held) = read(app, request).await?;
    let (lanes, app) = (&app.bodies.lanes, Arc::clone(app));
    let parsed = lanes.run(bytes.len(), move || {
        let mut fields = Fields::parse(&bytes, tenant)?;
        fields.calls_tool = calls_tool;
        drop(bytes);
        match fields.take::<String>("model")?.filter(|model| !model.is_empty()) {
            Some(model) if !app.serves(&model) => Err(ApiError::unknown_model(&model, app.names())),
            _ => Ok((parse(&app, &mut fields)?, held)),
        }
    });
    parsed.await
}

async fn read(app: &App, request: Request) -> ApiResult<(Vec<u8>, Held)> {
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
    let (start, client_timeout) = (Instant::now(), app.options.client_timeout);
    let mut held: Held = None;
    let refusal = loop {
        if declared_too_large || bytes.len() > MAX_BODY_BYTES {
            break too_large();
        }
        let earned = Duration::from_secs_f64(bytes.len() as f64 / SLOWEST_BYTES_PER_S);
        let left = (client_timeout + earned).saturating_sub(start.elapsed()).min(client_timeout);
        let next = timeout(left, stream.next()).await.map_err(|_| {
            app.frontend.metrics.timed_out.increment(1);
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
