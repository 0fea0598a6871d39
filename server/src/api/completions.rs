//! `POST /v1/completions`

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::response::Response;
use serde_json::{Value, json};
use terrace_scheduler::{MAX_TOP_LOGPROBS, TokenId};

use super::app::App;
use super::error::ApiResult;
use super::fields::Fields;
use super::pieces::Pieces;
use super::render::{self, Prompts};
use super::reply::{Dialect, answer};
use super::{prompts, structured_output};
use crate::Tokenizer;
use crate::frontend::{GenerationRequest, Params, TokenLogprobs};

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

pub(super) async fn render(State(app): State<Arc<App>>, request: Request) -> ApiResult<Response> {
    render::completion(app, request, &COMPLETIONS, Prompts::List).await
}

fn parse(app: &App, fields: &mut Fields, mut params: Params) -> ApiResult<GenerationRequest> {
    let echo = fields.flag("echo", false)?;
    params.default_max_tokens = DEFAULT_MAX_TOKENS;
    params.sampling.logprobs = fields.within("logprobs", 0..=MAX_TOP_LOGPROBS)?;
    params.sampling.prompt_logprobs = params.sampling.logprobs.filter(|_| echo);
    let prompts = prompts::take(&app.frontend, fields, app.frontend.max_choices / params.n)?;
    Ok(GenerationRequest::completion(prompts, structured_output::take(fields)?, params, echo))
}

fn logprobs(token_logprobs: Vec<TokenLogprobs>, tokenizer: Arc<Tokenizer>) -> Pieces {
    let token_logprobs = Arc::new(token_logprobs);
    let column = |cell: fn(&TokenLogprobs, &Tokenizer) -> Value| {
        let (token_logprobs, tokenizer) = (token_logprobs.clone(), tokenizer.clone());
        Pieces::list(
            (0..token_logprobs.len()).map(move |index| cell(&token_logprobs[index], &tokenizer)),
        )
    };
    let columns = [
        ("tokens", column(|entry, tokenizer| name(entry.token, tokenizer).into())),
        (
            "token_logprobs",
            column(|entry, _| entry.logprobs.as_ref().map(|all| all.logprob).into()),
        ),
        ("top_logprobs", column(top_logprobs)),
        ("text_offset", column(|entry, _| entry.offset.into())),
    ];
    Pieces::object(&json!({}), columns)
}

fn top_logprobs(entry: &TokenLogprobs, tokenizer: &Tokenizer) -> Value {
    let Some(logprobs) = &entry.logprobs else { return Value::Null };
    let listed = logprobs.top.iter().copied().chain([(entry.token, logprobs.logprob)]);
    listed.map(|(token, logprob)| (name(token, tokenizer), logprob)).collect()
}

/// Names are keys here, so parts of characters are spelled out as OpenAI does, to stay distinct.
fn name(token: TokenId, tokenizer: &Tokenizer) -> String {
    match str::from_utf8(tokenizer.bytes(token)) {
        Ok(text) => text.to_owned(),
        Err(_) => format!("bytes:{}", tokenizer.bytes(token).escape_ascii()),
    }
}
