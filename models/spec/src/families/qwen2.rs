//! Qwen2 and Qwen2.5: a bias on queries, keys and values, and a window on the later layers.

use serde::Deserialize;
use serde_json::json;

use super::family::Family;
use crate::config::Config;
use crate::{Attention, Mixer, ModelSpec, TensorNames};

pub(super) const QWEN2: Family = Family {
    model_type: "qwen2",
    classes: &["Qwen2ForCausalLM"],
    defaults: || json!({"max_position_embeddings": 32_768, "sliding_window": 4096}),
    spec,
    tensors: &[TensorNames::LLAMA],
    honours: &[],
};

#[derive(Deserialize)]
#[serde(default)]
pub(super) struct Windows {
    use_sliding_window: bool,
    max_window_layers: usize,
}

impl Default for Windows {
    fn default() -> Self {
        Self { use_sliding_window: false, max_window_layers: 28 }
    }
}

impl Windows {
    pub(super) fn slides(&self, layer: usize) -> bool {
        self.use_sliding_window && layer >= self.max_window_layers
    }
}

fn spec(config: &Config) -> Result<ModelSpec, String> {
    let windows: Windows = config.read()?;
    let spec = config.spec(|layer| {
        let window = config.window(layer, windows.slides(layer))?;
        let attention = Attention { window, qkv_bias: true, ..config.attention()? };
        Ok((Mixer::Attention(attention), config.mlp()?))
    })?;
    Ok(ModelSpec { windows_in_full_group: true, ..spec })
}
