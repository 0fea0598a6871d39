//! Runs a completion request and writes its reply, whole or as server-sent events.
//!
//! Both forms are made of the same deltas, so their text cannot differ.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use axum::Json;
use axum::extract::Request;
use axum::http::header;
use axum::http::uri::Authority;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures::stream::{self, StreamExt};
use serde_json::{Value, json};

use super::body::{self, Fields};
use super::choice::Delta;
use super::error::ApiResult;
use super::generation::Generation;
use super::order::Order;
use super::params::StreamOptions;
use super::{App, unsupported};
use crate::Tokenizer;

/// What tells the two completion routes apart.
pub(super) struct Dialect {
    pub(super) id_prefix: &'static str,
    pub(super) object: &'static str,
    pub(super) chunk_object: &'static str,
    pub(super) parse: fn(&App, &mut Fields) -> ApiResult<Order>,
    /// The key and value that carry a choice's text, whole or streamed.
    pub(super) content: fn(Delta, bool) -> (&'static str, Value),
    /// The same for the chunk that opens each choice of a stream.
    pub(super) opening: Option<fn() -> (&'static str, Value)>,
    pub(super) logprobs: fn(&Delta, &Tokenizer) -> Value,
}

pub(super) async fn answer(
    app: Arc<App>,
    request: Request,
    dialect: &'static Dialect,
) -> ApiResult<Response> {
    let arrived = Instant::now();
    let host = request.headers().get(header::HOST).and_then(|host| host.as_bytes().try_into().ok());
    let parse = |app: &App, fields: &mut Fields| {
        let mut order = (dialect.parse)(app, fields)?;
        unsupported::refuse(fields)?;
        Ok((order.work(app)?, order))
    };
    let (work, order) = body::parse(&app, request, parse).await?;
    let reply = Reply {
        dialect,
        id: format!("{}-{:032x}", dialect.id_prefix, rand::random::<u128>()),
        created: jiff::Timestamp::now().as_second(),
        generation: Generation::start(app, order, work, arrived)?,
    };
    match reply.generation.order.params.stream {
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
        let choices = answers
            .into_iter()
            .enumerate()
            .map(|(index, answer)| self.choice(index, answer, false));
        let mut body = self.envelope(self.dialect.object, choices.collect());
        body["usage"] = self.generation.usage();
        if let Some((key, params)) = self.generation.handover(host.as_ref()) {
            body[key] = params;
        }
        Ok(Json(body).into_response())
    }

    fn streamed(self, options: StreamOptions) -> Response {
        let open = |index| {
            let (key, content) = self.dialect.opening?();
            Some(self.chunk(
                vec![
                    json!({"index": index, key: content, "logprobs": null, "finish_reason": null}),
                ],
                options,
            ))
        };
        let openings: Vec<_> = (0..self.generation.choices()).filter_map(open).collect();
        let rest = stream::unfold(Some(self), move |reply| async move {
            let mut reply = reply?;
            match reply.generation.next().await {
                Ok(Some((index, delta))) => Some((
                    reply.chunk(vec![reply.choice(index, delta, true)], options),
                    Some(reply),
                )),
                Ok(None) => (options.include_usage == Some(true))
                    .then(|| (reply.chunk(Vec::new(), options), None)),
                Err(error) => Some((error.body(), None)),
            }
        });
        let data = stream::iter(openings)
            .chain(rest)
            .map(|chunk| chunk.to_string())
            .chain(stream::iter(["[DONE]".into()]));
        let events = data.map(|data| Ok::<_, Infallible>(Event::default().data(data)));
        Sse::new(events).keep_alive(KeepAlive::default()).into_response()
    }

    /// With no choices, this is the usage chunk.
    fn chunk(&self, choices: Vec<Value>, options: StreamOptions) -> Value {
        let counted = choices.is_empty() || options.continuous_usage_stats == Some(true);
        let mut chunk = self.envelope(self.dialect.chunk_object, choices);
        if options.include_usage == Some(true) {
            chunk["usage"] = if counted { self.generation.usage() } else { Value::Null };
        }
        chunk
    }

    fn envelope(&self, object: &str, choices: Vec<Value>) -> Value {
        let mut body = json!({"id": self.id, "object": object, "created": self.created, "model": self.generation.app.model});
        body["choices"] = choices.into();
        body
    }

    fn choice(&self, index: usize, delta: Delta, streamed: bool) -> Value {
        let asked = self.generation.order.params.sampling.logprobs.is_some();
        let logprobs =
            asked.then(|| (self.dialect.logprobs)(&delta, &self.generation.app.tokenizer));
        let (finish, (key, content)) = (delta.finish, (self.dialect.content)(delta, streamed));
        let mut choice =
            json!({"index": index, key: content, "logprobs": null, "finish_reason": finish});
        choice["logprobs"] = logprobs.into();
        choice
    }
}
