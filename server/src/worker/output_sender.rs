//! The scheduler's end of an output stream.

use std::sync::{Arc, OnceLock};

use terrace_scheduler::Event;
use tokio::sync::mpsc;
use tokio::sync::mpsc::error::TrySendError;

/// The most tokens that a stream may fall behind by, beyond what its socket holds.
pub(crate) const MAX_UNREAD_TOKENS: usize = 16_384;

/// An event, with the index of its request among those that were submitted together.
pub(super) type Indexed = (usize, Event);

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
pub(super) struct OutputSender {
    pub(super) events: mpsc::Sender<Indexed>,
    pub(super) failure: Arc<OnceLock<Failure>>,
}

impl OutputSender {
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
