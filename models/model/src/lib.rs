//! What the real backends share: checkpoints, weight formats, the decoder and the sampler.

mod calibrate;
mod checkpoint;
mod decoder;
mod digest;
mod dummy;
mod eval;
mod exp;
mod export;
mod interleaved;
mod kv_scales;
mod layer;
mod layouts;
mod loader;
mod matrix;
pub mod minifloat;
mod model;
mod modules;
mod ops;
mod quantize;
pub mod reference;
pub mod sampler;
mod unread;
mod vectors;
mod wanted;
mod weight_stats;
mod weights;

pub use calibrate::{CALIBRATION_WINDOW, Calibration, Probe, Stream};
pub use decoder::{Decoder, LastMlp, is_reported};
pub use eval::{Quality, evaluate};
pub use exp::exp;
pub use export::{Entry, Record, Rounded, Source, Staging};
pub use matrix::{FP8_BLOCK, Format, MXFP4_BLOCK, Matrix, NVFP4_BLOCK};
pub use model::{Capacity, KvDtype, Model, ModelInfo};
pub use modules::Projection;
pub use ops::{
    AttentionParams, DeltaNetParams, FP8_INPUT_TOKENS, MlpBuffers, MlpWeights, MoeWeights, Norm,
    Ops, PerLayerEmbedding, PerLayerWeights,
};
pub use terrace_scheduler::BackendError;
pub use wanted::{Want, Wanted, assemble, wanted};
pub use weight_stats::WeightStats;
pub use weights::{LoadFormat, Quant, Weights};

/// The result of anything that loads or runs a model.
pub type Result<T> = std::result::Result<T, BackendError>;
