//! Reads an [`Architecture`] from `config.json`, and refuses by name what is not modelled.

use std::path::Path;

use serde_json::Value;

use crate::config::{MAX_DIMENSION, field, parse, read};
use crate::quantization::declared;
use crate::{
    Architecture, FeedForward, Formats, MODELOPT_CONFIG, Mixer, Scheme, ShapeError, WeightFormat,
};

/// Each `model_type` whose every layer is understood, and the class that implements it.
const MODELLED: [(&str, &str); 14] = [
    ("llama", "LlamaForCausalLM"),
    ("mistral", "MistralForCausalLM"),
    ("mixtral", "MixtralForCausalLM"),
    ("qwen2", "Qwen2ForCausalLM"),
    ("qwen3", "Qwen3ForCausalLM"),
    ("qwen3_moe", "Qwen3MoeForCausalLM"),
    ("qwen3_next", "Qwen3NextForCausalLM"),
    ("qwen3_5_text", "Qwen3_5ForCausalLM"),
    ("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM"),
    ("deepseek_v3", "DeepseekV3ForCausalLM"),
    ("kimi_k2", "DeepseekV3ForCausalLM"),
    ("glm4_moe", "Glm4MoeForCausalLM"),
    ("minimax_m2", "MiniMaxM2ForCausalLM"),
    ("gpt_oss", "GptOssForCausalLM"),
];
const MAX_LAYERS: usize = 4096;
/// What `transformers` takes `sliding_window` and `max_window_layers` to be when they are absent.
const WINDOW: usize = 4096;
const FULL_LAYERS: usize = 28;

impl Architecture {
    /// Reads `config.json`, and ModelOpt's `hf_quant_config.json` if there is one.
    pub fn from_folder(folder: &Path) -> Result<Self, ShapeError> {
        let mut model = read(folder.join("config.json"), Self::from_json)?;
        let quantization = folder.join(MODELOPT_CONFIG);
        if quantization.exists() {
            model.stored = read(quantization, |json| stored(&parse(json)?["quantization"]))?;
        }
        Ok(model)
    }

    /// Parses the text of a `config.json`. Of a model that also sees images, it takes the text part.
    pub fn from_json(json: &str) -> Result<Self, String> {
        Self::from_value(&parse(json)?)
    }

    pub(crate) fn from_value(outer: &Value) -> Result<Self, String> {
        let text = outer.get("text_config").filter(|text| text.is_object()).unwrap_or(outer);
        let config = Config { keys: text, kind: model_type(outer, text)? };
        let layers = config.size("num_hidden_layers")?;
        if layers > MAX_LAYERS {
            return Err(format!("`num_hidden_layers` is {layers}; the limit is {MAX_LAYERS}"));
        }
        let either = |key: &str| if text[key].is_null() { outer } else { text };
        let tied = "tie_word_embeddings";
        Ok(Self {
            hidden: config.size("hidden_size")?,
            vocab: config.size("vocab_size")?,
            max_context: field::<u32>(text, "max_position_embeddings")?.unwrap_or(2048) as usize,
            tied_embeddings: field(either(tied), tied)?.unwrap_or(false),
            mixers: tally((0..layers).map(|layer| config.mixer(layer)))?,
            feed_forwards: tally((0..layers).map(|layer| config.feed_forward(layer)))?,
            stored: stored(&either("quantization_config")["quantization_config"])?,
        })
    }
}

pub(crate) fn model_type(outer: &Value, text: &Value) -> Result<&'static str, String> {
    let (kind, class) = (text["model_type"].as_str(), text["architectures"][0].as_str());
    let known = MODELLED.iter().find(|(known_kind, known_class)| {
        kind.or(class).is_some()
            && kind.is_none_or(|kind| kind == *known_kind)
            && class.is_none_or(|class| class == *known_class)
    });
    let name = outer["architectures"][0].as_str().or(class).or(kind);
    match (known, name) {
        (Some((kind, _)), _) => Ok(kind),
        (None, Some(name)) => Err(format!(
            "architecture `{name}` (model type `{}`) is not modelled; these types are: {}",
            kind.unwrap_or("none"),
            MODELLED.map(|(kind, _)| kind).join(", ")
        )),
        (None, None) => Err("neither `model_type` nor `architectures` is given".into()),
    }
}

/// The sliding window of each layer of a dense model.
pub(crate) fn windows(
    keys: &Value,
    kind: &'static str,
    layers: usize,
) -> Result<Vec<Option<usize>>, String> {
    let config = Config { keys, kind };
    // Llama has no window, whatever its configuration holds.
    (0..layers).map(|layer| if kind == "llama" { Ok(None) } else { config.window(layer) }).collect()
}

/// Counts equal layers.
fn tally<T: PartialEq>(
    layers: impl Iterator<Item = Result<T, String>>,
) -> Result<Vec<(T, usize)>, String> {
    let mut kinds: Vec<(T, usize)> = Vec::new();
    for layer in layers {
        let layer = layer?;
        match kinds.iter_mut().find(|(kind, _)| *kind == layer) {
            Some((_, count)) => *count += 1,
            None => kinds.push((layer, 1)),
        }
    }
    Ok(kinds)
}

struct Config<'a> {
    keys: &'a Value,
    kind: &'static str,
}

impl Config<'_> {
    /// The first of `keys` that is given and not zero.
    fn optional(&self, keys: &[&str]) -> Result<Option<usize>, String> {
        for key in keys {
            match field::<usize>(self.keys, key)? {
                None | Some(0) => {}
                Some(size @ ..=MAX_DIMENSION) => return Ok(Some(size)),
                Some(size) => {
                    return Err(format!("`{key}` is {size}; the limit is {MAX_DIMENSION}"));
                }
            }
        }
        Ok(None)
    }

    fn size(&self, key: &str) -> Result<usize, String> {
        self.optional(&[key])?.ok_or_else(|| format!("`{key}` is missing or zero"))
    }

    fn is_hybrid(&self) -> bool {
        self.kind.starts_with("qwen3_5") || self.kind == "qwen3_next"
    }

    fn layer_type(&self, layer: usize) -> Result<&str, String> {
        if let Some(types) = self.keys["layer_types"].as_array() {
            let named = types.get(layer).and_then(Value::as_str);
            return named.ok_or_else(|| format!("`layer_types` has no name for layer {layer}"));
        }
        if self.is_hybrid() {
            let interval = self.optional(&["full_attention_interval"])?.unwrap_or(4);
            let full = (layer + 1).is_multiple_of(interval);
            return Ok(if full { "full_attention" } else { "linear_attention" });
        }
        let slides = match self.kind {
            "gpt_oss" => layer.is_multiple_of(2),
            "mistral" => self.keys.get("sliding_window") != Some(&Value::Null),
            "mixtral" => !self.keys["sliding_window"].is_null(),
            _ => {
                field(self.keys, "use_sliding_window")? == Some(true)
                    && self.keys.get("sliding_window") != Some(&Value::Null)
                    && layer >= field(self.keys, "max_window_layers")?.unwrap_or(FULL_LAYERS)
            }
        };
        Ok(if slides { "sliding_attention" } else { "full_attention" })
    }

    fn window(&self, layer: usize) -> Result<Option<usize>, String> {
        match self.layer_type(layer)? {
            "full_attention" => Ok(None),
            "sliding_attention" if self.keys.get("sliding_window").is_none() => Ok(Some(WINDOW)),
            "sliding_attention" => self.size("sliding_window").map(Some),
            other => Err(format!("layers of type `{other}` are not supported")),
        }
    }

    fn mixer(&self, layer: usize) -> Result<Mixer, String> {
        if self.keys.get("index_topk").is_some() {
            return Err("sparse attention (`index_topk`) is not modelled".into());
        }
        let heads = self.size("num_attention_heads")?;
        let window = match self.layer_type(layer)? {
            "full_attention" if matches!(self.kind, "deepseek_v3" | "kimi_k2") => {
                return Ok(Mixer::Latent {
                    heads,
                    q_rank: self.optional(&["q_lora_rank"])?,
                    kv_rank: self.size("kv_lora_rank")?,
                    nope_dim: self.size("qk_nope_head_dim")?,
                    rope_dim: self.size("qk_rope_head_dim")?,
                    value_dim: self.size("v_head_dim")?,
                });
            }
            "linear_attention" if self.is_hybrid() => {
                return Ok(Mixer::Linear {
                    key_heads: self.size("linear_num_key_heads")?,
                    value_heads: self.size("linear_num_value_heads")?,
                    key_dim: self.size("linear_key_head_dim")?,
                    value_dim: self.size("linear_value_head_dim")?,
                });
            }
            _ => self.window(layer)?,
        };
        let kv_heads = self.optional(&["num_key_value_heads"])?.unwrap_or(heads);
        if heads % kv_heads != 0 {
            return Err(format!("{heads} attention heads cannot share {kv_heads} key-value heads"));
        }
        let head_dim = self.optional(&["head_dim"])?.unwrap_or(self.size("hidden_size")? / heads);
        if head_dim == 0 {
            return Err(format!("`hidden_size` is too small for {heads} attention heads"));
        }
        let gated = field(self.keys, "attn_output_gate")?.unwrap_or(self.is_hybrid());
        Ok(Mixer::Grouped { heads, kv_heads, head_dim, window, gated })
    }

    fn feed_forward(&self, layer: usize) -> Result<FeedForward, String> {
        let experts = self.optional(&["n_routed_experts", "num_experts", "num_local_experts"])?;
        let every = |key| Ok::<_, String>(self.optional(&[key])?.unwrap_or(1));
        let dense_layers: Vec<usize> = field(self.keys, "mlp_only_layers")?.unwrap_or_default();
        let routed = layer >= self.optional(&["first_k_dense_replace"])?.unwrap_or(0)
            && layer.is_multiple_of(every("moe_layer_freq")?)
            && (layer + 1).is_multiple_of(every("decoder_sparse_step")?)
            && !dense_layers.contains(&layer);
        let Some(experts) = experts.filter(|_| routed) else {
            return Ok(FeedForward::Dense { inner: self.size("intermediate_size")? });
        };
        let active = self.size("num_experts_per_tok")?;
        if active > experts {
            return Err(format!("a token cannot go to {active} of {experts} experts"));
        }
        let inner = match self.optional(&["moe_intermediate_size"])? {
            Some(inner) => inner,
            None => self.size("intermediate_size")?,
        };
        let shared = ["shared_expert_intermediate_size", "shared_intermediate_size"];
        let shared_experts = self.optional(&["n_shared_experts"])?.unwrap_or(0);
        let shared_inner = self.optional(&shared)?.unwrap_or(shared_experts * inner);
        Ok(FeedForward::Experts { experts, active, inner, shared_inner })
    }
}

/// The formats that a checkpoint's description of its quantization stands for.
fn stored(quantization: &Value) -> Result<Formats, String> {
    if quantization.is_null() {
        return Ok(Formats::all(WeightFormat::Bf16));
    }
    let name = ["quant_algo", "quant_method"].iter().find_map(|key| quantization[key].as_str());
    let name = name.unwrap_or("an unnamed method").to_lowercase();
    let group = quantization["config_groups"].as_object().and_then(|all| all.values().next());
    let bits = group.map_or(&quantization["bits"], |group| &group["weights"]["num_bits"]);
    let format = match (name.as_str(), quantization["format"].as_str(), bits.as_u64()) {
        ("fp8" | "fbgemm_fp8", ..) | (_, Some("float-quantized"), _) => WeightFormat::Fp8,
        ("nvfp4", ..) | (_, Some("nvfp4-pack-quantized"), _) => WeightFormat::Nvfp4,
        ("mxfp4", ..) | (_, Some("mxfp4-pack-quantized"), _) => WeightFormat::Mxfp4,
        ("awq" | "gptq", _, Some(4)) | (_, Some("pack-quantized"), Some(4)) => WeightFormat::Int4,
        // A mix of formats is timed as the one that most of its matrices have.
        _ => match declared(quantization) {
            Ok(Some(Scheme::Fp8 | Scheme::Fp8Blocks)) => WeightFormat::Fp8,
            Ok(Some(Scheme::Nvfp4)) => WeightFormat::Nvfp4,
            Ok(Some(Scheme::Mxfp4)) => WeightFormat::Mxfp4,
            _ => return Err(format!("checkpoints quantized with `{name}` are not modelled")),
        },
    };
    let lists = ["ignore", "exclude_modules", "modules_to_not_convert"];
    let kept = lists.iter().filter_map(|key| quantization[key].as_array()).flatten();
    let keeps_attention = kept
        .filter_map(Value::as_str)
        .any(|name| name.contains("self_attn") && !name.contains("norm") && !name.contains("mtp"));
    let attention = if keeps_attention { WeightFormat::Bf16 } else { format };
    Ok(Formats { attention, feed_forward: format })
}
