//! Compiles the grammar of a request, in lanes that requests without one never wait in.
//!
//! A new grammar is first tried in another process. The server compiles only those that kept to the
//! limits there, each among others that took about as long.

use std::sync::Arc;
use std::time::Duration;

use terrace_scheduler::TokenMask;

use super::error::{ErrorKind, RequestError, RequestResult};
use super::state::Frontend;
use crate::grammar::{GrammarMatcher, GrammarSource, GrammarTrial};
use crate::schema::Obstacles;

/// A grammar counts as a byte long for each this many microseconds that its trial took.
const MICROS_PER_BYTE: u128 = 10;
const MAX_REMEMBERED: usize = 16_384;

/// A grammar matcher at the start of an answer, and the mask of the first token.
pub(crate) async fn compile(
    frontend: &Arc<Frontend>,
    (field, source): (String, GrammarSource),
    obstacles: Obstacles,
    cache_salt: Option<&str>,
) -> RequestResult<(GrammarMatcher, TokenMask)> {
    let source = Arc::new(source);
    let Some(time) = try_out(frontend, &source, cache_salt).await? else {
        let (seconds, mib) = (GrammarTrial::MAX_SECONDS, GrammarTrial::MAX_MIB);
        let problem = format!(
            "is too complex: the limit for compiling it is {seconds} seconds and {mib} MiB"
        );
        return Err(RequestError::invalid(&field, problem));
    };
    let size = source.bytes().len().max((time.as_micros() / MICROS_PER_BYTE) as usize);
    let (lanes, frontend) = (&frontend.compiler.compiling, frontend.clone());
    let compile = move || -> RequestResult<_> {
        let compiled = frontend.grammars.compile(&source);
        let (matcher, mask) =
            compiled.map_err(|cause| RequestError::invalid(&field, obstacles.explain(cause)))?;
        matcher
            .check_memory()
            .map_err(|cause| RequestError::new(ErrorKind::Busy, format!("`{field}`: {cause}")))?;
        Ok((matcher, mask))
    };
    lanes.run(size, compile).await
}

/// How long a grammar takes to compile, or `None` if it is past the limits.
async fn try_out(
    frontend: &Arc<Frontend>,
    source: &Arc<GrammarSource>,
    cache_salt: Option<&str>,
) -> RequestResult<Option<Duration>> {
    let Some(trial) = frontend.options.grammar_trial.clone() else {
        return Ok(Some(Duration::ZERO));
    };
    // With the salt, the time of an answer does not tell which grammars other API keys have sent.
    let salt = blake3::hash(cache_salt.unwrap_or_default().as_bytes());
    let hash = blake3::keyed_hash(salt.as_bytes(), source.bytes());
    let recall = move |frontend: &Frontend| frontend.compiler.tried.get(&hash).map(|time| *time);
    if let Some(time) = recall(frontend) {
        return Ok(time);
    }
    let (lanes, frontend, source) = (&frontend.compiler.trying, frontend.clone(), source.clone());
    let tried = lanes.run(source.bytes().len(), move || -> RequestResult<_> {
        // The same grammar may have been ahead of it in the queue.
        if let Some(time) = recall(&frontend) {
            return Ok(time);
        }
        let time = trial.time(&source).map_err(|error| {
            tracing::error!("cannot try a grammar with {}: {error}", trial.program.display());
            let problem = "the grammar could not be checked; see the server's log";
            RequestError::new(ErrorKind::Unavailable, problem)
        })?;
        if frontend.compiler.tried.len() >= MAX_REMEMBERED {
            frontend.compiler.tried.clear();
        }
        frontend.compiler.tried.insert(hash, time);
        Ok(time)
    });
    tried.await
}
