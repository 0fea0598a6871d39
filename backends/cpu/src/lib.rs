//! The CPU backend of Terrace: candle with SIMD custom ops.
