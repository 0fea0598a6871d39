//! A request on its way to the scheduler's thread.

use std::time::Instant;

use terrace_scheduler::{Request, RequestId, RequestPart};
use tokio::sync::OwnedSemaphorePermit;

use super::mask_queue::MaskQueue;
use super::output_sender::OutputSender;
use crate::grammar::GrammarMatcher;

pub(super) struct Submission {
    pub(super) request: Request,
    pub(super) part: RequestPart,
    /// The id of the first of the requests that were submitted together, and its index among them.
    pub(super) first: RequestId,
    pub(super) index: usize,
    pub(super) arrived: Instant,
    pub(super) queued: Instant,
    pub(super) matcher: Option<(Box<GrammarMatcher>, MaskQueue)>,
    pub(super) sender: OutputSender,
    pub(super) permit: OwnedSemaphorePermit,
}
