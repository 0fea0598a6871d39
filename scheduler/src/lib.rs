//! Requests in, batches out.
//!
//! The [`Scheduler`] has no I/O, tensors, threads or clock. A driver tells it what happened
//! ([`add`](Scheduler::add), [`cancel`](Scheduler::cancel), [`complete`](Scheduler::complete)), asks
//! what to run ([`schedule`](Scheduler::schedule)) and passes the [`Event`]s on.

mod backend;
mod batch;
mod event;
mod limits;
mod request;
mod sampling;
mod scheduler;
mod sequence;

pub use backend::{Backend, BackendError, turn};
pub use batch::{Batch, Chunk, ChunkOutput, Draw, Input, Logprobs, Pick, Score};
pub use event::{Event, FinishReason};
pub use limits::{Limits, Refusal};
pub use request::{Content, Request, RequestId, Stopping};
pub use sampling::{MAX_TOP_LOGPROBS, Sampling, TokenMask};
pub use scheduler::{Scheduler, Stats};
pub use terrace_kvcache::TokenId;
