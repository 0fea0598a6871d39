//! Every operation in plain candle tensors of `f32`, with a row for each token.
//!
//! The fast backends are tested against these, and the CPU runs one where it has no tuned kernel.

mod model;
mod operations;

pub use self::model::logits;
pub use self::operations::{
    add_bias, attention, dequantize, experts, linear, rms_norm, route, swiglu,
};
