//! KV blocks, their names and the prefix cache.
//!
//! This crate only keeps the books: it has no tensors, threads or clock, and the same calls in the
//! same order give the same answers.

mod name;
mod pool;
mod size;

pub use name::{BlockName, Namer, Namespace, TokenId};
pub use pool::{BlockId, BlockPool, Occupancy};
pub use size::{Bytes, Size, SizeError};
