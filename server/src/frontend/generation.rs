//! Submits the choices of one request, and turns their events into deltas.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use serde_json::Value;
use terrace_kvcache::{BlockHash, PerTier, Tier};
use terrace_scheduler::{Event, FinishReason, Refusal, RequestId};

use super::choice::Choice;
use super::compile::compile;
use super::delta::{Delta, Finish};
use super::error::{ErrorKind, RequestError, RequestResult};
use super::request::{GenerationRequest, PreparedRequest};
use super::state::Frontend;
use crate::worker::{Failure, MAX_UNREAD_TOKENS, OutputStream, Rejection, SubmitOptions};

/// The most tokens whose logprobs are in one delta. Only an echoed prompt has more at once.
const MAX_DELTA_TOKENS: usize = 512;

/// The tokens of a request so far. A prompt counts once, however many choices it has.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Usage {
    pub(crate) prompt: usize,
    /// Those of the prompt that were cached.
    pub(crate) hits: PerTier<usize>,
    pub(crate) completion: usize,
    /// Those of the completion that are reasoning.
    pub(crate) reasoning: usize,
}

/// The choices of one request, in progress. Dropping it cancels them.
pub(crate) struct Generation {
    frontend: Arc<Frontend>,
    request: GenerationRequest,
    arrived: Instant,
    outputs: OutputStream,
    choices: Vec<Choice>,
    unfinished: usize,
    /// The output tokens that the reply still has room for.
    tokens_left: usize,
    /// A choice's index, and those of its deltas that have not been handed out.
    backlog: (usize, VecDeque<Delta>),
    ids: Vec<RequestId>,
    /// The block hashes of each prompt, if it is to be kept or its answer may call a tool.
    prompt_hashes: Vec<Arc<Vec<BlockHash>>>,
    hit_tokens: PerTier<usize>,
    pulled_tokens: usize,
}

impl Generation {
    /// Compiles the request's grammar, and queues its choices.
    pub(crate) async fn start(
        frontend: Arc<Frontend>,
        mut prepared: PreparedRequest,
        arrived: Instant,
    ) -> RequestResult<Self> {
        let mut matcher = None;
        if let Some(grammar) = prepared.grammar.take() {
            let GenerationRequest { params, obstacles, .. } = &mut prepared.request;
            let (obstacles, salt) = (std::mem::take(obstacles), params.cache_salt.as_deref());
            let (compiled, mask) = compile(&frontend, grammar, obstacles, salt).await?;
            (matcher, params.sampling.first_mask) = (Some(compiled), Some(Arc::new(mask)));
        }
        let (requests, mut request) = (prepared.requests(&frontend), prepared.request);
        let (count, ids) = (requests.len(), requests.iter().map(|request| request.id).collect());
        let firsts = requests.iter().step_by(request.params.n);
        let may_call = request.splitter.is_some() || request.params.calls_tool;
        let kept = firsts.filter(|_| request.params.retention.is_some() || may_call);
        let prompt_hashes = kept.map(|choice| choice.content.block_hashes().clone()).collect();
        let (part, streamed) =
            (|index| request.params.transfer.part(index), request.params.is_streamed);
        let outputs =
            frontend.worker.submit(requests, SubmitOptions { part, arrived, streamed, matcher });
        let outputs = outputs.map_err(|rejection| match rejection {
            Rejection::Stopped => frontend.unavailable(),
            Rejection::Full => {
                let full = Refusal::QueueFull { limit: frontend.limits.max_queued };
                RequestError::new(ErrorKind::Busy, full.to_string()).with_code("queue_full")
            }
        })?;
        request.params.transfer.submitted();
        let choices = (0..count).map(|_| Choice::new(request.splitter.as_ref())).collect();
        let (unfinished, hit_tokens, pulled_tokens) = (count, PerTier::default(), 0);
        Ok(Self {
            tokens_left: request.max_total_tokens(),
            backlog: Default::default(),
            frontend,
            request,
            arrived,
            outputs,
            choices,
            unfinished,
            ids,
            prompt_hashes,
            hit_tokens,
            pulled_tokens,
        })
    }

    pub(crate) fn choices(&self) -> usize {
        self.choices.len()
    }

    pub(crate) fn is_streamed(&self) -> bool {
        self.request.params.is_streamed
    }

    pub(crate) fn has_logprobs(&self) -> bool {
        self.request.params.sampling.logprobs.is_some()
    }

    /// The next part of any choice, with that choice's index; `None` once all are finished.
    pub(crate) async fn next(&mut self) -> RequestResult<Option<(usize, Delta)>> {
        if let Some(delta) = self.backlog.1.pop_front() {
            tokio::task::yield_now().await;
            return Ok(Some((self.backlog.0, delta)));
        }
        while self.unfinished > 0 {
            let (index, event) = self.next_event().await?;
            if self.choices[index].finished {
                continue;
            }
            let echoes = self.request.echo && self.choices[index].tokens == 0;
            let mut delta = self.apply(index, event);
            if delta.finish.is_some() {
                self.unfinished -= 1;
                self.outputs.stop(index);
                if delta.finish == Some(Finish::ToolCalls) || self.request.params.calls_tool {
                    self.note_tool_call(index);
                }
                if self.unfinished == 0 {
                    self.retain_prompts();
                }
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

    /// Tells the cache that a conversation waits for a tool, and not for a person.
    fn note_tool_call(&mut self, index: usize) {
        self.choices[index].called_tool = true;
        if let Some(hashes) = self.prompt_hashes.get(index / self.request.params.n).cloned() {
            self.frontend.worker.core.tell(move |scheduler| scheduler.awaits_tool(&hashes));
        }
    }

    fn retain_prompts(&mut self) {
        if let (Some(retained), Some(asked)) =
            (&self.frontend.retained, self.request.params.retention)
        {
            for hashes in self.prompt_hashes.drain(..) {
                tokio::spawn(retained.clone().retain(hashes, asked));
            }
        }
    }

    /// Once the reply is full, each choice that is left has reached its length.
    async fn next_event(&mut self) -> RequestResult<(usize, Event)> {
        if self.tokens_left == 0 {
            let open = self.choices.iter().position(|choice| !choice.finished);
            return Ok((
                open.expect("a choice is unfinished"),
                Event::Finished(FinishReason::Length),
            ));
        }
        self.outputs.next().await.map_err(|failure| self.explain(failure))
    }

    pub(crate) fn usage(&self) -> Usage {
        let prompt: usize = self.request.prompts.iter().map(|prompt| prompt.tokens.len()).sum();
        let completion: usize = self.choices.iter().map(|choice| choice.tokens).sum();
        // What the prefill worker had cached came from another worker's memory too.
        let (mut hits, here) = (self.hit_tokens, self.hit_tokens.total());
        hits[Tier::Remote] += self.request.params.transfer.reused(here, self.pulled_tokens) - here;
        let reasoning = self.choices.iter().map(|choice| choice.reasoning_tokens).sum();
        Usage { prompt, hits, completion, reasoning }
    }

    /// What a router passes on to the decode request, if this is a prefill request. `host` has the
    /// name and the port that the router reached this server by.
    pub(crate) fn handover(&self, host: Option<(&str, u16)>) -> Option<Value> {
        self.request.params.transfer.reply(&self.frontend, host, &self.ids, self.hit_tokens.total())
    }

    fn explain(&self, failure: Failure) -> RequestError {
        match failure {
            Failure::Stopped => self.frontend.unavailable(),
            Failure::Unread => {
                let problem = format!("the client fell {MAX_UNREAD_TOKENS} tokens behind");
                RequestError::new(ErrorKind::TooSlow, problem).with_code("client_too_slow")
            }
            Failure::Grammar(cause) => {
                let problem = format!("the answer could not be held to its grammar: {cause}");
                RequestError::new(ErrorKind::Invalid, problem).with_code("grammar_failed")
            }
        }
    }

    fn apply(&mut self, index: usize, event: Event) -> Delta {
        let (request, tokenizer, choice) =
            (&self.request, &self.frontend.tokenizer, &mut self.choices[index]);
        let (params, mut delta) = (&request.params, Delta::default());
        match event {
            Event::Started { hit_tokens, pulled_tokens, .. } if index.is_multiple_of(params.n) => {
                self.hit_tokens = PerTier::from_fn(|tier| self.hit_tokens[tier] + hit_tokens[tier]);
                self.pulled_tokens += pulled_tokens;
            }
            Event::Started { .. } => {}
            Event::PromptLogprobs(logprobs) => choice.prompt_logprobs.extend(logprobs),
            Event::Token(sampled) => {
                self.tokens_left -= 1;
                if request.echo && choice.tokens == 0 {
                    delta = choice.echo(&request.prompts[index / params.n], params, tokenizer);
                }
                delta.append(match request.echo_only() {
                    true => choice.finish(Finish::Length, params),
                    false => choice.push(sampled, params, tokenizer),
                });
            }
            Event::Finished(FinishReason::Length) => delta = choice.finish(Finish::Length, params),
            Event::Finished(FinishReason::Stop | FinishReason::Cancelled) => {
                delta = choice.finish(Finish::Stop, params)
            }
        }
        delta
    }
}

/// Every way for a request to end comes through here, and before the last bytes of its reply.
impl Drop for Generation {
    fn drop(&mut self) {
        let Some(recording) = self.frontend.recording.get() else { return };
        let GenerationRequest { prompts, params, .. } = &self.request;
        for (prompt, choices) in prompts.iter().zip(self.choices.chunks(params.n)) {
            let answers = choices.iter().map(|choice| (choice.tokens, choice.called_tool));
            recording.add(self.arrived, &prompt.tokens, params.cache_salt.as_deref(), answers);
        }
    }
}
