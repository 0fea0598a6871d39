//! Submits the choices of one HTTP request, and turns their events into deltas.

use std::sync::Arc;
use std::time::Instant;

use axum::http::StatusCode;
use axum::http::uri::Authority;
use serde_json::{Value, json};
use terrace_kvcache::{PerTier, Tier};
use terrace_scheduler::{
    Content, Event, FinishReason, Refusal, Request, RequestId, Sampling, Stopping,
};

use super::App;
use super::cache::by_tier;
use super::choice::{Choice, Delta};
use super::error::{ApiError, ApiResult};
use super::params::Params;
use super::prompt::Prompt;
use crate::worker::{Rejection, Ticket};

/// The most logprobs that several choices may ask for together. Each takes some 200 bytes.
const MAX_LOGPROBS: usize = 1 << 21;

/// A request that was parsed.
pub(super) struct Order {
    /// The field that the prompts came from.
    pub(super) field: &'static str,
    pub(super) prompts: Vec<Prompt>,
    pub(super) params: Params,
    pub(super) echo: bool,
    /// The limit if the request names none; it shrinks to the room that is left.
    pub(super) default_max_tokens: usize,
}

impl Order {
    /// Checks the lengths and hashes the prompts. Choice `i` continues prompt `i / n`.
    pub(super) fn requests(&self, app: &App) -> ApiResult<Vec<Request>> {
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
    fn echo_only(&self) -> bool {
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

/// The choices of one request, in progress. Dropping it cancels them.
pub(super) struct Generation {
    pub(super) app: Arc<App>,
    pub(super) order: Order,
    arrived: Instant,
    ticket: Ticket,
    choices: Vec<Choice>,
    unfinished: usize,
    ids: Vec<RequestId>,
    hit_tokens: PerTier<usize>,
    pulled_tokens: usize,
}

impl Generation {
    pub(super) fn start(
        app: Arc<App>,
        mut order: Order,
        requests: Vec<Request>,
        arrived: Instant,
    ) -> ApiResult<Self> {
        let (count, ids) = (requests.len(), requests.iter().map(|request| request.id).collect());
        let ticket = app.worker.submit(requests, |index| order.params.transfer.leg(index), arrived);
        let ticket = ticket.map_err(|rejection| match rejection {
            Rejection::Stopped => ApiError::worker_stopped(),
            Rejection::Full => {
                let full = Refusal::QueueFull { limit: app.limits.max_queued };
                ApiError::new(StatusCode::TOO_MANY_REQUESTS, full.to_string())
                    .with_code("queue_full")
            }
        })?;
        order.params.transfer.submitted();
        let choices = (0..count).map(|_| Choice::default()).collect();
        let (unfinished, hit_tokens, pulled_tokens) = (count, PerTier::default(), 0);
        Ok(Self {
            app,
            order,
            arrived,
            ticket,
            choices,
            unfinished,
            ids,
            hit_tokens,
            pulled_tokens,
        })
    }

    pub(super) fn choices(&self) -> usize {
        self.choices.len()
    }

    /// The next part of any choice, with that choice's index; `None` once all are finished.
    pub(super) async fn next(&mut self) -> ApiResult<Option<(usize, Delta)>> {
        while self.unfinished > 0 {
            let (index, event) = self.ticket.next().await.ok_or_else(ApiError::worker_stopped)?;
            if self.choices[index].finished {
                continue;
            }
            let delta = self.apply(index, event);
            if delta.finish.is_some() {
                self.unfinished -= 1;
                self.ticket.stop(index);
            }
            if !delta.is_empty() {
                return Ok(Some((index, delta)));
            }
        }
        Ok(None)
    }

    /// The tokens so far. A prompt counts once, however many choices it has.
    pub(super) fn usage(&self) -> Value {
        let prompt: usize = self.order.prompts.iter().map(|prompt| prompt.tokens.len()).sum();
        let completion: usize = self.choices.iter().map(|choice| choice.tokens).sum();
        // What the prefill worker had cached came from another worker's memory too.
        let (mut hits, here) = (self.hit_tokens, self.hit_tokens.total());
        hits[Tier::Remote] += self.order.params.transfer.reused(here, self.pulled_tokens) - here;
        json!({
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": hits.total(), "hit_tokens": by_tier(hits)},
        })
    }

    /// The key and value that a router passes on to the decode leg, if this is a prefill leg.
    pub(super) fn handover(&self, host: Option<&Authority>) -> Option<(&'static str, Value)> {
        self.order.params.transfer.reply(&self.app, host, &self.ids, self.hit_tokens.total())
    }

    fn apply(&mut self, index: usize, event: Event) -> Delta {
        let (order, tokenizer, choice) =
            (&self.order, &self.app.tokenizer, &mut self.choices[index]);
        let (params, mut delta) = (&order.params, Delta::default());
        match event {
            Event::Started { hit_tokens, pulled_tokens, .. } if index.is_multiple_of(params.n) => {
                self.hit_tokens = PerTier::from_fn(|tier| self.hit_tokens[tier] + hit_tokens[tier]);
                self.pulled_tokens += pulled_tokens;
            }
            Event::Started { .. } => {}
            Event::Scored(picks) => choice.scored.extend(picks),
            Event::Token(pick) => {
                if order.echo && choice.tokens == 0 {
                    delta = choice.echo(&order.prompts[index / params.n], params, tokenizer);
                }
                delta.append(match order.echo_only() {
                    true => choice.finish("length", params),
                    false => choice.push(pick, params, tokenizer),
                });
            }
            Event::Finished(FinishReason::Length) => delta = choice.finish("length", params),
            Event::Finished(FinishReason::Stop | FinishReason::Cancelled) => {
                delta = choice.finish("stop", params)
            }
        }
        delta
    }
}

/// Every way for a request to end comes through here, and before the last bytes of its reply.
impl Drop for Generation {
    fn drop(&mut self) {
        let Some(recording) = self.app.recording.get() else { return };
        let Order { prompts, params, .. } = &self.order;
        for (prompt, choices) in prompts.iter().zip(self.choices.chunks(params.n)) {
            let answers = choices.iter().map(|choice| choice.tokens);
            recording.add(self.arrived, &prompt.tokens, params.cache_salt.as_deref(), answers);
        }
    }
}
