//! The handle by which request handlers reach the threads that drive the model.

mod clients;
mod core;
mod driver;
mod modelled;
mod runner;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::JoinHandle;
use std::time::Instant;

use crossbeam::channel::unbounded;
use terrace_scheduler::{
    Event, Handoff, Leg, RankConfig, RankId, Request, RequestId, Role, Scheduler,
};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use self::clients::Clients;
pub(crate) use self::core::Core;
use self::core::Message;
use self::driver::Driver;
use self::modelled::Modelled;
use self::runner::Runner;
use crate::Engine;
use crate::metrics::Metrics;
use crate::peer::Watcher;

/// An event, with the index of its request among those that were submitted together.
type Indexed = (usize, Event);

struct Submission {
    request: Request,
    leg: Leg,
    index: usize,
    arrived: Instant,
    queued: Instant,
    events: mpsc::UnboundedSender<Indexed>,
    seat: OwnedSemaphorePermit,
}

/// Why requests were not taken.
#[derive(Debug)]
pub(crate) enum Rejection {
    Full,
    Stopped,
}

pub(crate) struct Worker {
    pub(crate) core: Core,
    /// One for each request that may be running or waiting. Counting them here lets a full queue
    /// answer at once, without waiting for a step to end.
    seats: Arc<Semaphore>,
    next_id: AtomicU64,
    metrics: Arc<Metrics>,
    thread: JoinHandle<()>,
}

impl Worker {
    /// The threads end when this handle is dropped.
    pub(crate) fn spawn(engine: Engine, metrics: Arc<Metrics>) -> std::io::Result<Self> {
        let Engine { backends, config, transfers, modelled, network, on_disk, .. } = engine;
        let (sender, inbox) = unbounded();
        let (core, seats) = (Core(sender), Arc::new(Semaphore::new(config.max_requests())));
        let spawn = |((backend, rank), id): ((_, &RankConfig), _)| {
            let by_layer =
                config.strategy.handoff == Handoff::Layerwise && rank.role == Role::Prefill;
            Runner::spawn(RankId(id), backend, by_layer, core.clone())
        };
        let runners = backends.into_iter().zip(&config.ranks).zip(0..).map(spawn);
        let runners = runners.collect::<std::io::Result<_>>()?;
        let watcher = network.map(|network| {
            let core = core.clone();
            Watcher::spawn(&network, move |peer, blocks| core.tell(move |s| s.borrow(peer, blocks)))
        });
        let mut scheduler = Scheduler::new(config);
        (0..).zip(on_disk).for_each(|(rank, blocks)| scheduler.preload_disk(RankId(rank), blocks));
        let mut clients = Clients::new(Arc::clone(&metrics));
        clients.measure(&scheduler);
        let watcher = watcher.transpose()?.unwrap_or_default();
        let (hints, modelled) = (HashMap::new(), modelled.map(Modelled::new));
        let driver = Driver {
            scheduler,
            clients,
            runners,
            transfers,
            modelled,
            watcher,
            core: core.clone(),
            hints,
        };
        let thread = std::thread::Builder::new().name("terrace-core".into()).spawn(move || {
            if let Err(error) = driver.run(&inbox) {
                tracing::error!("the model stopped: {error}");
            }
        })?;
        Ok(Self { core, seats, next_id: AtomicU64::new(0), metrics, thread })
    }

    pub(crate) fn is_alive(&self) -> bool {
        !self.thread.is_finished()
    }

    pub(crate) fn new_id(&self) -> RequestId {
        RequestId(self.next_id.fetch_add(1, Ordering::Relaxed))
    }

    /// Queues all of `requests` or none. Each must pass [`Limits::check`](terrace_scheduler::Limits::check).
    pub(crate) fn submit(
        &self,
        requests: Vec<Request>,
        leg: impl Fn(usize) -> Leg,
        arrived: Instant,
    ) -> Result<Ticket, Rejection> {
        let count = requests.len() as u32;
        let mut seats = Arc::clone(&self.seats).try_acquire_many_owned(count).map_err(|_| {
            self.metrics.rejected.increment(1);
            Rejection::Full
        })?;
        let (sender, events) = mpsc::unbounded_channel();
        let (open, queued) =
            (requests.iter().map(|request| Some(request.id)).collect(), Instant::now());
        let submissions = requests.into_iter().enumerate().map(|(index, request)| {
            let seat = seats.split(1).expect("there is a seat for each");
            Submission {
                request,
                leg: leg(index),
                index,
                arrived,
                queued,
                events: sender.clone(),
                seat,
            }
        });
        self.metrics.waiting.increment(count);
        if !self.core.send(Message::Submit(submissions.collect())) {
            self.metrics.waiting.decrement(count);
            return Err(Rejection::Stopped);
        }
        Ok(Ticket { core: self.core.clone(), events, open })
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.core.send(Message::Stop(Ok(())));
    }
}

/// The events of requests that were submitted together. Dropping it cancels those still running.
///
/// Events queue up for a slow client, but never more than its `max_tokens`.
pub(crate) struct Ticket {
    core: Core,
    events: mpsc::UnboundedReceiver<Indexed>,
    open: Vec<Option<RequestId>>,
}

impl Ticket {
    /// `None` once all have finished, or if the worker has stopped.
    pub(crate) async fn next(&mut self) -> Option<Indexed> {
        let (index, event) = self.events.recv().await?;
        if matches!(event, Event::Finished(_)) {
            self.open[index] = None;
        }
        Some((index, event))
    }

    /// Ends one request, because its answer is complete.
    pub(crate) fn stop(&mut self, index: usize) {
        self.cancel(index, true);
    }

    fn cancel(&mut self, index: usize, answered: bool) {
        if let Some(id) = self.open[index].take() {
            self.core.send(Message::Cancel { id, answered });
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        (0..self.open.len()).for_each(|index| self.cancel(index, false));
    }
}
