//! A request for answers, and the scheduler's requests for its choices.

use std::sync::Arc;

use terrace_scheduler::{Content, Refusal, Request, Sampling, Stopping, TokenId};

use super::conversation::Conversation;
use super::error::{RequestError, RequestResult};
use super::params::Params;
use super::prompt::Prompt;
use super::state::Frontend;
use crate::chat::{Splitter, Thinking};
use crate::grammar::{Grammar, GrammarSource, StructuredOutput};
use crate::schema::{self, Obstacles};

/// The most prompt tokens of all its choices together. Each choice has its own copy while it runs.
const MAX_PROMPT_TOKENS: usize = 1 << 25;
/// The most text that they may echo together.
const MAX_ECHO_BYTES: usize = 16 << 20;
/// The most logprobs that several choices may list together. One choice is bounded by the context.
const MAX_LOGPROBS: usize = 1 << 21;

pub(crate) struct GenerationRequest {
    /// The field that the prompts came from.
    field: &'static str,
    pub(super) prompts: Vec<Prompt>,
    pub(super) params: Params,
    pub(super) echo: bool,
    /// What the answers are held to, and the field that asks for it.
    grammar: Option<(String, Grammar)>,
    pub(super) obstacles: Obstacles,
    pub(super) splitter: Option<Splitter>,
}

/// A request that is within its limits, and only has its grammar left to compile.
pub(crate) struct PreparedRequest {
    pub(super) request: GenerationRequest,
    /// The hashed tokens of each prompt, and when its answers end.
    prompts: Vec<(Content, Stopping)>,
    /// The grammar, and the field that asks for it.
    pub(super) grammar: Option<(String, GrammarSource)>,
}

impl GenerationRequest {
    /// Continues `prompts` as they are. `output` comes with the field that asks for it.
    pub(crate) fn completion(
        prompts: Vec<Prompt>,
        mut output: Option<(String, StructuredOutput)>,
        params: Params,
        echo: bool,
    ) -> Self {
        let obstacles = rewrite(&mut output);
        let grammar = output.map(|(field, output)| {
            (field, Grammar { thinking: Thinking::Never, calls: None, content: Some(output) })
        });
        Self { field: "prompt", prompts, params, echo, grammar, obstacles, splitter: None }
    }

    /// Answers a conversation.
    pub(crate) fn chat(
        frontend: &Frontend,
        mut conversation: Conversation,
        mut output: Option<(String, StructuredOutput)>,
        params: Params,
    ) -> RequestResult<Self> {
        let ((prompt, thinking), mut obstacles) =
            (frontend.render(&mut conversation)?, rewrite(&mut output));
        let (asking, content) = output.unzip();
        let (sought, calls) =
            conversation.tools.calls(&frontend.chat, content.is_some(), &mut obstacles)?;
        let asking = asking.or(calls.is_some().then(|| "tools".into()));
        let (shows_reasoning, has_grammar) = (params.shows_reasoning, asking.is_some());
        Ok(Self {
            field: conversation.field,
            prompts: vec![prompt],
            params,
            echo: false,
            grammar: asking.map(|field| (field, Grammar { thinking, calls, content })),
            obstacles,
            splitter: Splitter { thinking, calls: sought, shows_reasoning, has_grammar }
                .if_needed(),
        })
    }

    /// Checks the limits, and hashes the prompts.
    pub(crate) fn prepare(mut self, frontend: &Frontend) -> RequestResult<PreparedRequest> {
        if let Some((field, _)) = self.grammar.as_ref().filter(|_| self.params.min_tokens > 0) {
            let problem = format!("cannot be used with `{field}`, whose grammar ends the answer");
            return Err(RequestError::invalid("min_tokens", problem));
        }
        self.check_choices(frontend)?;
        self.check_logprobs()?;
        let hasher = || {
            // A salt that no other prompt has turns reuse off.
            let unique =
                (!frontend.options.prefix_caching).then(|| rand::random::<u128>().to_string());
            let salt = unique.as_deref().or(self.params.cache_salt.as_deref());
            frontend.namespace.hasher(salt).for_tenant(self.params.tenant)
        };
        let mut prompts = Vec::new();
        for index in 0..self.prompts.len() {
            let stopping = Stopping {
                max_tokens: self.max_tokens(frontend, self.prompts[index].tokens.len())?,
                min_tokens: self.params.min_tokens,
                stop_tokens: self.params.stop_tokens.clone(),
            };
            // A request may wait long, so it keeps one copy of its tokens, and text only to echo it.
            let Prompt { tokens, text } = &mut self.prompts[index];
            let content = Content::from_tokens(tokens.to_vec(), hasher());
            *tokens = content.tokens().expect("it was made from tokens").clone();
            text.take_if(|_| !self.echo);
            prompts.push((content, stopping));
        }
        let source = |(field, grammar): (_, Grammar)| (field, grammar.write(&frontend.tokenizer));
        Ok(PreparedRequest { prompts, grammar: self.grammar.take().map(source), request: self })
    }

    fn check_choices(&self, frontend: &Frontend) -> RequestResult<()> {
        let (n, most) = (self.params.n, frontend.max_choices);
        let total =
            |size: &dyn Fn(&Prompt) -> usize| n * self.prompts.iter().map(size).sum::<usize>();
        let echoed = |prompt: &Prompt| frontend.tokenizer.text_bytes(&prompt.tokens);
        let (field, problem) = if self.prompts.len() * n > most {
            ("n", format!("this server takes at most {most} choices at once"))
        } else if total(&|prompt| prompt.tokens.len()) > MAX_PROMPT_TOKENS {
            ("n", format!("the choices may have at most {MAX_PROMPT_TOKENS} prompt tokens in all"))
        } else if self.echo && total(&echoed) > MAX_ECHO_BYTES {
            ("echo", format!("the choices may echo at most {MAX_ECHO_BYTES} bytes in all"))
        } else {
            return Ok(());
        };
        Err(RequestError::invalid(field, problem))
    }

    /// The logprobs that each token lists, if [`MAX_LOGPROBS`] applies to them.
    fn limited_logprobs(&self) -> Option<usize> {
        let several = self.prompts.len() * self.params.n > 1;
        self.params.sampling.logprobs.filter(|_| several).map(|top| top + 1)
    }

    /// Refuses a request that names more logprobs than the limit.
    fn check_logprobs(&self) -> RequestResult<()> {
        let (Self { prompts, params, .. }, Some(each)) = (self, self.limited_logprobs()) else {
            return Ok(());
        };
        let output = params.max_tokens.map_or(params.min_tokens, |(limit, _)| limit);
        let output = output.min(MAX_LOGPROBS);
        let tokens: usize =
            prompts.iter().map(|p| usize::from(self.echo) * p.tokens.len() + output).sum();
        match tokens.saturating_mul(params.n * each) {
            ..=MAX_LOGPROBS => Ok(()),
            asked => Err(RequestError::invalid(
                "logprobs",
                format!("the choices would list {asked} logprobs, and the limit is {MAX_LOGPROBS}"),
            )),
        }
    }

    /// The output tokens of all choices together after which the reply has no room for more
    /// logprobs. Only a request that names no length can get there, and a stream keeps none.
    pub(crate) fn max_total_tokens(&self) -> usize {
        let is_open_ended = self.params.max_tokens.is_none() && !self.params.is_streamed;
        let each = self.limited_logprobs().filter(|_| is_open_ended);
        each.map_or(usize::MAX, |each| MAX_LOGPROBS / each)
    }

    /// Whether the prompt is only echoed. The engine still samples one token, which is dropped.
    pub(crate) fn echo_only(&self) -> bool {
        self.echo && matches!(self.params.max_tokens, Some((0, _)))
    }

    fn max_tokens(&self, frontend: &Frontend, prompt: usize) -> RequestResult<usize> {
        let (limits, min_tokens) = (&frontend.limits, self.params.min_tokens);
        let default =
            self.params.default_max_tokens.max(min_tokens).min(limits.room_after(prompt)).max(1);
        let (limit, limit_field) = self.params.max_tokens.unwrap_or((default, self.field));
        let limit = if self.echo_only() { 1 } else { limit };
        let too_long = |field, refusal| {
            RequestError::invalid(field, refusal).with_code("context_length_exceeded")
        };
        match limits.check(prompt, limit) {
            Ok(()) if min_tokens <= limit => Ok(limit),
            Ok(()) => Err(RequestError::invalid(
                "min_tokens",
                format!("may be at most the {limit} tokens that can be generated"),
            )),
            Err(Refusal::Empty) if prompt == 0 => {
                Err(RequestError::invalid(self.field, "must have at least one token"))
            }
            Err(Refusal::Empty) => Err(RequestError::invalid(limit_field, "must be at least 1")),
            Err(refusal) if limits.room_after(prompt) == 0 => Err(too_long(self.field, refusal)),
            Err(refusal) => Err(too_long(limit_field, refusal)),
        }
    }
}

impl PreparedRequest {
    pub(crate) fn prompt_tokens(&self) -> impl Iterator<Item = &[TokenId]> {
        self.request.prompts.iter().map(|prompt| &prompt.tokens[..])
    }

    /// Choice `i` continues prompt `i / n`.
    pub(super) fn requests(&self, frontend: &Frontend) -> Vec<Request> {
        let params = &self.request.params;
        let seeded = |choice| Sampling {
            seed: params.sampling.seed.wrapping_add(choice),
            ..params.sampling.clone()
        };
        let samplings: Vec<_> = (0..params.n as u64).map(seeded).map(Arc::new).collect();
        let choices = self.prompts.iter().flat_map(|(content, stopping)| {
            samplings.iter().cloned().map(|sampling| Request {
                id: params.transfer.new_id(frontend),
                parent: None,
                content: content.clone(),
                sampling,
                stopping: stopping.clone(),
            })
        });
        choices.collect()
    }
}

/// Makes a schema one that llguidance takes, as far as that can be done.
fn rewrite(output: &mut Option<(String, StructuredOutput)>) -> Obstacles {
    let mut obstacles = Obstacles::default();
    if let Some((_, StructuredOutput::Json(schema))) = output {
        schema::rewrite(schema, &schema::Budget::default());
        obstacles.find(schema, None);
    }
    obstacles
}
