//! Reads `config.json`, and refuses by name what the engine cannot run.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::quantization::declared;
use crate::rope::RopeConfig;
use crate::{MODELOPT_CONFIG, Rope, Scheme, families};

/// The `model_type` of each family that the engine runs.
const RUNNABLE: [&str; 4] = ["llama", "mistral", "qwen2", "qwen3"];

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

/// A dense decoder-only transformer: Llama, Mistral, Qwen2 or Qwen3.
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
    /// Whether queries, keys and values have a bias.
    pub qkv_bias: bool,
    /// Whether each query head and key head has an RMS norm.
    pub qk_norm: bool,
    /// For each layer, the most keys that a token sees, its own included.
    pub windows: Vec<Option<usize>>,
    /// Whether the output head is the embedding table.
    pub tied_embeddings: bool,
    /// The declared precision of the weights.
    pub dtype: Dtype,
    /// How most of the layers' matrices are quantized, if any are.
    pub quantized: Option<Scheme>,
    /// Tokens that end an answer.
    pub eos_tokens: Vec<u32>,
}

impl Shape {
    /// Reads `config.json`; and if they are there, ModelOpt's `hf_quant_config.json` and the stop
    /// tokens of `generation_config.json`.
    pub fn from_folder(folder: &Path) -> Result<Self, ShapeError> {
        let mut shape = read(folder.join("config.json"), Self::from_json)?;
        let modelopt = folder.join(MODELOPT_CONFIG);
        if modelopt.exists() {
            shape.quantized = read(modelopt, |json| declared(&parse(json)?["quantization"]))?;
        }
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
        let family = family(&config)?;
        check_supported(&config)?;
        let dimension = |key: &str, default: Option<usize>| match field(&config, key)?.or(default) {
            Some(size @ 1..=MAX_DIMENSION) => Ok(size),
            Some(size) => Err(format!("`{key}` is {size}; it must be from 1 to {MAX_DIMENSION}")),
            None => Err(format!("`{key}` is missing")),
        };
        let hidden = dimension("hidden_size", None)?;
        let heads = dimension("num_attention_heads", None)?;
        let kv_heads = dimension("num_key_value_heads", Some(heads))?;
        let head_dim =
            dimension("head_dim", Some(if family == "qwen3" { 128 } else { hidden / heads }))?;
        let layers = dimension("num_hidden_layers", None)?;
        let context = match family {
            "llama" => 2048,
            "mistral" => 131_072,
            _ => 32_768,
        };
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
            layers,
            hidden,
            intermediate: dimension("intermediate_size", None)?,
            heads,
            kv_heads,
            head_dim,
            vocab,
            max_context: field::<u32>(&config, "max_position_embeddings")?.unwrap_or(context)
                as usize,
            norm_eps: field(&config, "rms_norm_eps")?.unwrap_or(1e-6),
            rope: Rope::new(rope.unwrap_or_default(), field(&config, "rope_theta")?)?,
            qkv_bias: family == "qwen2",
            qk_norm: family == "qwen3",
            windows: families::windows(&config, family, layers)?,
            quantized: declared(quantization(&config))?,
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

/// Every key of the `config.json` in `folder`, in its order.
pub fn raw_config(folder: &Path) -> Result<Map<String, Value>, ShapeError> {
    read(folder.join("config.json"), |json| {
        Map::deserialize(parse(json)?).map_err(|e| e.to_string())
    })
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

fn family(config: &Value) -> Result<&'static str, String> {
    let name = config["architectures"][0].as_str().or(config["model_type"].as_str());
    let name = name.ok_or("neither `model_type` nor `architectures` is given")?;
    let family = families::model_type(config, config).ok().filter(|kind| RUNNABLE.contains(kind));
    family.ok_or_else(|| {
        format!(
            "architecture `{name}` (model type `{}`) is not supported; these types are: {}",
            config["model_type"].as_str().unwrap_or("none"),
            RUNNABLE.join(", ")
        )
    })
}

/// Early versions of compressed-tensors wrote `compression_config`.
fn quantization(config: &Value) -> &Value {
    let current = &config["quantization_config"];
    if current.is_null() { &config["compression_config"] } else { current }
}

fn check_supported(config: &Value) -> Result<(), String> {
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
    fn each_family_has_its_own_attention() {
        let attention = |changes| {
            let shape = shape_with(changes).unwrap();
            (shape.qkv_bias, shape.qk_norm, shape.head_dim, shape.windows)
        };
        let (none, all) = (vec![None; 2], vec![Some(4096); 2]);
        assert_eq!(attention(json!({"sliding_window": 8})), (false, false, 16, none.clone()));
        assert_eq!(attention(json!({"model_type": "mistral"})), (false, false, 16, all));
        assert_eq!(attention(json!({"model_type": "mistral", "sliding_window": null})).3, none);
        assert_eq!(attention(json!({"model_type": "qwen3"})), (false, true, 128, none.clone()));
        let mut qwen2 = json!({"model_type": "qwen2", "sliding_window": 8, "max_window_layers": 1});
        assert_eq!(attention(qwen2.clone()), (true, false, 16, none));
        qwen2["use_sliding_window"] = true.into();
        assert_eq!(attention(qwen2).3, [None, Some(8)]);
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
            (json!({"model_type": "qwen3_moe"}), "qwen3_moe"),
            (json!({"model_type": "mistral", "sliding_window": 0}), "sliding_window"),
            (json!({"model_type": "qwen3", "layer_types": ["chunked_attention"]}), "chunked"),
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
