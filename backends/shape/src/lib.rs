//! The shape of a model, read from its `config.json`.

mod config;
mod files;
mod rope;

pub use config::{Dtype, Shape, ShapeError};
pub use files::{SINGLE_WEIGHTS, WEIGHTS_INDEX, weight_files};
pub use rope::Rope;
