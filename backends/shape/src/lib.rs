//! The shape of a model, read from its `config.json`.

mod architecture;
mod catalog;
mod config;
mod families;
mod files;
mod quantization;
mod rope;

pub use architecture::{Architecture, FeedForward, Formats, Mixer, WeightFormat};
pub use config::{Dtype, Shape, ShapeError, raw_config};
pub use files::{SINGLE_WEIGHTS, WEIGHTS_INDEX, weight_files};
pub use quantization::{MODELOPT_CONFIG, Scheme};
pub use rope::Rope;
