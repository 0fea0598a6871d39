//! Compiles the grammar of a request, in lanes that requests without one never wait in.
//!
//! A new grammar is first tried in another process. The server compiles only those that kept to the
//! limits there, each among others that took about as long.

use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use terrace_scheduler::TokenMask;

use super::app::App;
use super::error::{ApiError, ApiResult};
use crate::grammar::{GrammarMatcher, GrammarSource, GrammarTrial};
use crate::schema::Obstacles;

/// A grammar counts as a byte long for each this many microseconds that its trial took.
const MICROS_PER_BYTE: u128 = 10;
const MAX_REMEMBERED: usize = 16_384;

/// A grammar matcher at the start of an answer, and the mask of the first token.
pub(super) async fn compile(
    app: &Arc<App>,
    (field, source): (String, GrammarSource),
    obstacles: Obstacles,
    cache_salt: Option<&str>,
) -> ApiResult<(GrammarMatcher, TokenMask)> {
    let source = Arc::new(source);
    let Some(time) = try_out(app, &source, cache_salt).await? else {
        let (seconds, mib) = (GrammarTrial::MAX_SECONDS, GrammarTrial::MAX_MIB);
        let problem = format!(
            "is too complex: the limit for compiling it is {seconds} seconds and {mib} MiB"
        );
        return Err(ApiError::invalid(&field, problem));
    };
    let size = source.bytes().len().max((time.as_micros() / MICROS_PER_BYTE) as usize);
    let (lanes, app) = (&app.compiler.compiling, app.clone());
    let compile = move || {
        let compiled = app.grammars.compile(&source);
        let (matcher, mask) =
            compiled.map_err(|cause| ApiError::invalid(&field, obstacles.explain(cause)))?;
        matcher.check_memory().map_err(|cause| {
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, format!("`{field}`: {cause}"))
        })?;
        Ok((matcher, mask))
    };
    lanes.run(size, compile).await
}

/// How long a grammar takes to compile, or `None` if it is past the limits.
async fn try_out(
    app: &Arc<App>,
    source: &Arc<GrammarSource>,
    cache_salt: Option<&str>,
) -> ApiResult<Option<Duration>> {
    let Some(trial) = app.options.grammar_trial.clone() else { return Ok(Some(Duration::ZERO)) };
    // With the salt, the time of an answer does not tell which grammars other API keys have sent.
    let salt = blake3::hash(cache_salt.unwrap_or_default().as_bytes());
    let hash = blake3::keyed_hash(salt.as_bytes(), source.bytes());
    let recall = move |app: &App| app.compiler.tried.get(&hash).map(|time| *time);
    if let Some(time) = recall(app) {
        return Ok(time);
    }
    let (lanes, app, source) = (&app.compiler.trying, app.clone(), source.clone());
    let tried = lanes.run(source.bytes().len(), move || {
        // The same grammar may have been ahead of it in the queue.
        if let Some(time) = recall(&app) {
            return Ok(time);
        }
        let time = trial.time(&source).map_err(|error| {
            tracing::error!("cannot try a grammar with {}: {error}", trial.program.display());
            let problem = "the grammar could not be checked; see the server's log";
            ApiError::new(StatusCode::SERVICE_UNAVAILABLE, problem)
        })?;
        if app.compiler.tried.len() >= MAX_REMEMBERED {
            app.compiler.tried.clear();
        }
        app.compiler.tried.insert(hash, time);
        Ok(time)
    });
    tried.await
}
