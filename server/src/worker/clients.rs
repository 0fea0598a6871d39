//! Passes the scheduler's events on to those who wait for them, and keeps the metrics.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use terrace_kvcache::Tier;
use terrace_scheduler::{Event, FinishReason, RequestId, Scheduler};
use tokio::sync::{OwnedSemaphorePermit, mpsc};

use super::{Indexed, Submission};
use crate::metrics::Metrics;

struct Client {
    index: usize,
    events: mpsc::UnboundedSender<Indexed>,
    prompt_tokens: u64,
    arrived: Instant,
    queued: Instant,
    last_token: Option<Instant>,
    answered: bool,
    seat: Option<OwnedSemaphorePermit>,
}

pub(super) struct Clients {
    by_id: HashMap<RequestId, Client>,
    metrics: Arc<Metrics>,
    /// Our part of the gauge of waiting requests. The rest of it is still in the inbox.
    waiting: usize,
}

impl Clients {
    pub(super) fn new(metrics: Arc<Metrics>) -> Self {
        Self { by_id: HashMap::new(), metrics, waiting: 0 }
    }

    pub(super) fn add(&mut self, submission: Submission, scheduler: &mut Scheduler) {
        let Submission { request, leg, index, arrived, queued, events, seat } = submission;
        let (id, prompt_tokens) = (request.id, request.content.known() as u64);
        self.waiting += 1;
        if let Err(refusal) = scheduler.add_leg(request, leg) {
            return tracing::error!(
                "the scheduler refused a request that had been checked: {refusal}"
            );
        }
        let (last_token, answered, seat) = (None, false, Some(seat));
        let client =
            Client { index, events, prompt_tokens, arrived, queued, last_token, answered, seat };
        self.by_id.insert(id, client);
    }

    pub(super) fn cancel(&mut self, id: RequestId, answered: bool, scheduler: &mut Scheduler) {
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
    }

    pub(super) fn report(&mut self, scheduler: &mut Scheduler) {
        let (metrics, now) = (&self.metrics, Instant::now());
        for (id, event) in scheduler.events() {
            let client = self.by_id.get_mut(&id).expect("a request has a client until it finishes");
            client.note(&event, now, metrics);
            let finished = matches!(event, Event::Finished(_));
            // If the client is gone, its cancellation is on the way.
            let _ = client.events.send((client.index, event));
            if finished {
                self.by_id.remove(&id);
            }
        }
    }
}

impl Client {
    fn note(&mut self, event: &Event, now: Instant, metrics: &Metrics) {
        match *event {
            Event::Started { cached_tokens, hit_tokens, .. } => {
                metrics.queue_time.record(now - self.queued);
                metrics.cache_queries.increment(self.prompt_tokens);
                metrics.cache_hits.increment(cached_tokens as u64);
                for tier in Tier::ALL {
                    metrics.cache.hit_tokens[tier].increment(hit_tokens[tier] as u64);
                }
            }
            Event::Scored(_) => {}
            Event::Token(_) => {
                metrics.generation_tokens.increment(1);
                match self.last_token.replace(now) {
                    Some(last) => metrics.inter_token.record(now - last),
                    None => {
                        metrics.first_token.record(now - self.arrived);
                        metrics.prompt_tokens.increment(self.prompt_tokens);
                    }
                }
            }
            Event::Finished(reason) => {
                // The seat is free before the client can hear of the end and ask again.
                self.seat = None;
                match reason {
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
