//! The way from the scheduler's thread back to the handler of one HTTP request.

use std::sync::{Arc, OnceLock};

use terrace_scheduler::{Event, RequestId};
use tokio::sync::mpsc::error::TrySendError;
use tokio::sync::{Semaphore, mpsc};

use super::core::{Core, Message};

/// The most tokens that a stream may fall behind by, beyond what its socket holds.
pub(crate) const MAX_UNREAD_TOKENS: usize = 16_384;

/// An event, with the index of its request among those that were submitted together.
type Indexed = (usize, Event);

/// Why requests were cut off.
#[derive(Clone, Debug)]
pub(crate) enum Failure {
    /// The engine has stopped.
    Stopped,
    /// Their client fell behind by [`MAX_UNREAD_TOKENS`].
    Unread,
    /// Their grammar could not go on.
    Grammar(String),
}

/// The scheduler's end. It never waits for a client.
#[derive(Clone)]
pub(super) struct Outbox {
    events: mpsc::Sender<Indexed>,
    failure: Arc<OnceLock<Failure>>,
}

impl Outbox {
    /// Says whether the request is worth going on with.
    pub(super) fn send(&self, index: usize, event: Event) -> bool {
        // If the client is gone, its cancellation is on the way.
        if let Err(TrySendError::Full(_)) = self.events.try_send((index, event)) {
            self.fail(Failure::Unread);
        }
        !self.has_failed()
    }

    /// The client hears of it in place of its next event.
    pub(super) fn fail(&self, failure: Failure) {
        self.failure.get_or_init(|| failure);
    }

    pub(super) fn has_failed(&self) -> bool {
        self.failure.get().is_some()
    }
}

/// The events of requests that were submitted together. Dropping it cancels those still running.
pub(crate) struct Ticket {
    core: Core,
    events: mpsc::Receiver<Indexed>,
    failure: Arc<OnceLock<Failure>>,
    open: Vec<Option<RequestId>>,
}

impl Ticket {
    /// Only a stream needs a bound: any other answer is read by the server itself.
    pub(super) fn new(core: Core, ids: &[RequestId], streamed: bool) -> (Self, Outbox) {
        let room =
            if streamed { MAX_UNREAD_TOKENS + 2 * ids.len() } else { Semaphore::MAX_PERMITS };
        let ((sender, events), failure) = (mpsc::channel(room), Arc::<OnceLock<_>>::default());
        let outbox = Outbox { events: sender, failure: failure.clone() };
        (Self { core, events, failure, open: ids.iter().copied().map(Some).collect() }, outbox)
    }

    /// Must not be called once all have finished.
    pub(crate) async fn next(&mut self) -> Result<Indexed, Failure> {
        let next = self.events.recv().await;
        if let Some(failure) = self.failure.get() {
            return Err(failure.clone());
        }
        let (index, event) = next.ok_or(Failure::Stopped)?;
        if matches!(event, Event::Finished(_)) {
            self.open[index] = None;
        }
        Ok((index, event))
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
