//! The CPU backend: candle tensors, with our own threaded SIMD ops for linear layers, experts,
//! attention and gated delta nets. Each is tested against [`terrace_model::reference`].
//!
//! Every output is summed in one fixed order, whatever else is in the batch. A request therefore
//! gets the same bits alone, in a batch, in chunks or from the prefix cache, on any thread count.

mod activation;
mod arena;
mod attention;
mod backend;
mod cache;
mod custom_op;
mod delta_net;
mod experts;
mod linear;
mod norm;
mod ops;
mod probe;
mod simd;
mod threads;
mod tile;

pub use backend::{CpuBackend, CpuOptions};
pub use probe::CpuProbe;
pub use simd::Isa;

#[cfg(test)]
mod tests;
