//! The OpenAI-compatible server, and the offline runs that share its engine.
//!
//! One worker thread drives the scheduler and the backend, and deals only in token ids. Parsing,
//! templates, tokenizing and detokenizing happen on tokio's threads.

mod api;
mod bench;
mod engine;
mod eval;
mod metrics;
mod record;
mod text;
mod worker;

pub use api::{MAX_BODY_BYTES, Server};
pub use bench::{BenchPlan, BenchReport, bench};
pub use engine::{BackendKind, Engine, EngineOptions, load_model};
pub use eval::{EvalPlan, EvalReport, eval};
pub use record::Recording;
pub use text::{Tokenizer, TokenizerError};
