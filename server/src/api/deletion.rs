//! `POST /v1/kv/delete` and `/reset_prefix_cache`. Neither reaches beyond the caller's own namespace.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Query, Request, State};
use axum::http::{StatusCode, Uri};
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::{Value, json};
use terrace_kvcache::{Selection, Tier};

use super::app::App;
use super::error::{ApiError, ApiResult};
use super::fields::Fields;
use super::keys::Tenant;
use super::{body, cache};
use crate::frontend::RequestError;

/// How often a deletion looks whether the disk writes that it overtook have ended.
const POLL: Duration = Duration::from_millis(5);

pub(super) async fn delete(
    State(app): State<Arc<App>>,
    request: Request,
) -> ApiResult<Json<Value>> {
    let selection = body::parse(&app, request, selection).await?;
    Ok(Json(json!({"deleted_blocks": remove(&app, selection, &Tier::ALL).await?})))
}

/// A body must name what it deletes, so that a misspelt field cannot delete more than was meant.
fn selection(app: &App, fields: &mut Fields) -> ApiResult<Selection> {
    let (all, has_prompt) =
        (fields.flag("all", false)?, fields.has("prompt") || fields.has("messages"));
    if all && (has_prompt || fields.has("cache_salt")) {
        return Err(ApiError::invalid("all", "goes without `prompt`, `messages` and `cache_salt`"));
    }
    Ok(if all {
        Selection::Tenant(fields.tenant.tag())
    } else if has_prompt {
        Selection::rows(cache::content(app, fields)?.block_hashes())
    } else if fields.has("cache_salt") {
        Selection::Salt(cache::hasher(app, fields)?.owner())
    } else {
        let problem = "say what to delete, with `prompt`, `messages`, `cache_salt` or `all`";
        return Err(ApiError::new(StatusCode::BAD_REQUEST, problem));
    })
}

#[derive(Deserialize)]
struct ResetQuery {
    reset_external: Option<String>,
}

pub(super) async fn reset(
    State(app): State<Arc<App>>,
    Extension(tenant): Extension<Tenant>,
    uri: Uri,
) -> ApiResult<Json<Value>> {
    let Query(ResetQuery { reset_external }) = Query::try_from_uri(&uri)
        .map_err(|error| ApiError::new(StatusCode::BAD_REQUEST, error.body_text()))?;
    // Python clients write `True`.
    let tiers = match reset_external.map(|text| text.to_lowercase()).as_deref() {
        Some("true" | "1") => &Tier::ALL[..],
        None | Some("false" | "0") => &[Tier::Device, Tier::Host, Tier::Remote],
        Some(_) => return Err(ApiError::invalid("reset_external", "must be true or false")),
    };
    remove(&app, Selection::Tenant(tenant.tag()), tiers).await?;
    Ok(Json(json!({"success": true})))
}

/// Returns how many blocks the tiers had, once the disk no longer has their bytes either.
async fn remove(app: &Arc<App>, selection: Selection, tiers: &'static [Tier]) -> ApiResult<usize> {
    let (app, selection) = (app.clone(), Arc::new(selection));
    // It goes on even if the client leaves, or the bytes could stay on disk unlisted.
    let work = tokio::spawn(async move {
        let (core, selected) = (&app.frontend.worker.core, selection.clone());
        let deleted = core.ask(move |scheduler| scheduler.delete(&selected, tiers)).await;
        let deleted = deleted.ok_or_else(RequestError::worker_stopped)?;
        if tiers.contains(&Tier::Disk) {
            while core.ask(|it| it.cache().is_writing_deleted()).await == Some(true) {
                tokio::time::sleep(POLL).await;
            }
            app.frontend.worker.disks.erase(selection).await.map_err(|error| {
                let problem = format!("the blocks are still on the disk: {error}");
                ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, problem)
            })?;
        }
        Ok(deleted)
    });
    work.await.map_err(|_| RequestError::worker_stopped())?
}
