//! Reads `config.json`, and refuses by name what the engine cannot run.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::Rope;
use crate::rope::RopeConfig;

/// No real dimension is near this, and products of a few of them cannot overflow.
pub(crate) const MAX_DIMENSION: usize = 1 << 20;

/// A configuration that cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("{}: {cause}", path.display())]
pub struct ShapeError {
    pub(crate) path: PathBuf,
    pub(crate) cause: String,
}

/// The precision that a checkpoint declares.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dtype {
    /// `float32`
    F32,
    /// `float16`
    F16,
    /// `bfloat16`, also assumed when nothing is declared.
    Bf16,
}

/// A decoder-only transformer of the Llama family.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Shape {
    /// Transformer layers.
    pub layers: usize,
    /// Width of the residual stream.
    pub hidden: usize,
    /// Width inside the feed-forward block.
    pub intermediate: usize,
    /// Query heads.
    pub heads: usize,
    /// Key and value heads; each serves `heads / kv_heads` query heads.
    pub kv_heads: usize,
    /// Width of one head.
    pub head_dim: usize,
    /// Tokens in the vocabulary.
    pub vocab: usize,
    /// The longest sequence that the model was made for.
    pub max_context: usize,
    /// Added to the mean square in each norm.
    pub norm_eps: f32,
    /// Position embedding.
    pub rope: Rope,
    /// Whether the output head is the embedding table.
    pub tied_embeddings: bool,
    /// The declared precision of the weights.
    pub dtype: Dtype,
    /// Tokens that end an answer.
    pub eos_tokens: Vec<u32>,
}

impl Shape {
    /// Reads `config.json`, and the stop tokens of `generation_config.json` if there is one.
    pub fn from_folder(folder: &Path) -> Result<Self, ShapeError> {
        let mut shape = read(folder.join("config.json"), Self::from_json)?;
        let generation = folder.join("generation_config.json");
        if generation.exists() {
            let eos = read(generation, |json| eos_tokens(&parse(json)?, shape.vocab))?;
            shape.eos_tokens.extend(eos);
            shape.eos_tokens.sort_unstable();
            shape.eos_tokens.dedup();
        }
        Ok(shape)
    }

    /// Parses the text of a `config.json`.
    pub fn from_json(json: &str) -> Result<Self, String> {
        let config = parse(json)?;
        check_supported(&config)?;
        let dimension = |key: &str, default: Option<usize>| match field(&config, key)?.or(default) {
            Some(size @ 1..=MAX_DIMENSION) => Ok(size),
            Some(size) => Err(format!("`{key}` is {size}; it must be from 1 to {MAX_DIMENSION}")),
            None => Err(format!("`{key}` is missing")),
        };
        let hidden = dimension("hidden_size", None)?;
        let heads = dimension("num_attention_heads", None)?;
        let kv_heads = dimension("num_key_value_heads", Some(heads))?;
        let head_dim = dimension("head_dim", Some(hidden / heads))?;
        let vocab = dimension("vocab_size", None)?;
        if heads % kv_heads != 0 {
            return Err(format!("{heads} attention heads cannot share {kv_heads} key-value heads"));
        }
        if head_dim % 2 != 0 {
            return Err(format!("`head_dim` is {head_dim}; RoPE needs an even number"));
        }
        let rope: Option<RopeConfig> =
            field(&config, "rope_scaling")?.or(field(&config, "rope_parameters")?);
        let dtype: Option<String> = field(&config, "dtype")?.or(field(&config, "torch_dtype")?);
        Ok(Self {
            layers: dimension("num_hidden_layers", None)?,
            hidden,
            intermediate: dimension("intermediate_size", None)?,
            heads,
            kv_heads,
            head_dim,
            vocab,
            max_context: field::<u32>(&config, "max_position_embeddings")?.unwrap_or(2048) as usize,
            norm_eps: field(&config, "rms_norm_eps")?.unwrap_or(1e-6),
            rope: Rope::new(rope.unwrap_or_default(), field(&config, "rope_theta")?)?,
            tied_embeddings: field(&config, "tie_word_embeddings")?.unwrap_or(false),
            dtype: match dtype.as_deref() {
                Some("float32") => Dtype::F32,
                Some("float16") => Dtype::F16,
                Some("bfloat16") | None => Dtype::Bf16,
                Some(other) => return Err(format!("dtype `{other}` is not supported")),
            },
            eos_tokens: eos_tokens(&config, vocab)?,
        })
    }

    /// Width of all query heads together.
    pub fn q_width(&self) -> usize {
        self.heads * self.head_dim
    }

    /// Width of all key heads together, and of all value heads.
    pub fn kv_width(&self) -> usize {
        self.kv_heads * self.head_dim
    }

    /// Width of the queries, keys and values side by side.
    pub fn qkv_width(&self) -> usize {
        self.q_width() + 2 * self.kv_width()
    }

    /// The number of weights in all matrices.
    pub fn parameters(&self) -> u128 {
        let per_layer = (self.qkv_width() + self.q_width() + 3 * self.intermediate) as u128;
        let tables = if self.tied_embeddings { self.vocab } else { 2 * self.vocab };
        (per_layer * self.layers as u128 + tables as u128) * self.hidden as u128
    }
}

pub(crate) fn read<T>(
    path: PathBuf,
    parse: impl Fn(&str) -> Result<T, String>,
) -> Result<T, ShapeError> {
    let text = std::fs::read_to_string(&path).map_err(|error| error.to_string());
    text.and_then(|text| parse(&text)).map_err(|cause| ShapeError { path, cause })
}

pub(crate) fn parse(json: &str) -> Result<Value, String> {
    serde_json::from_str(json.trim_start_matches('\u{feff}'))
        .map_err(|error| format!("not valid JSON: {error}"))
}

/// A key's value; `null` counts as absent.
pub(crate) fn field<T: DeserializeOwned>(config: &Value, key: &str) -> Result<Option<T>, String> {
    Option::deserialize(&config[key]).map_err(|error| format!("`{key}`: {error}"))
}

fn eos_tokens(config: &Value, vocab: usize) -> Result<Vec<u32>, String> {
    let key = "eos_token_id";
    let mut tokens: Vec<u32> = match config[key] {
        Value::Array(_) => field(config, key)?.unwrap_or_default(),
        _ => field(config, key)?.into_iter().collect(),
    };
    // A configuration that was shrunk for a test often keeps an id that can never be drawn.
    tokens.retain(|&token| (token as usize) < vocab);
    Ok(tokens)
}

fn check_supported(config: &Value) -> Result<(), String> {
    let architecture = config["architectures"][0].as_str();
    match (config["model_type"].as_str(), architecture) {
        (Some("llama"), None | Some("LlamaForCausalLM")) | (None, Some("LlamaForCausalLM")) => {}
        (_, Some(name)) | (Some(name), None) => {
            return Err(format!("architecture `{name}` is not supported, only LlamaForCausalLM"));
        }
        (None, None) => return Err("neither `model_type` nor `architectures` is given".into()),
    }
    if let Some(quantization) = config.get("quantization_config").filter(|value| !value.is_null()) {
        let method = quantization["quant_method"].as_str().unwrap_or("an unnamed method");
        return Err(format!(
            "checkpoints quantized with {method} are not supported; load the original with --quant"
        ));
    }
    for key in ["attention_bias", "mlp_bias", "rope_interleaved"] {
        if field(config, key)? == Some(true) {
            return Err(format!("`{key}: true` is not supported"));
        }
    }
    match field::<String>(config, "hidden_act")?.as_deref() {
        None | Some("silu" | "swish") => Ok(()),
        Some(other) => Err(format!("activation `{other}` is not supported")),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn shape_with(changes: Value) -> Result<Shape, String> {
        let mut config = json!({
            "model_type": "llama", "hidden_size": 64, "intermediate_size": 96, "vocab_size": 100,
            "num_attention_heads": 4, "num_hidden_layers": 2,
        });
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        Shape::from_json(&config.to_string())
    }

    #[test]
    fn absent_keys_take_the_defaults_of_transformers() {
        let shape = shape_with(json!({"head_dim": null, "eos_token_id": [2, 7, 128_001]})).unwrap();
        assert_eq!((shape.kv_heads, shape.head_dim, shape.max_context), (4, 16, 2048));
        assert_eq!(shape.eos_tokens, [2, 7]);
        assert_eq!(shape.parameters(), 2 * (4 * 64 * 64 + 3 * 64 * 96) + 2 * 100 * 64);
    }

    #[test]
    fn both_spellings_of_the_rope_settings_agree() {
        let old = json!({"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 4}});
        let new =
            json!({"rope_parameters": {"rope_type": "linear", "factor": 4, "rope_theta": 5e5}});
        let rope = shape_with(old).unwrap().rope;
        assert_eq!(rope, shape_with(new).unwrap().rope);
        assert_eq!(rope.frequencies(16)[0], 0.25);
    }

    #[test]
    fn what_cannot_run_is_refused_by_name() {
        let cases = [
            (
                json!({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}),
                "GPT2LMHeadModel",
            ),
            (json!({"rope_scaling": {"rope_type": "yarn"}}), "yarn"),
            (json!({"rope_scaling": {"rope_type": "llama3", "factor": 8}}), "low_freq_factor"),
            (json!({"quantization_config": {"quant_method": "awq"}}), "awq"),
            (json!({"attention_bias": true}), "attention_bias"),
            (json!({"hidden_act": "gelu"}), "gelu"),
            (json!({"num_attention_heads": 0}), "num_attention_heads"),
            (json!({"num_key_value_heads": 3}), "3 key-value heads"),
            (json!({"hidden_size": "wide"}), "hidden_size"),
            (json!({"vocab_size": null}), "`vocab_size` is missing"),
        ];
        for (changes, name) in cases {
            let error = shape_with(changes).unwrap_err();
            assert!(error.contains(name), "{error}");
        }
    }
}
