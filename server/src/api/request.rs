//! A request that was parsed, and the scheduler's requests for its choices.

use std::sync::Arc;

use terrace_scheduler::{Content, Refusal, Request, Sampling, Stopping};

use super::app::App;
use super::error::{ApiError, ApiResult};
use super::params::Params;
use super::prompt::Prompt;
use crate::chat::Splitter;
use crate::grammar::{Grammar, GrammarSource};
use crate::schema::Obstacles;

/// The most prompt tokens of all its choices together. Each choice has its own copy while it runs.
const MAX_PROMPT_TOKENS: usize = 1 << 25;
/// The most text that they may echo together.
const MAX_ECHO_BYTES: usize = 16 << 20;
/// The most logprobs that several choices may list together. One choice is bounded by the context.
const MAX_LOGPROBS: usize = 1 << 21;

/// The body of an HTTP request, in either dialect.
pub(super) struct ParsedRequest {
    /// The field that the prompts came from.
    pub(super) field: &'static str,
    pub(super) prompts: Vec<Prompt>,
    pub(super) params: Params,
    pub(super) echo: bool,
    /// The limit if the request names none; it shrinks to the room that is left.
    pub(super) default_max_tokens: usize,
    /// What the answers are held to, and the field that asks for it.
    pub(super) grammar: Option<(String, Grammar)>,
    pub(super) obstacles: Obstacles,
    pub(super) splitter: Option<Splitter>,
}

/// What the scheduler needs of a request, once its grammar is compiled.
pub(super) struct PreparedRequest {
    /// The hashed tokens of each prompt, and when its answers end.
    prompts: Vec<(Content, Stopping)>,
    /// The grammar, and the field that asks for it.
    pub(super) grammar: Option<(String, GrammarSource)>,
}

impl ParsedRequest {
    /// Checks the limits, and hashes the prompts.
    pub(super) fn prepare(&mut self, app: &App) -> ApiResult<PreparedRequest> {
        if let Some((field, _)) = self.grammar.as_ref().filter(|_| self.params.min_tokens > 0) {
            let problem = format!("cannot be used with `{field}`, whose grammar ends the answer");
            return Err(ApiError::invalid("min_tokens", problem));
        }
        self.check_choices(app)?;
        self.check_logprobs()?;
        let hasher = app.namespace.hasher(self.params.cache_salt.as_deref());
        let mut prompts = Vec::new();
        for index in 0..self.prompts.len() {
            let stopping = Stopping {
                max_tokens: self.max_tokens(app, self.prompts[index].tokens.len())?,
                min_tokens: self.params.min_tokens,
                stop_tokens: self.params.stop_tokens.clone(),
            };
            // A request may wait long, so it keeps one copy of its tokens, and text only to echo it.
            let Prompt { tokens, text } = &mut self.prompts[index];
            let content = Content::from_tokens(tokens.to_vec(), hasher);
            *tokens = content.tokens().expect("it was made from tokens").clone();
            text.take_if(|_| !self.echo);
            prompts.push((content, stopping));
        }
        let source = |(field, grammar): (_, Grammar)| (field, grammar.write(&app.tokenizer));
        Ok(PreparedRequest { prompts, grammar: self.grammar.take().map(source) })
    }

    /// Choice `i` continues prompt `i / n`.
    pub(super) fn requests(&self, app: &App, prepared: &PreparedRequest) -> Vec<Request> {
        let params = &self.params;
        let seeded = |choice| Sampling {
            seed: params.sampling.seed.wrapping_add(choice),
            ..params.sampling.clone()
        };
        let samplings: Vec<_> = (0..params.n as u64).map(seeded).map(Arc::new).collect();
        let choices = prepared.prompts.iter().flat_map(|(content, stopping)| {
            samplings.iter().cloned().map(|sampling| Request {
                id: params.transfer.new_id(app),
                parent: None,
                content: content.clone(),
                sampling,
                stopping: stopping.clone(),
            })
        });
        choices.collect()
    }

    fn check_choices(&self, app: &App) -> ApiResult<()> {
        let (n, most) = (self.params.n, app.max_choices);
        let total =
            |size: &dyn Fn(&Prompt) -> usize| n * self.prompts.iter().map(size).sum::<usize>();
        let echoed = |prompt: &Prompt| app.tokenizer.text_bytes(&prompt.tokens);
        let (field, problem) = if self.prompts.len() * n > most {
            ("n", format!("this server takes at most {most} choices at once"))
        } else if total(&|prompt| prompt.tokens.len()) > MAX_PROMPT_TOKENS {
            ("n", format!("the choices may have at most {MAX_PROMPT_TOKENS} prompt tokens in all"))
        } else if self.echo && total(&echoed) > MAX_ECHO_BYTES {
            ("echo", format!("the choices may echo at most {MAX_ECHO_BYTES} bytes in all"))
        } else {
            return Ok(());
        };
        Err(ApiError::invalid(field, problem))
    }

    /// The logprobs that each token lists, if [`MAX_LOGPROBS`] applies to them.
    fn limited_logprobs(&self) -> Option<usize> {
        let several = self.prompts.len() * self.params.n > 1;
        self.params.sampling.logprobs.filter(|_| several).map(|top| top + 1)
    }

    /// Refuses a request that names more logprobs than the limit.
    fn check_logprobs(&self) -> ApiResult<()> {
        let (Self { prompts, params, .. }, Some(each)) = (self, self.limited_logprobs()) else {
            return Ok(());
        };
        let output = params.max_tokens.map_or(params.min_tokens, |(limit, _)| limit);
        let output = output.min(MAX_LOGPROBS);
        let tokens: usize =
            prompts.iter().map(|p| usize::from(self.echo) * p.tokens.len() + output).sum();
        match tokens.saturating_mul(params.n * each) {
            ..=MAX_LOGPROBS => Ok(()),
            asked => Err(ApiError::invalid(
                "logprobs",
                format!("the choices would list {asked} logprobs, and the limit is {MAX_LOGPROBS}"),
            )),
        }
    }

    /// The output tokens of all choices together after which the reply has no room for more
    /// logprobs. Only a request that names no length can get there, and a stream keeps none.
    pub(super) fn max_total_tokens(&self) -> usize {
        let is_open_ended = self.params.max_tokens.is_none() && self.params.stream.is_none();
        let each = self.limited_logprobs().filter(|_| is_open_ended);
        each.map_or(usize::MAX, |each| MAX_LOGPROBS / each)
    }

    /// Whether the prompt is only echoed. The engine still samples one token, which is dropped.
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
