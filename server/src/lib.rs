//! The OpenAI-compatible server, and the offline runs that share its engine.
//!
//! One thread drives the scheduler, one each backend, and one each link that blocks move over. They
//! deal only in token ids; parsing, templates and tokenizing happen on tokio's threads.

mod api;
mod bench;
mod chat;
mod engine;
mod eval;
mod frontend;
mod grammar;
mod kv_events;
mod measure;
mod metrics;
mod peer;
mod record;
mod schema;
mod text;
mod transfer;
mod worker;

pub use api::{ApiKeys, ApiOptions, MAX_BODY_BYTES, SamplingDefaults, Server};
pub use bench::{BenchPlan, BenchReport, bench};
pub use chat::{CallFormat, ReasoningFormat};
pub use engine::{BackendKind, ClusterOptions, Engine, EngineOptions, load_model};
pub use engine::{DraftModelOptions, SpeculativeConfig, SpeculativeMethod};
pub use eval::{EvalPlan, EvalReport, eval};
pub use grammar::GrammarTrial;
pub use kv_events::{KvEventSockets, KvEventsConfig};
pub use measure::{MeasureNames, measure};
pub use peer::{Connector, PeerOptions};
pub use record::Recording;
pub use text::{Tokenizer, TokenizerError};
pub use transfer::{Copied, Transfers};
