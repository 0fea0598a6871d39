//! `POST /v1/kv/lookup`, `/v1/kv/prefetch`, `/v1/kv/pin` and `/v1/kv/demote`.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use serde_json::{Value, json};
use terrace_kvcache::{BlockHasher, OverQuota, PerTier, Tier};
use terrace_scheduler::{Content, Hint, HintRefusal};

use super::app::App;
use super::body;
use super::error::{ApiError, ApiResult};
use super::fields::Fields;
use super::{messages, params, prompts, retention};
use crate::frontend::RequestError;

const MAX_TTL_S: f64 = 3600.0;
const MAX_PIN_S: f64 = 86_400.0;

pub(super) async fn lookup(
    State(app): State<Arc<App>>,
    request: Request,
) -> ApiResult<Json<Value>> {
    let content = body::parse(&app, request, content).await?;
    whereabouts(&app, &content).await.map(Json)
}

pub(super) async fn prefetch(
    State(app): State<Arc<App>>,
    request: Request,
) -> ApiResult<Json<Value>> {
    let hint = |_: &App, fields: &mut Fields| {
        let ttl = fields.within("ttl_s", 0.0..=MAX_TTL_S)?.unwrap_or(0.0);
        Ok(Hint::Prefetch(Duration::from_secs_f64(ttl)))
    };
    follow(&app, request, hint).await
}

pub(super) async fn pin(State(app): State<Arc<App>>, request: Request) -> ApiResult<Json<Value>> {
    let hint = |app: &App, fields: &mut Fields| {
        let ttl = fields.within("ttl_s", 0.0..=MAX_PIN_S)?;
        let ttl = ttl.ok_or_else(|| ApiError::invalid("ttl_s", "is required; 0 ends a pin"))?;
        Ok(Hint::Pin(Duration::from_secs_f64(ttl), retention::quota(app, fields)))
    };
    follow(&app, request, hint).await
}

pub(super) async fn demote(
    State(app): State<Arc<App>>,
    request: Request,
) -> ApiResult<Json<Value>> {
    follow(&app, request, |_, _| Ok(Hint::Demote)).await
}

/// An object with the name of each tier.
pub(super) fn by_tier(tokens: PerTier<usize>) -> Value {
    Value::from_iter(Tier::ALL.map(|tier| (tier.name(), tokens[tier])))
}

async fn follow(
    app: &Arc<App>,
    request: Request,
    hint: fn(&App, &mut Fields) -> ApiResult<Hint>,
) -> ApiResult<Json<Value>> {
    let parse = move |app: &App, fields: &mut Fields| {
        Ok((hint(app, fields)?, fields.flag("wait", false)?, content(app, fields)?))
    };
    let (hint, wait, content) = body::parse(app, request, parse).await?;
    app.frontend.worker.core.name_prompt(content.clone());
    let accepted = app.frontend.worker.core.hint(hint, content.block_hashes().clone()).await;
    let end = accepted.ok_or_else(RequestError::worker_stopped)?.map_err(|refusal| {
        let status = match refusal {
            HintRefusal::TooMany => StatusCode::TOO_MANY_REQUESTS,
            HintRefusal::NoLowerTier => StatusCode::BAD_REQUEST,
        };
        ApiError::new(status, refusal.to_string())
    })?;
    let wait = wait || matches!(hint, Hint::Pin(..));
    let held =
        if wait { Some(end.await.map_err(|_| RequestError::worker_stopped())?) } else { None };
    let tokens = |blocks: usize| blocks * app.frontend.limits.block_size;
    let held = held.transpose().map_err(|OverQuota { needed, allowed }| {
        let problem = format!(
            "this would pin the room of {} tokens, and the quota is {} in up to 1024 pins (see --kv-pin-budget)",
            tokens(needed),
            tokens(allowed)
        );
        ApiError::new(StatusCode::TOO_MANY_REQUESTS, problem)
    })?;
    let mut answer = whereabouts(app, &content).await?;
    match (hint, held) {
        (Hint::Prefetch(_), Some(rows)) => answer["held_tokens"] = tokens(rows).into(),
        (Hint::Pin(..), Some(rows)) => answer["pinned_tokens"] = tokens(rows).into(),
        _ => {}
    }
    Ok(Json(answer))
}

async fn whereabouts(app: &App, content: &Content) -> ApiResult<Value> {
    let hashes = content.block_hashes().clone();
    let found = app.frontend.worker.core.ask(move |scheduler| scheduler.lookup(&hashes).1).await;
    let blocks = found.ok_or_else(RequestError::worker_stopped)?;
    let cached = by_tier(PerTier(blocks.0.map(|blocks| blocks * app.frontend.limits.block_size)));
    Ok(json!({"tokens": content.known(), "cached": cached}))
}

/// The prompt, tokenized and hashed as a completion of it would be.
pub(super) fn content(app: &App, fields: &mut Fields) -> ApiResult<Content> {
    let hasher = hasher(app, fields)?;
    let prompt = match fields.take("messages")? {
        Some(messages) => app.frontend.within_context(
            "messages",
            app.frontend.chat_prompt(messages::conversation(messages, fields)?)?,
        )?,
        None => prompts::take(&app.frontend, fields, 1)?.remove(0),
    };
    Ok(Content::from_tokens(Arc::unwrap_or_clone(prompt.tokens), hasher))
}

/// The hasher for the caller's blocks with the body's `cache_salt`.
pub(super) fn hasher(app: &App, fields: &mut Fields) -> ApiResult<BlockHasher> {
    let hasher = app.frontend.namespace.hasher(params::cache_salt(fields)?.as_deref());
    Ok(hasher.for_tenant(fields.tenant.tag()))
}
