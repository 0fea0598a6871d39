//! Runs a completion request and writes its reply, whole or as server-sent events.
//!
//! Both forms are made of the same deltas, so their text cannot differ.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use axum::extract::Request;
use axum::http::uri::Authority;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures::stream::{self, StreamExt};
use serde::Deserialize;
use serde_json::{Value, json};

use super::app::App;
use super::cache::by_tier;
use super::error::{ApiError, ApiResult};
use super::fields::Fields;
use super::pieces::Pieces;
use super::{body, handoff, params, unsupported};
use crate::Tokenizer;
use crate::frontend::{Delta, Finish, Generation, GenerationRequest, Params, TokenLogprobs, Usage};

/// Which chunks of a stream carry the usage.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
    continuous_usage_stats: Option<bool>,
}

/// What tells the two completion routes apart.
pub(super) struct Dialect {
    pub(super) id_prefix: &'static str,
    pub(super) object: &'static str,
    pub(super) chunk_object: &'static str,
    pub(super) parse: fn(&App, &mut Fields, Params) -> ApiResult<GenerationRequest>,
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
    let (arrived, host) = (Instant::now(), handoff::host(&request));
    let parse = |app: &App, fields: &mut Fields| {
        let params = params::take(app, fields, "stop")?;
        let stream = stream_options(fields, &params)?;
        let request = (dialect.parse)(app, fields, params)?;
        unsupported::refuse(fields)?;
        Ok((request.prepare(&app.frontend)?, stream))
    };
    let ((prepared, stream), held) = body::parse_and_hold(&app, request, parse).await?;
    let generation = Generation::start(app.frontend.clone(), prepared, arrived).await?;
    drop(held);
    let id = format!("{}-{:032x}", dialect.id_prefix, rand::random::<u128>());
    let reply = Reply { app, dialect, id, created: jiff::Timestamp::now().as_second(), generation };
    match stream {
        Some(options) => Ok(reply.streamed(options)),
        None => reply.whole(host).await,
    }
}

/// `None` if the answer is not streamed.
fn stream_options(fields: &mut Fields, params: &Params) -> ApiResult<Option<StreamOptions>> {
    match fields.take("stream_options")? {
        options if params.is_streamed => Ok(Some(options.unwrap_or_default())),
        // A router may leave in what applies only to the other request of the pair.
        Some(_) if !params.transfer.is_prefill() => {
            Err(ApiError::invalid("stream_options", "needs `stream: true`"))
        }
        _ => Ok(None),
    }
}

fn usage(Usage { prompt, hits, completion, .. }: Usage) -> Value {
    json!({
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": hits.total(), "hit_tokens": by_tier(hits)},
    })
}

fn finish_reason(finish: &Finish) -> &'static str {
    match finish {
        Finish::Stop | Finish::StopString(_) => "stop",
        Finish::Length => "length",
        Finish::ToolCalls => "tool_calls",
    }
}

struct Reply {
    app: Arc<App>,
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
        body["usage"] = usage(self.generation.usage());
        handoff::add_to_reply(&mut body, &self.generation, host.as_ref());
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
                Err(error) => Some((ApiError::from(error).body().to_string(), None)),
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
            chunk["usage"] = if counted { usage(self.generation.usage()) } else { Value::Null };
        }
        Pieces::object(&chunk, [("choices", Pieces::list(choice.into_iter()))]).into_text()
    }

    fn envelope(&self, object: &str) -> Value {
        json!({"id": self.id, "object": object, "created": self.created, "model": self.app.model})
    }

    /// Writes a choice from its index and delta. It can outlive the reply.
    fn choice_writer(&self, streamed: bool) -> impl Fn((usize, Delta)) -> Pieces + use<> {
        let asked = self.generation.has_logprobs();
        let (dialect, tokenizer) =
            (self.dialect, asked.then(|| self.app.frontend.tokenizer.clone()));
        move |(index, mut delta)| {
            let token_logprobs = std::mem::take(&mut delta.token_logprobs);
            let (finish, (key, content)) =
                (delta.finish.as_ref().map(finish_reason), (dialect.content)(delta, streamed));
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
