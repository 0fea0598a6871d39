//! Requests in; batches and transfers out.
//!
//! The [`Scheduler`] has no I/O, tensors, threads or clock. A driver tells it what happened, asks
//! what each rank should run, carries out its [`Command`]s and passes its [`Event`]s on.

mod backend;
mod batch;
mod config;
mod conversations;
mod event;
mod hints;
mod legs;
mod limits;
mod loss;
mod mask;
mod rank;
mod request;
mod routing;
mod sampling;
mod scheduler;
mod sequence;

pub use backend::{Backend, BackendError, LayerReport, turn};
pub use batch::{Batch, Chunk, ChunkOutput, Draw, Input, Logprobs, Pick, Score};
pub use config::{
    CPU_BATCHED_TOKENS, CPU_MAX_STEP, Config, Handoff, Prefetch, RankConfig, Role, Strategy,
};
pub use event::{Command, Event, FinishReason};
pub use hints::{Hint, HintId, HintRefusal};
pub use legs::Leg;
pub use limits::{Limits, Refusal};
pub use mask::TokenMask;
pub use rank::Stats;
pub use request::{Content, Request, RequestId, Stopping};
pub use routing::Routing;
pub use sampling::{MAX_TOP_LOGPROBS, Sampling};
pub use scheduler::Scheduler;
pub use terrace_kvcache::{RankId, TokenId};
