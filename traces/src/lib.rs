//! Request traces: when requests arrived, how long they were and which prefixes they shared.
//!
//! [`read`] turns the public formats and our own into a [`Trace`]; [`stats`] describes one without
//! holding it; [`synth`] makes one up; [`write`] and [`record`] save one. Text is kept only on
//! request, and never written.

mod arrivals;
pub mod catalog;
mod invalid;
mod limits;
pub mod read;
pub mod record;
mod replacement;
pub mod stats;
pub mod synth;
mod text;
mod trace;
mod transform;
pub mod write;

pub use arrivals::Arrivals;
pub use invalid::Invalid;
pub use limits::{MAX_BLOCKS, MAX_REQUESTS, MAX_SPAN, MAX_TOKENS};
pub use replacement::Replacement;
pub use text::{Text, TextPrompt};
pub use trace::{BlockId, Follows, Request, Trace};
pub use transform::Edits;
