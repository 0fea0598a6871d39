//! The fields that all routes that generate share.

use serde_json::Value;
use terrace_scheduler::TokenId;

use super::app::App;
use super::error::{ApiError, ApiResult};
use super::fields::{Fields, convert};
use super::{retention, sampling};
use crate::frontend::{Handover, Params, TRANSFER_FIELD};

const MAX_N: usize = 128;
const MAX_STOPS: usize = 32;
const MAX_STOP_BYTES: usize = 256;
const MAX_STOP_TOKENS: usize = 256;
const MAX_SALT_BYTES: usize = 1024;

/// Those of a completion. Its `stop` strings are in the field `stop_field`.
pub(super) fn take(app: &App, fields: &mut Fields, stop_field: &str) -> ApiResult<Params> {
    let transfer = Handover::new(&app.frontend, fields.take(TRANSFER_FIELD)?.unwrap_or_default())?;
    let n = fields.within("n", 1..=MAX_N)?.unwrap_or(1);
    if fields.take::<usize>("best_of")?.is_some_and(|best_of| best_of != n) {
        return Err(ApiError::invalid("best_of", "must equal `n`"));
    }
    let mut max_tokens = None;
    for name in ["max_tokens", "max_completion_tokens"] {
        max_tokens = fields.take(name)?.map(|limit| (limit, name)).or(max_tokens);
    }
    let (min_tokens, is_streamed) = (fields.take("min_tokens")?, fields.flag("stream", false)?);
    if is_streamed && transfer.is_prefill() {
        return Err(ApiError::invalid("stream", "a prefill request cannot be streamed"));
    }
    Ok(Params {
        sampling: sampling::take(app, fields)?,
        n,
        max_tokens,
        default_max_tokens: usize::MAX,
        // A router may leave in what applies only to the other request of the pair.
        min_tokens: min_tokens.filter(|_| !transfer.is_prefill()).unwrap_or(0),
        stops: stops(fields, stop_field)?,
        stop_tokens: stop_tokens(app, fields)?,
        skip_special_tokens: fields.flag("skip_special_tokens", true)?,
        shows_reasoning: fields.flag("include_reasoning", true)?,
        cache_salt: cache_salt(fields)?,
        tenant: fields.tenant.tag(),
        retention: retention::asked(app, fields).filter(|_| !transfer.is_prefill()),
        calls_tool: fields.calls_tool,
        transfer,
        is_streamed,
    })
}

/// Those of an API that has one answer. Agents ask for more tokens than a small context has, so the
/// limit in `limit_field` shrinks to the room that is left.
pub(super) fn take_for_one(
    app: &App,
    fields: &mut Fields,
    limit_field: &str,
    stop_field: &str,
) -> ApiResult<Params> {
    let limit = fields.take(limit_field)?.unwrap_or(usize::MAX);
    match take(app, fields, stop_field)? {
        _ if limit == 0 => Err(ApiError::invalid(limit_field, "must be at least 1")),
        params if params.n > 1 => Err(ApiError::invalid("n", "this route gives one answer")),
        params => Ok(Params { default_max_tokens: limit, ..params }),
    }
}

/// The salt of a request's blocks: its own, within the namespace of its API key.
pub(super) fn cache_salt(fields: &mut Fields) -> ApiResult<Option<String>> {
    match fields.take::<String>("cache_salt")? {
        Some(salt) if salt.len() > MAX_SALT_BYTES => {
            Err(ApiError::invalid("cache_salt", format!("may have at most {MAX_SALT_BYTES} bytes")))
        }
        salt => Ok(fields.tenant.salt(salt)),
    }
}

fn stops(fields: &mut Fields, name: &str) -> ApiResult<Vec<String>> {
    let stops: Vec<String> = match fields.take(name)? {
        None => Vec::new(),
        Some(Value::String(stop)) => vec![stop],
        Some(list) => convert(name, list)?,
    };
    if stops.len() > MAX_STOPS
        || stops.iter().any(|stop| !(1..=MAX_STOP_BYTES).contains(&stop.len()))
    {
        let limit =
            format!("may have at most {MAX_STOPS} strings, each of 1 to {MAX_STOP_BYTES} bytes");
        return Err(ApiError::invalid(name, limit));
    }
    Ok(stops)
}

fn stop_tokens(app: &App, fields: &mut Fields) -> ApiResult<Vec<TokenId>> {
    let name = "stop_token_ids";
    let mut tokens: Vec<TokenId> = fields.take(name)?.unwrap_or_default();
    if tokens.len() > MAX_STOP_TOKENS {
        return Err(ApiError::invalid(name, format!("may have at most {MAX_STOP_TOKENS} entries")));
    }
    app.frontend.check_tokens(name, &tokens)?;
    if !fields.flag("ignore_eos", false)? {
        tokens.extend(&app.frontend.eos_tokens);
    }
    Ok(tokens)
}
