//! Describes a model, so that a measured profile is used only for the model that was timed.

use terrace_spec::{Formats, ModelSpec};

use crate::profile::Subject;
use crate::{Footprint, KvFormat, ParallelLayout};

impl Subject {
    /// Describes `model` in these formats.
    pub fn new(model: &ModelSpec, formats: Formats, kv: KvFormat) -> Self {
        let whole = ParallelLayout::new(model, 1, 1, None).expect("one device takes any model");
        Self {
            layers: model.layers.len(),
            hidden: model.hidden,
            vocab: model.vocab,
            million_parameters: (model.parameters() / 1e6) as u64,
            weights: formats.feed_forward.name().into(),
            kv_bytes_per_token: Footprint::new(model, formats, kv, whole).kv_per_token as u64,
        }
    }
}
