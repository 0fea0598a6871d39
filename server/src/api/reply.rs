//! Runs a completion request and writes its reply, whole or as server-sent events.
//!
//! Both forms are made of the same deltas, so their text cannot differ.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use axum::extract::Request;
use axum::http::header;
use axum::http::uri::Authority;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures::stream::{self, StreamExt};
use serde_json::{Value, json};

use super::app::App;
use super::body;
use super::choice::{Delta, TokenLogprobs};
use super::compile::compile;
use super::error::ApiResult;
use super::fields::Fields;
use super::generation::Generation;
use super::params::StreamOptions;
use super::pieces::Pieces;
use super::request::ParsedRequest;
use super::unsupported;
use crate::Tokenizer;

/// What tells the two completion routes apart.
pub(super) struct Dialect {
    pub(super) id_prefix: &'static str,
    pub(super) object: &'static str,
    pub(super) chunk_object: &'static str,
    pub(super) parse: fn(&App, &mut Fields) -> ApiResult<ParsedRequest>,
    /// The key and value that carry a choice's text, whole or streamed.
    pub(super) content: fn(Delta, bool) -> (&'static str, Value),
    /// The same for the chunk that opens each choice of a stream.
    pub(super) opening: Option<fn() -> (&'static str, Value)>,
    pub(super) logprobs: fn(Vec<TokenLogprobs>, Arc<Tokenizer>) -> Pieces,
}

pub(super) async fn answer(
    app: Arc<App>,
    request: Request,
    dialect: &'static Dialect,
) -> ApiResult<Response> {
    let arrived = Instant::now();
    let host = request.headers().get(header::HOST).and_then(|host| host.as_bytes().try_into().ok());
    let parse = |app: &App, fields: &mut Fields| {
        let mut parsed = (dialect.parse)(app, fields)?;
        unsupported::refuse(fields)?;
        Ok((parsed.prepare(app)?, parsed))
    };
    let ((mut prepared, mut parsed), held) = body::parse_and_hold(&app, request, parse).await?;
    let mut matcher = None;
    if let Some(grammar) = prepared.grammar.take() {
        let obstacles = std::mem::take(&mut parsed.obstacles);
        let (compiled, mask) =
            compile(&app, grammar, obstacles, parsed.params.cache_salt.as_deref()).await?;
        (matcher, parsed.params.sampling.first_mask) = (Some(compiled), Some(Arc::new(mask)));
    }
    let requests = parsed.requests(&app, &prepared);
    drop((prepared, held));
    let reply = Reply {
        dialect,
        id: format!("{}-{:032x}", dialect.id_prefix, rand::random::<u128>()),
        created: jiff::Timestamp::now().as_second(),
        generation: Generation::start(app, parsed, requests, matcher, arrived)?,
    };
    match reply.generation.parsed.params.stream {
        Some(options) => Ok(reply.streamed(options)),
        None => reply.whole(host).await,
    }
}

struct Reply {
    dialect: &'static Dialect,
    id: String,
    created: i64,
    generation: Generation,
}

impl Reply {
    async fn whole(mut self, host: Option<Authority>) -> ApiResult<Response> {
        let mut answers: Vec<_> =
            (0..self.generation.choices()).map(|_| Delta::default()).collect();
        while let Some((index, delta)) = self.generation.next().await? {
            answers[index].append(delta);
        }
        let mut body = self.envelope(self.dialect.object);
        body["usage"] = self.generation.usage();
        if let Some((key, params)) = self.generation.handover(host.as_ref()) {
            body[key] = params;
        }
        let choice = self.choice_writer(false);
        let choices = Pieces::list(answers.into_iter().enumerate().map(choice));
        Ok(Pieces::object(&body, [("choices", choices)]).into_response())
    }

    fn streamed(self, options: StreamOptions) -> Response {
        let open = |index| {
            let (key, content) = self.dialect.opening?();
            let choice =
                json!({"index": index, key: content, "logprobs": null, "finish_reason": null});
            Some(self.chunk(Some(choice.into()), options))
        };
        let openings: Vec<_> = (0..self.generation.choices()).filter_map(open).collect();
        let rest = stream::unfold(Some(self), move |reply| async move {
            let mut reply = reply?;
            match reply.generation.next().await {
                Ok(Some(next)) => {
                    let choice = reply.choice_writer(true)(next);
                    Some((reply.chunk(Some(choice), options), Some(reply)))
                }
                Ok(None) => (options.include_usage == Some(true))
                    .then(|| (reply.chunk(None, options), None)),
                Err(error) => Some((error.body().to_string(), None)),
            }
        });
        let data = stream::iter(openings).chain(rest).chain(stream::iter(["[DONE]".into()]));
        let events = data.map(|data| Ok::<_, Infallible>(Event::default().data(data)));
        Sse::new(events).keep_alive(KeepAlive::default()).into_response()
    }

    /// With no choice, this is the usage chunk.
    fn chunk(&self, choice: Option<Pieces>, options: StreamOptions) -> String {
        let counted = choice.is_none() || options.continuous_usage_stats == Some(true);
        let mut chunk = self.envelope(self.dialect.chunk_object);
        if options.include_usage == Some(true) {
            chunk["usage"] = if counted { self.generation.usage() } else { Value::Null };
        }
        Pieces::object(&chunk, [("choices", Pieces::list(choice.into_iter()))]).into_text()
    }

    fn envelope(&self, object: &str) -> Value {
        json!({"id": self.id, "object": object, "created": self.created, "model": self.generation.app.model})
    }

    /// Writes a choice from its index and delta. It can outlive the reply.
    fn choice_writer(&self, streamed: bool) -> impl Fn((usize, Delta)) -> Pieces + use<> {
        let asked = self.generation.parsed.params.sampling.logprobs.is_some();
        let (dialect, tokenizer) =
            (self.dialect, asked.then(|| self.generation.app.tokenizer.clone()));
        move |(index, mut delta)| {
            let token_logprobs = std::mem::take(&mut delta.token_logprobs);
            let (finish, (key, content)) = (delta.finish, (dialect.content)(delta, streamed));
            let mut choice = json!({"index": index, key: content, "finish_reason": finish});
            match tokenizer.clone() {
                Some(tokenizer) => Pieces::object(
                    &choice,
                    [("logprobs", (dialect.logprobs)(token_logprobs, tokenizer))],
                ),
                None => {
                    choice["logprobs"] = Value::Null;
                    choice.into()
                }
            }
        }
    }
}
