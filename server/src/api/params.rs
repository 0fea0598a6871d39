//! The fields that both completion routes share.

use serde::Deserialize;
use serde_json::Value;
use terrace_scheduler::{Sampling, TokenId};

use super::app::App;
use super::error::{ApiError, ApiResult};
use super::fields::{Fields, convert};
use super::handoff::Handover;
use super::sampling;

const MAX_N: usize = 128;
const MAX_STOPS: usize = 32;
const MAX_STOP_BYTES: usize = 256;
const MAX_STOP_TOKENS: usize = 256;
const MAX_SALT_BYTES: usize = 1024;

/// Which chunks of a stream carry the usage.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
pub(super) struct StreamOptions {
    pub(super) include_usage: Option<bool>,
    pub(super) continuous_usage_stats: Option<bool>,
}

pub(super) struct Params {
    pub(super) sampling: Sampling,
    /// Choices for each prompt.
    pub(super) n: usize,
    /// The limit, and the field that gave it.
    pub(super) max_tokens: Option<(usize, &'static str)>,
    pub(super) min_tokens: usize,
    pub(super) stops: Vec<String>,
    pub(super) stop_tokens: Vec<TokenId>,
    pub(super) skip_special_tokens: bool,
    pub(super) cache_salt: Option<String>,
    pub(super) transfer: Handover,
    /// `None` if the answer is not streamed.
    pub(super) stream: Option<StreamOptions>,
}

impl Params {
    pub(super) fn take(app: &App, fields: &mut Fields) -> ApiResult<Self> {
        let transfer = Handover::take(app, fields)?;
        let n = fields.within("n", 1..=MAX_N)?.unwrap_or(1);
        if fields.take::<usize>("best_of")?.is_some_and(|best_of| best_of != n) {
            return Err(ApiError::invalid("best_of", "must equal `n`"));
        }
        let mut max_tokens = None;
        for name in ["max_tokens", "max_completion_tokens"] {
            max_tokens = fields.take(name)?.map(|limit| (limit, name)).or(max_tokens);
        }
        let mut min_tokens = fields.take("min_tokens")?.unwrap_or(0);
        let (stream, mut options) = (fields.flag("stream", false)?, fields.take("stream_options")?);
        if transfer.is_prefill() {
            // A router may leave in what applies only to the other request of the pair.
            (min_tokens, options) = (0, None);
        }
        let stream = match (stream, options) {
            (true, _) if transfer.is_prefill() => {
                return Err(ApiError::invalid("stream", "a prefill request cannot be streamed"));
            }
            (true, options) => Some(options.unwrap_or_default()),
            (false, None) => None,
            (false, Some(_)) => {
                return Err(ApiError::invalid("stream_options", "needs `stream: true`"));
            }
        };
        Ok(Self {
            sampling: sampling::take(app, fields)?,
            n,
            max_tokens,
            min_tokens,
            stops: stops(fields)?,
            stop_tokens: stop_tokens(app, fields)?,
            skip_special_tokens: fields.flag("skip_special_tokens", true)?,
            cache_salt: cache_salt(fields)?,
            transfer,
            stream,
        })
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

fn stops(fields: &mut Fields) -> ApiResult<Vec<String>> {
    let stops: Vec<String> = match fields.take("stop")? {
        None => Vec::new(),
        Some(Value::String(stop)) => vec![stop],
        Some(list) => convert("stop", list)?,
    };
    if stops.len() > MAX_STOPS
        || stops.iter().any(|stop| !(1..=MAX_STOP_BYTES).contains(&stop.len()))
    {
        let limit =
            format!("may have at most {MAX_STOPS} strings, each of 1 to {MAX_STOP_BYTES} bytes");
        return Err(ApiError::invalid("stop", limit));
    }
    Ok(stops)
}

fn stop_tokens(app: &App, fields: &mut Fields) -> ApiResult<Vec<TokenId>> {
    let name = "stop_token_ids";
    let mut tokens: Vec<TokenId> = fields.take(name)?.unwrap_or_default();
    if tokens.len() > MAX_STOP_TOKENS {
        return Err(ApiError::invalid(name, format!("may have at most {MAX_STOP_TOKENS} entries")));
    }
    app.check_tokens(name, &tokens)?;
    if !fields.flag("ignore_eos", false)? {
        tokens.extend(&app.eos_tokens);
    }
    Ok(tokens)
}
