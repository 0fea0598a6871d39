//! `POST /v1/completions`

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::response::Response;
use serde_json::Value;
use terrace_scheduler::{MAX_TOP_LOGPROBS, TokenId};

use super::body::Fields;
use super::choice::{Delta, Rated};
use super::error::ApiResult;
use super::order::Order;
use super::params::Params;
use super::reply::{Dialect, answer};
use super::{App, form};
use crate::Tokenizer;
use crate::chat::Thinking;
use crate::grammar::Grammar;

/// OpenAI's default for this route.
const DEFAULT_MAX_TOKENS: usize = 16;

const COMPLETIONS: Dialect = Dialect {
    id_prefix: "cmpl",
    object: "text_completion",
    chunk_object: "text_completion",
    parse,
    content: |delta, _| ("text", delta.text.into()),
    opening: None,
    logprobs,
};

pub(super) async fn create(State(app): State<Arc<App>>, request: Request) -> ApiResult<Response> {
    answer(app, request, &COMPLETIONS).await
}

fn parse(app: &App, fields: &mut Fields) -> ApiResult<Order> {
    let (mut params, echo) = (Params::take(app, fields)?, fields.flag("echo", false)?);
    params.sampling.logprobs = fields.within("logprobs", 0..=MAX_TOP_LOGPROBS)?;
    params.sampling.prompt_logprobs = params.sampling.logprobs.filter(|_| echo);
    let prompts = app.take_prompts(fields, app.max_requests / params.n)?;
    let grammar = form::take(fields)?.map(|(field, form)| {
        (field, Grammar { thinking: Thinking::Never, calls: None, content: Some(form) })
    });
    let (field, default_max_tokens) = ("prompt", DEFAULT_MAX_TOKENS);
    Ok(Order { field, prompts, params, echo, default_max_tokens, grammar, splitter: None })
}

fn logprobs(delta: &Delta, tokenizer: &Tokenizer) -> Value {
    // Names are keys here, so parts of characters are spelled out as OpenAI does, to stay distinct.
    let name = |token: TokenId| match str::from_utf8(tokenizer.bytes(token)) {
        Ok(text) => text.to_owned(),
        Err(_) => format!("bytes:{}", tokenizer.bytes(token).escape_ascii()),
    };
    let top = |rated: &Rated| {
        let logprobs = rated.logprobs.as_ref()?;
        let entries = logprobs.top.iter().copied().chain([(rated.token, logprobs.logprob)]);
        Some(Value::from_iter(entries.map(|(token, logprob)| (name(token), logprob))))
    };
    let column = |cell: &dyn Fn(&Rated) -> Value| delta.rated.iter().map(cell).collect::<Value>();
    Value::from_iter([
        ("tokens", column(&|rated| name(rated.token).into())),
        ("token_logprobs", column(&|rated| rated.logprobs.as_ref().map(|all| all.logprob).into())),
        ("top_logprobs", column(&|rated| top(rated).into())),
        ("text_offset", column(&|rated| rated.offset.into())),
    ])
}
