//! The way from the scheduler's thread back to the handler of one HTTP request.

use std::sync::{Arc, OnceLock};

use terrace_scheduler::{Event, RequestId};
use tokio::sync::{Semaphore, mpsc};

use super::core::{Core, Message};
use super::output_sender::{Failure, Indexed, MAX_UNREAD_TOKENS, OutputSender};

/// The events of requests that were submitted together. Dropping it cancels those still running.
pub(crate) struct OutputStream {
    core: Core,
    events: mpsc::Receiver<Indexed>,
    failure: Arc<OnceLock<Failure>>,
    open: Vec<Option<RequestId>>,
}

impl OutputStream {
    /// Only a stream needs a bound: any other answer is read by the server itself.
    pub(super) fn new(core: Core, ids: &[RequestId], streamed: bool) -> (Self, OutputSender) {
        let room =
            if streamed { MAX_UNREAD_TOKENS + 2 * ids.len() } else { Semaphore::MAX_PERMITS };
        let ((sender, events), failure) = (mpsc::channel(room), Arc::<OnceLock<_>>::default());
        let output_sender = OutputSender { events: sender, failure: failure.clone() };
        (
            Self { core, events, failure, open: ids.iter().copied().map(Some).collect() },
            output_sender,
        )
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

impl Drop for OutputStream {
    fn drop(&mut self) {
        (0..self.open.len()).for_each(|index| self.cancel(index, false));
    }
}
