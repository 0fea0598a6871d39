//! The handle by which request handlers reach the thread that drives the model.

mod driver;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::JoinHandle;
use std::time::Instant;

use crossbeam::channel::{Sender, unbounded};
use terrace_scheduler::{Backend, Config, Event, Limits, Request, RequestId};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use crate::metrics::Metrics;

/// An event, with the index of its request among those that were submitted together.
type Indexed = (usize, Event);

struct Submission {
    request: Request,
    index: usize,
    arrived: Instant,
    queued: Instant,
    events: mpsc::UnboundedSender<Indexed>,
    seat: OwnedSemaphorePermit,
}

/// The channel of these needs no bound of its own: each request has a seat, and sends at most two.
enum Command {
    Submit(Vec<Submission>),
    /// `answered` says that a stop string ended it, and not its client.
    Cancel {
        id: RequestId,
        answered: bool,
    },
}

/// Why requests were not taken.
#[derive(Debug)]
pub(crate) enum Rejection {
    Full,
    Stopped,
}

pub(crate) struct Worker {
    commands: Sender<Command>,
    /// One for each request that may be running or waiting. Counting them here lets a full queue
    /// answer at once, without waiting for a step to end.
    seats: Arc<Semaphore>,
    next_id: AtomicU64,
    metrics: Arc<Metrics>,
    thread: JoinHandle<()>,
}

impl Worker {
    /// The thread ends when this handle and every [`Ticket`] are gone.
    pub(crate) fn spawn(
        backend: Box<dyn Backend + Send>,
        limits: Limits,
        metrics: Arc<Metrics>,
    ) -> std::io::Result<Self> {
        let (commands, inbox) = unbounded();
        let reporting = Arc::clone(&metrics);
        let thread =
            std::thread::Builder::new().name("terrace-worker".into()).spawn(move || {
                if let Err(error) = driver::drive(backend, limits, &inbox, &reporting) {
                    tracing::error!("the model stopped: {error}");
                }
            })?;
        let seats = Arc::new(Semaphore::new(Config::from(limits).max_requests()));
        Ok(Self { commands, seats, next_id: AtomicU64::new(0), metrics, thread })
    }

    pub(crate) fn is_alive(&self) -> bool {
        !self.thread.is_finished()
    }

    pub(crate) fn new_id(&self) -> RequestId {
        RequestId(self.next_id.fetch_add(1, Ordering::Relaxed))
    }

    /// Queues all of `requests` or none. Each must pass [`Limits::check`].
    pub(crate) fn submit(
        &self,
        requests: Vec<Request>,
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
            Submission { request, index, arrived, queued, events: sender.clone(), seat }
        });
        self.metrics.waiting.increment(count);
        self.commands.send(Command::Submit(submissions.collect())).map_err(|_| {
            self.metrics.waiting.decrement(count);
            Rejection::Stopped
        })?;
        Ok(Ticket { commands: self.commands.clone(), events, open })
    }
}

/// The events of requests that were submitted together. Dropping it cancels those still running.
///
/// Events queue up for a slow client, but never more than its `max_tokens`.
pub(crate) struct Ticket {
    commands: Sender<Command>,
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
            let _ = self.commands.send(Command::Cancel { id, answered });
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        (0..self.open.len()).for_each(|index| self.cancel(index, false));
    }
}
