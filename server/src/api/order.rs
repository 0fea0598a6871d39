//! A request that was parsed, and the scheduler's requests for its choices.

use std::sync::Arc;

use terrace_scheduler::{Content, Refusal, Request, Sampling, Stopping};

use super::App;
use super::error::{ApiError, ApiResult};
use super::params::Params;
use super::prompt::Prompt;
use crate::chat::Splitter;
use crate::grammar::{Grammar, Guide};

/// The most logprobs that several choices may ask for together. Each takes some 200 bytes.
const MAX_LOGPROBS: usize = 1 << 21;

pub(super) struct Order {
    /// The field that the prompts came from.
    pub(super) field: &'static str,
    pub(super) prompts: Vec<Prompt>,
    pub(super) params: Params,
    pub(super) echo: bool,
    /// The limit if the request names none; it shrinks to the room that is left.
    pub(super) default_max_tokens: usize,
    /// What the answers are held to, and the field that asks for it.
    pub(super) grammar: Option<(String, Grammar)>,
    pub(super) splitter: Option<Splitter>,
}

/// What the engine gets of an order.
pub(super) struct Work {
    pub(super) requests: Vec<Request>,
    pub(super) guide: Option<Guide>,
}

impl Order {
    /// Does all that takes time or can fail, short of running it.
    pub(super) fn work(&mut self, app: &App) -> ApiResult<Work> {
        let guide = self.compile(app)?;
        Ok(Work { requests: self.requests(app)?, guide })
    }

    fn compile(&mut self, app: &App) -> ApiResult<Option<Guide>> {
        let Some((field, grammar)) = self.grammar.take() else { return Ok(None) };
        if self.params.min_tokens > 0 {
            let problem = format!("cannot be used with `{field}`, whose grammar ends the answer");
            return Err(ApiError::invalid("min_tokens", problem));
        }
        let (guide, mask) =
            app.grammars.compile(grammar).map_err(|cause| ApiError::invalid(&field, cause))?;
        self.params.sampling.first_mask = Some(Arc::new(mask));
        Ok(Some(guide))
    }

    /// Checks the lengths and hashes the prompts. Choice `i` continues prompt `i / n`.
    fn requests(&self, app: &App) -> ApiResult<Vec<Request>> {
        let params = &self.params;
        let most = app.max_requests;
        if self.prompts.len() * params.n > most {
            return Err(ApiError::invalid(
                "n",
                format!("this server takes at most {most} choices at once"),
            ));
        }
        self.check_logprobs()?;
        let namer = app.namespace.namer(params.cache_salt.as_deref());
        let seeded = |choice| Sampling {
            seed: params.sampling.seed.wrapping_add(choice),
            ..params.sampling.clone()
        };
        let samplings: Vec<_> = (0..params.n as u64).map(seeded).map(Arc::new).collect();
        let mut requests = Vec::new();
        for prompt in &self.prompts {
            let max_tokens = self.max_tokens(app, prompt.tokens.len())?;
            let stopping = Stopping {
                max_tokens,
                min_tokens: params.min_tokens,
                stop_tokens: params.stop_tokens.clone(),
            };
            let content = Content::from_tokens(prompt.tokens.clone(), namer);
            requests.extend(samplings.iter().cloned().map(|sampling| Request {
                id: app.worker.new_id(),
                content: content.clone(),
                sampling,
                stopping: stopping.clone(),
            }));
        }
        Ok(requests)
    }

    fn check_logprobs(&self) -> ApiResult<()> {
        let Self { prompts, params, .. } = self;
        let Some(top) = params.sampling.logprobs.filter(|_| prompts.len() * params.n > 1) else {
            return Ok(());
        };
        let output = params.max_tokens.map_or(0, |(limit, _)| limit.min(MAX_LOGPROBS));
        let tokens: usize =
            prompts.iter().map(|p| usize::from(self.echo) * p.tokens.len() + output).sum();
        match tokens.saturating_mul(params.n * (top + 1)) {
            ..=MAX_LOGPROBS => Ok(()),
            asked => Err(ApiError::invalid(
                "logprobs",
                format!("the choices would list {asked} logprobs, and the limit is {MAX_LOGPROBS}"),
            )),
        }
    }

    /// Whether the prompt is only echoed. The engine still draws one token, which is dropped.
    pub(super) fn echo_only(&self) -> bool {
        self.echo && matches!(self.params.max_tokens, Some((0, _)))
    }

    fn max_tokens(&self, app: &App, prompt: usize) -> ApiResult<usize> {
        let (limits, min_tokens) = (&app.limits, self.params.min_tokens);
        let default = self.default_max_tokens.max(min_tokens).min(limits.room_after(prompt)).max(1);
        let (limit, limit_field) = self.params.max_tokens.unwrap_or((default, self.field));
        let limit = if self.echo_only() { 1 } else { limit };
        let too_long =
            |field, refusal| ApiError::invalid(field, refusal).with_code("context_length_exceeded");
        match limits.check(prompt, limit) {
            Ok(()) if min_tokens <= limit => Ok(limit),
            Ok(()) => Err(ApiError::invalid(
                "min_tokens",
                format!("may be at most the {limit} tokens that can be generated"),
            )),
            Err(Refusal::Empty) if prompt == 0 => {
                Err(ApiError::invalid(self.field, "must have at least one token"))
            }
            Err(Refusal::Empty) => Err(ApiError::invalid(limit_field, "must be at least 1")),
            Err(refusal) if limits.room_after(prompt) == 0 => Err(too_long(self.field, refusal)),
            Err(refusal) => Err(too_long(limit_field, refusal)),
        }
    }
}
