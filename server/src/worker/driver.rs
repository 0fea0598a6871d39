//! The worker thread: feeds commands to the scheduler, batches to the backend, and events back.

use std::collections::HashMap;
use std::time::Instant;

use crossbeam::channel::Receiver;
use terrace_scheduler::{
    Backend, BackendError, Event, FinishReason, Limits, RequestId, Scheduler, turn,
};
use tokio::sync::{OwnedSemaphorePermit, mpsc};

use super::{Command, Indexed, Submission};
use crate::metrics::Metrics;

/// Runs until the inbox closes or the backend fails. Requests in progress then lose their channel.
pub(super) fn drive(
    mut backend: Box<dyn Backend + Send>,
    limits: Limits,
    inbox: &Receiver<Command>,
    metrics: &Metrics,
) -> Result<(), BackendError> {
    let mut scheduler = Scheduler::new(limits);
    let mut clients = Clients { by_id: HashMap::new(), metrics, waiting: 0 };
    loop {
        inbox.try_iter().for_each(|command| clients.apply(command, &mut scheduler));
        if !turn(&mut scheduler, &mut *backend, |scheduler| clients.report(scheduler))? {
            let Ok(command) = inbox.recv() else { return Ok(()) };
            clients.apply(command, &mut scheduler);
        }
    }
}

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

struct Clients<'a> {
    by_id: HashMap<RequestId, Client>,
    metrics: &'a Metrics,
    /// Our part of the gauge of waiting requests. The rest of it is still in the inbox.
    waiting: usize,
}

impl Clients<'_> {
    fn apply(&mut self, command: Command, scheduler: &mut Scheduler) {
        match command {
            Command::Submit(submissions) => {
                for Submission { request, index, arrived, queued, events, seat } in submissions {
                    let (id, prompt_tokens) = (request.id, request.content.known() as u64);
                    self.waiting += 1;
                    if let Err(refusal) = scheduler.add(request) {
                        tracing::error!(
                            "the scheduler refused a request that had been checked: {refusal}"
                        );
                        continue;
                    }
                    let (last_token, answered, seat) = (None, false, Some(seat));
                    self.by_id.insert(
                        id,
                        Client {
                            index,
                            events,
                            prompt_tokens,
                            arrived,
                            queued,
                            last_token,
                            answered,
                            seat,
                        },
                    );
                }
            }
            Command::Cancel { id, answered } => {
                if let Some(client) = self.by_id.get_mut(&id) {
                    client.answered = answered;
                    scheduler.cancel(id);
                }
            }
        }
    }

    /// Metrics go first, so that a client that has its answer also finds it counted.
    fn report(&mut self, scheduler: &mut Scheduler) {
        let (metrics, stats, now) = (self.metrics, scheduler.stats(), Instant::now());
        let blocks = stats.blocks;
        metrics.waiting.increment(stats.waiting as f64 - self.waiting as f64);
        self.waiting = stats.waiting;
        metrics.running.set(stats.running as f64);
        metrics
            .cache_usage
            .set(blocks.held as f64 / (blocks.free + blocks.held + blocks.cached) as f64);
        metrics.free_blocks.set(blocks.free as f64);
        metrics.held_blocks.set(blocks.held as f64);
        metrics.cached_blocks.set(blocks.cached as f64);
        metrics.preemptions.absolute(stats.preemptions);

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
            Event::Started { cached_tokens, .. } => {
                metrics.queue_time.record(now - self.queued);
                metrics.cache_queries.increment(self.prompt_tokens);
                metrics.cache_hits.increment(cached_tokens as u64);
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
