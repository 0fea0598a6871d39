//! What the real backends share: checkpoints, weight formats, the transformer and the sampler.

mod calibrate;
mod checkpoint;
mod dummy;
mod eval;
mod exp;
mod export;
mod layouts;
mod loader;
mod matrix;
pub mod minifloat;
mod model;
mod ops;
mod quantize;
mod roles;
pub mod sampler;
mod transformer;
mod wanted;
mod weights;

pub use calibrate::{CALIBRATION_WINDOW, Calibration, Probe};
pub use eval::{Quality, evaluate};
pub use exp::exp;
pub use export::{Entry, Record, Rounded, Source, Staging};
pub use loader::WeightStats;
pub use matrix::{FP8_BLOCK, Format, MXFP4_BLOCK, Matrix, NVFP4_BLOCK};
pub use model::{Capacity, KvDtype, Model, ModelInfo};
pub use ops::{FP8_INPUT_TOKENS, FeedForward, Heads, Ops};
pub use roles::Product;
pub use terrace_scheduler::BackendError;
pub use transformer::{Transformer, is_reported};
pub use wanted::{Want, Wanted, assemble, wanted};
pub use weights::{LoadFormat, Quant, Weights};

/// The result of anything that loads or runs a model.
pub type Result<T> = std::result::Result<T, BackendError>;
