//! What each family's file supplies.

use serde_json::Value;

use crate::config::Config;
use crate::{ModelSpec, TensorNames};

#[derive(Clone, Copy)]
pub(crate) struct Family {
    pub(crate) model_type: &'static str,
    /// What its configurations list in `architectures`.
    pub(crate) classes: &'static [&'static str],
    /// What `transformers` takes for a key that is absent, where that is not what it takes for Llama.
    pub(crate) defaults: fn() -> Value,
    pub(crate) spec: fn(&Config) -> Result<ModelSpec, String>,
    /// Each way in which its checkpoints name their tensors; none if it is only simulated.
    pub(crate) tensors: &'static [TensorNames],
    /// The [foreign keys](crate::foreign_keys) that its `spec` takes up.
    pub(crate) honours: &'static [&'static str],
}
