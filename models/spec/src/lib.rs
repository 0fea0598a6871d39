//! One description of a model, read from its `config.json`, for kernels, cache and simulator.

mod cache_layout;
mod catalog;
mod config;
mod families;
mod files;
mod foreign_keys;
mod layer;
mod quantization;
mod read;
mod rope;
mod spec;
mod tensors;
mod weight_format;

pub use cache_layout::{CacheLayout, LayerCache};
pub use config::Purpose;
pub use files::{SINGLE_WEIGHTS, SpecError, WEIGHTS_INDEX, raw_config, weight_files};
pub use layer::{Activation, Attention, GatedDeltaNet, Heads, LayerSpec, Mixer, Mlp, Moe, QkvRow};
pub use quantization::MODELOPT_CONFIG;
pub use rope::Rope;
pub use spec::ModelSpec;
pub use tensors::{MlpNames, TensorNames};
pub use weight_format::{Formats, Scheme, WeightFormat};
