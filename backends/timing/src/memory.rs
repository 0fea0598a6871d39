//! What a model takes of each device's memory, and what is left for the KV cache.

use terrace_kvcache::Bytes;
use terrace_spec::{CacheLayout, Formats, Mlp, ModelSpec, Moe};

use crate::profile::Precision;
use crate::{ParallelLayout, Profile, TimingError};

/// How keys and values are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KvFormat {
    /// In 16 bits.
    Bf16,
    /// In 8 bits.
    Fp8,
}

impl KvFormat {
    /// The bytes of one number.
    pub fn bytes(self) -> f64 {
        match self {
            Self::Bf16 => 2.0,
            Self::Fp8 => 1.0,
        }
    }

    /// The arithmetic of attention over such a cache.
    pub fn precision(self) -> Precision {
        match self {
            Self::Bf16 => Precision::Bf16,
            Self::Fp8 => Precision::Fp8,
        }
    }
}

/// The bytes that a model takes on one device.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Footprint {
    /// Its weights.
    pub weights: f64,
    /// The activations of one token of a step.
    pub activations_per_token: f64,
    /// What the cache grows by with each token of a long context.
    pub kv_per_token: f64,
}

impl Footprint {
    /// The footprint of `model` on each device of a worker.
    pub fn new(model: &ModelSpec, formats: Formats, kv: KvFormat, layout: ParallelLayout) -> Self {
        let (hidden, tp) = (model.hidden as f64, layout.tp);
        let tables = if model.tied_embeddings { 1.0 } else { 2.0 };
        let mut weights = tables * 2.0 * hidden * model.vocab.div_ceil(tp) as f64;
        // Per-layer inputs have a table, and three matrices for each layer.
        let per_layer = 3 * model.layers.len() * model.per_layer_input * model.hidden;
        weights += 2.0 * (model.per_layer_table().div_ceil(tp) + per_layer) as f64;
        let mut widest = (model.layers.len() * model.per_layer_input) as f64;
        for (mixer, layers) in model.mixers() {
            let layers = layers as f64;
            for (n, k) in mixer.matrices(model.hidden, tp) {
                weights += layers * n as f64 * k as f64 * formats.attention.bytes();
                widest = widest.max(n as f64);
            }
        }
        for (mlp, layers) in model.mlps() {
            let (stored, used, router) = match mlp {
                Mlp::Dense { intermediate: inner, .. } => {
                    (inner.div_ceil(tp), inner.div_ceil(tp), 0)
                }
                Mlp::Moe(Moe {
                    experts, top_k, intermediate: inner, shared_intermediate, ..
                }) => {
                    let shared = shared_intermediate.div_ceil(tp);
                    let routed = experts.div_ceil(layout.ep) * inner.div_ceil(layout.expert_tp());
                    (routed + shared, top_k * (inner + model.hidden) / tp + shared, experts)
                }
            };
            let row = 3.0 * stored as f64 * formats.feed_forward.bytes() + 2.0 * router as f64;
            weights += layers as f64 * hidden * row;
            widest = widest.max(3.0 * used as f64);
        }
        let activations_per_token = 2.0 * (4.0 * hidden + widest);
        let kv_per_token = CacheLayout::new(model, 1, kv.bytes() as usize, tp).block_bytes as f64;
        Self { weights, activations_per_token, kv_per_token }
    }

    /// The bytes of a device that are left for the cache, if this `share` of its
    /// memory may be used and steps have up to `step_tokens`.
    pub fn room(
        &self,
        profile: &Profile,
        share: f64,
        step_tokens: usize,
    ) -> Result<f64, TimingError> {
        let memory = profile.chip.hbm_gb.giga() / profile.devices_per_chip() as f64;
        let usable = memory * share;
        let activations = self.activations_per_token * step_tokens as f64;
        if self.weights + activations < usable {
            return Ok(usable - self.weights - activations);
        }
        let [weights, activations, usable, memory] =
            [self.weights, activations, usable, memory].map(|bytes| Bytes(bytes as u64));
        Err(TimingError(format!(
            "the model does not fit: each device needs {weights} for weights and {activations} for \
             activations, but a device of {} can use {usable} of its {memory} of memory; raise \
             --tp or --dp, or lower the precision with --quant",
            profile.name
        )))
    }
}
