//! Passes the scheduler's events on to those who wait for them, and keeps the metrics.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use terrace_kvcache::Tier;
use terrace_scheduler::{Content, Event, FinishReason, RequestId, Scheduler, TokenId, TokenMask};
use tokio::sync::OwnedSemaphorePermit;

use super::mask_queue::{MaskJob, MaskQueue};
use super::masks::MaskThreads;
use super::output_sender::{Failure, OutputSender};
use super::siblings::Siblings;
use super::submission::Submission;
use crate::grammar::GrammarMatcher;
use crate::kv_events::Tap;
use crate::metrics::Metrics;

struct Client {
    first: RequestId,
    index: usize,
    sender: OutputSender,
    /// Absent while it computes a mask.
    matcher: Option<Box<GrammarMatcher>>,
    /// Absent unless it has structured output.
    masks: Option<MaskQueue>,
    /// The tokens that its matcher has yet to take.
    unmatched: Vec<TokenId>,
    prompt_tokens: u64,
    arrived: Instant,
    queued: Instant,
    last_token: Option<Instant>,
    answered: bool,
    permit: Option<OwnedSemaphorePermit>,
}

pub(super) struct Clients {
    by_id: HashMap<RequestId, Client>,
    siblings: Siblings,
    metrics: Arc<Metrics>,
    /// Our part of the gauge of waiting requests. The rest of it is in the inbox or with `siblings`.
    waiting: usize,
    /// How many of them have structured output.
    structured: usize,
    /// Absent unless KV events are published.
    tap: Option<Tap>,
}

impl Clients {
    pub(super) fn new(metrics: Arc<Metrics>, siblings: Siblings, tap: Option<Tap>) -> Self {
        Self { by_id: HashMap::new(), siblings, metrics, waiting: 0, structured: 0, tap }
    }

    pub(super) fn add(&mut self, submission: Submission, scheduler: &mut Scheduler) {
        if let Some(submission) = self.siblings.arrive(submission) {
            self.schedule(submission, scheduler);
        }
    }

    fn schedule(&mut self, submission: Submission, scheduler: &mut Scheduler) {
        let Submission { request, part, first, index, arrived, queued, matcher, sender, permit } =
            submission;
        let (id, prompt_tokens) = (request.id, request.content.known() as u64);
        self.waiting += 1;
        let content = request.content.clone();
        if let Err(refusal) = scheduler.add_part(request, part) {
            tracing::error!("the scheduler refused a request that had been checked: {refusal}");
            return self.replace(first, scheduler);
        }
        if let Some(tap) = &mut self.tap {
            tap.arrived(id, content);
        }
        self.structured += usize::from(matcher.is_some());
        let (matcher, masks) = matcher.unzip();
        let client = Client {
            first,
            index,
            sender,
            matcher,
            masks,
            unmatched: Vec::new(),
            prompt_tokens,
            arrived,
            queued,
            last_token: None,
            answered: false,
            permit: Some(permit),
        };
        self.by_id.insert(id, client);
    }

    /// Gives the place of a choice that has ended to the next of its siblings.
    fn replace(&mut self, first: RequestId, scheduler: &mut Scheduler) {
        if let Some(next) = self.siblings.leave(first) {
            self.schedule(next, scheduler);
        }
    }

    pub(super) fn name_prompt(&mut self, content: Content) {
        if let Some(tap) = &mut self.tap {
            tap.named(content);
        }
    }

    pub(super) fn any_structured(&self) -> bool {
        self.structured > 0
    }

    /// Takes a grammar matcher back, and acts on what it found.
    pub(super) fn mask_ready(
        &mut self,
        (id, matcher): (RequestId, Box<GrammarMatcher>),
        masks: Result<Vec<Arc<TokenMask>>, String>,
        scheduler: &mut Scheduler,
    ) {
        let Some(client) = self.by_id.get_mut(&id) else { return };
        client.matcher = Some(matcher);
        match masks {
            Ok(masks) if masks.is_empty() => self.cancel(id, true, scheduler),
            Ok(masks) => scheduler.set_masks(id, &masks),
            Err(cause) => {
                client.sender.fail(Failure::Grammar(cause));
                scheduler.cancel(id);
            }
        }
    }

    pub(super) fn cancel(&mut self, id: RequestId, answered: bool, scheduler: &mut Scheduler) {
        // Even one that never ran ends by way of the scheduler, which ends its lease too.
        if let Some(held) = self.siblings.release(id) {
            self.schedule(held, scheduler);
        }
        if let Some(client) = self.by_id.get_mut(&id) {
            client.answered = answered;
            scheduler.cancel(id);
        }
    }

    pub(super) fn measure(&mut self, scheduler: &Scheduler) {
        let (metrics, stats) = (&self.metrics, scheduler.stats());
        metrics.waiting.increment(stats.waiting as f64 - self.waiting as f64);
        self.waiting = stats.waiting;
        metrics.running.set(stats.running as f64);
        metrics.cache_usage.set(stats.blocks.held as f64 / stats.blocks.total() as f64);
        metrics.preemptions.absolute(stats.preemptions);
        metrics.cache.set(scheduler.cache());
        metrics.drafts.iter().for_each(|drafts| drafts.set(scheduler.draft_stats()));
    }

    /// Says whether it had to cancel or add a request, which leaves the scheduler with more news.
    pub(super) fn report(
        &mut self,
        scheduler: &mut Scheduler,
        mask_threads: &mut MaskThreads,
    ) -> bool {
        let (metrics, now, mut failed) = (&self.metrics, Instant::now(), Vec::new());
        let (mut left, mut to_mask) = (Vec::new(), Vec::new());
        for (id, event) in scheduler.events() {
            let client = self.by_id.get_mut(&id).expect("a request has a client until it finishes");
            client.note(&event, now, metrics);
            self.tap.iter_mut().for_each(|tap| tap.happened(id, &event));
            if let Event::Token(sampled) = &event
                && client.masks.is_some()
            {
                client.unmatched.push(sampled.token);
                to_mask.extend(client.matcher.take().map(|matcher| (id, matcher)));
            }
            let finished = matches!(event, Event::Finished(_));
            let is_wanted = client.sender.send(client.index, event);
            if finished {
                if let Some(masks) = &client.masks {
                    mask_threads.cancel(masks, id);
                    self.structured -= 1;
                }
                left.push(client.first);
                self.by_id.remove(&id);
            } else if !is_wanted {
                failed.push(id);
            }
        }
        for (id, matcher) in to_mask {
            if let Some(Client { masks: Some(masks), unmatched, .. }) = self.by_id.get_mut(&id) {
                let (tokens, draft) = (std::mem::take(unmatched), scheduler.likely_draft(id));
                mask_threads.start(masks, MaskJob { id, matcher, tokens, draft });
            }
        }
        self.tap.iter_mut().for_each(|tap| tap.flush(scheduler));
        failed.iter().for_each(|&id| scheduler.cancel(id));
        let waiting = self.waiting;
        left.into_iter().for_each(|first| self.replace(first, scheduler));
        !failed.is_empty() || self.waiting > waiting
    }
}

impl Client {
    fn note(&mut self, event: &Event, now: Instant, metrics: &Metrics) {
        match *event {
            Event::Started { cached_tokens, hit_tokens, .. } => {
                metrics.queue_time.record(now - self.queued);
                metrics.cache_queries.increment(self.prompt_tokens);
                metrics.cache_hits.increment(cached_tokens as u64);
                metrics.activity.looked_up.add(self.prompt_tokens);
                for (tier, recent) in Tier::ALL.into_iter().zip(&metrics.activity.hits) {
                    recent.add(hit_tokens[tier] as u64);
                    metrics.cache.hit_tokens[tier].increment(hit_tokens[tier] as u64);
                }
            }
            Event::PromptLogprobs(_) => {}
            Event::Token(_) => {
                metrics.generation_tokens.increment(1);
                metrics.activity.generated.add(1);
                match self.last_token.replace(now) {
                    Some(last) => metrics.inter_token.record(now - last),
                    None => {
                        metrics.first_token.record(now - self.arrived);
                        metrics.prompt_tokens.increment(self.prompt_tokens);
                        metrics.activity.prompt.add(self.prompt_tokens);
                    }
                }
            }
            Event::Finished(reason) => {
                // The permit returns before the client can hear of the end and ask again.
                self.permit = None;
                match reason {
                    _ if self.sender.has_failed() => return metrics.failed.increment(1),
                    FinishReason::Cancelled if !self.answered => {
                        return metrics.cancelled.increment(1);
                    }
                    FinishReason::Cancelled | FinishReason::Stop => metrics.stopped.increment(1),
                    FinishReason::Length => metrics.reached_length.increment(1),
                }
                metrics.end_to_end.record(now - self.arrived);
            }
        }
    }
}
