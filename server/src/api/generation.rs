//! Submits the choices of one HTTP request, and turns their events into deltas.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use axum::http::StatusCode;
use axum::http::uri::Authority;
use serde_json::{Value, json};
use terrace_kvcache::{PerTier, Tier};
use terrace_scheduler::{Event, FinishReason, Refusal, Request, RequestId};

use super::app::App;
use super::cache::by_tier;
use super::choice::{Choice, Delta};
use super::error::{ApiError, ApiResult};
use super::request::ParsedRequest;
use crate::grammar::GrammarMatcher;
use crate::worker::{Failure, MAX_UNREAD_TOKENS, OutputStream, Rejection, SubmitOptions};

/// The most tokens whose logprobs are in one delta. Only an echoed prompt has more at once.
const MAX_DELTA_TOKENS: usize = 512;

/// The choices of one request, in progress. Dropping it cancels them.
pub(super) struct Generation {
    pub(super) app: Arc<App>,
    pub(super) parsed: ParsedRequest,
    arrived: Instant,
    outputs: OutputStream,
    choices: Vec<Choice>,
    unfinished: usize,
    /// The output tokens that the reply still has room for.
    tokens_left: usize,
    /// A choice's index, and those of its deltas that have not been handed out.
    backlog: (usize, VecDeque<Delta>),
    ids: Vec<RequestId>,
    hit_tokens: PerTier<usize>,
    pulled_tokens: usize,
}

impl Generation {
    pub(super) fn start(
        app: Arc<App>,
        mut parsed: ParsedRequest,
        requests: Vec<Request>,
        matcher: Option<GrammarMatcher>,
        arrived: Instant,
    ) -> ApiResult<Self> {
        let (count, ids) = (requests.len(), requests.iter().map(|request| request.id).collect());
        let (part, streamed) =
            (|index| parsed.params.transfer.part(index), parsed.params.stream.is_some());
        let outputs =
            app.worker.submit(requests, SubmitOptions { part, arrived, streamed, matcher });
        let outputs = outputs.map_err(|rejection| match rejection {
            Rejection::Stopped => app.unavailable(),
            Rejection::Full => {
                let full = Refusal::QueueFull { limit: app.limits.max_queued };
                ApiError::new(StatusCode::TOO_MANY_REQUESTS, full.to_string())
                    .with_code("queue_full")
            }
        })?;
        parsed.params.transfer.submitted();
        let choices = (0..count).map(|_| Choice::new(parsed.splitter.as_ref())).collect();
        let (unfinished, hit_tokens, pulled_tokens) = (count, PerTier::default(), 0);
        Ok(Self {
            tokens_left: parsed.max_total_tokens(),
            backlog: Default::default(),
            app,
            parsed,
            arrived,
            outputs,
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
        if let Some(delta) = self.backlog.1.pop_front() {
            tokio::task::yield_now().await;
            return Ok(Some((self.backlog.0, delta)));
        }
        while self.unfinished > 0 {
            let (index, event) = self.next_event().await?;
            if self.choices[index].finished {
                continue;
            }
            let echoes = self.parsed.echo && self.choices[index].tokens == 0;
            let mut delta = self.apply(index, event);
            if delta.finish.is_some() {
                self.unfinished -= 1;
                self.outputs.stop(index);
            }
            if echoes {
                // That was a whole prompt's work, and other connections share this thread.
                tokio::task::yield_now().await;
                self.backlog = (index, delta.split(MAX_DELTA_TOKENS));
                delta = self.backlog.1.pop_front().expect("a delta has at least one part");
            }
            if !delta.is_empty() {
                return Ok(Some((index, delta)));
            }
        }
        Ok(None)
    }

    /// Once the reply is full, each choice that is left has reached its length.
    async fn next_event(&mut self) -> ApiResult<(usize, Event)> {
        if self.tokens_left == 0 {
            let open = self.choices.iter().position(|choice| !choice.finished);
            return Ok((
                open.expect("a choice is unfinished"),
                Event::Finished(FinishReason::Length),
            ));
        }
        self.outputs.next().await.map_err(|failure| self.explain(failure))
    }

    /// The tokens so far. A prompt counts once, however many choices it has.
    pub(super) fn usage(&self) -> Value {
        let prompt: usize = self.parsed.prompts.iter().map(|prompt| prompt.tokens.len()).sum();
        let completion: usize = self.choices.iter().map(|choice| choice.tokens).sum();
        // What the prefill worker had cached came from another worker's memory too.
        let (mut hits, here) = (self.hit_tokens, self.hit_tokens.total());
        hits[Tier::Remote] += self.parsed.params.transfer.reused(here, self.pulled_tokens) - here;
        json!({
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": hits.total(), "hit_tokens": by_tier(hits)},
        })
    }

    /// The key and value that a router passes on to the decode request, if this is a prefill
    /// request.
    pub(super) fn handover(&self, host: Option<&Authority>) -> Option<(&'static str, Value)> {
        self.parsed.params.transfer.reply(&self.app, host, &self.ids, self.hit_tokens.total())
    }

    fn explain(&self, failure: Failure) -> ApiError {
        match failure {
            Failure::Stopped => self.app.unavailable(),
            Failure::Unread => {
                let problem = format!("the client fell {MAX_UNREAD_TOKENS} tokens behind");
                ApiError::new(StatusCode::REQUEST_TIMEOUT, problem).with_code("client_too_slow")
            }
            Failure::Grammar(cause) => {
                let problem = format!("the answer could not be held to its grammar: {cause}");
                ApiError::new(StatusCode::BAD_REQUEST, problem).with_code("grammar_failed")
            }
        }
    }

    fn apply(&mut self, index: usize, event: Event) -> Delta {
        let (parsed, tokenizer, choice) =
            (&self.parsed, &self.app.tokenizer, &mut self.choices[index]);
        let (params, mut delta) = (&parsed.params, Delta::default());
        match event {
            Event::Started { hit_tokens, pulled_tokens, .. } if index.is_multiple_of(params.n) => {
                self.hit_tokens = PerTier::from_fn(|tier| self.hit_tokens[tier] + hit_tokens[tier]);
                self.pulled_tokens += pulled_tokens;
            }
            Event::Started { .. } => {}
            Event::PromptLogprobs(logprobs) => choice.prompt_logprobs.extend(logprobs),
            Event::Token(sampled) => {
                self.tokens_left -= 1;
                if parsed.echo && choice.tokens == 0 {
                    delta = choice.echo(&parsed.prompts[index / params.n], params, tokenizer);
                }
                delta.append(match parsed.echo_only() {
                    true => choice.finish("length", params),
                    false => choice.push(sampled, params, tokenizer),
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
        let ParsedRequest { prompts, params, .. } = &self.parsed;
        for (prompt, choices) in prompts.iter().zip(self.choices.chunks(params.n)) {
            let answers = choices.iter().map(|choice| choice.tokens);
            recording.add(self.arrived, &prompt.tokens, params.cache_salt.as_deref(), answers);
        }
    }
}
