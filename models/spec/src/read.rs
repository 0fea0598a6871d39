//! Reads a [`ModelSpec`] from a model's configuration files.

use std::path::Path;

use serde_json::Value;

use crate::config::Config;
use crate::files::{field, parse, read_json};
use crate::quantization::{declared, stored};
use crate::{MODELOPT_CONFIG, ModelSpec, Purpose, SpecError, families, foreign_keys};

impl ModelSpec {
    /// Reads `config.json`; and if they are there, ModelOpt's `hf_quant_config.json` and the stop
    /// tokens of `generation_config.json`.
    pub fn from_folder(folder: &Path, purpose: Purpose) -> Result<Self, SpecError> {
        let mut spec = read_json(folder.join("config.json"), |c| Self::from_value(&c, purpose))?;
        let modelopt = folder.join(MODELOPT_CONFIG);
        if modelopt.exists() {
            read_json(modelopt, |config| spec.set_quantization(&config["quantization"], purpose))?;
        }
        let generation = folder.join("generation_config.json");
        if purpose == Purpose::Serve && generation.exists() {
            read_json(generation, |config| spec.add_eos_tokens(&config))?;
        }
        Ok(spec)
    }

    /// Parses the text of a `config.json`.
    pub fn from_json(json: &str, purpose: Purpose) -> Result<Self, String> {
        Self::from_value(&parse(json)?, purpose)
    }

    /// Of a model that also sees images, this is the text part.
    pub(crate) fn from_value(outer: &Value, purpose: Purpose) -> Result<Self, String> {
        let mut text = match &outer["text_config"] {
            text @ Value::Object(_) => text.clone(),
            _ => outer.clone(),
        };
        let family = families::find(outer, &text, purpose)?;
        for key in ["tie_word_embeddings", "quantization_config"] {
            // `transformers` ties the head by the outer key, whatever the text part says.
            if text[key].is_null() || outer[key] == true {
                text[key] = outer[key].clone();
            }
        }
        let config = Config::new(&text, (family.defaults)(), purpose)?;
        let mut spec = Self { tensors: family.tensors, ..(family.spec)(&config)? };
        foreign_keys::check_layers(&config, &spec, purpose)?;
        // Early versions of compressed-tensors wrote `compression_config`.
        let quantization = config.keys.get("quantization_config");
        spec.set_quantization(quantization.unwrap_or(&text["compression_config"]), purpose)?;
        if purpose == Purpose::Serve {
            foreign_keys::check_arithmetic(&config, &spec, family.honours)?;
            spec.add_eos_tokens(outer)?;
            spec.add_eos_tokens(&text)?;
        }
        Ok(spec)
    }

    fn set_quantization(&mut self, config: &Value, purpose: Purpose) -> Result<(), String> {
        self.quantized = match declared(config) {
            Err(cause) if purpose == Purpose::Serve => return Err(cause),
            scheme => scheme.unwrap_or(None),
        };
        self.stored = stored(config)?;
        Ok(())
    }

    fn add_eos_tokens(&mut self, config: &Value) -> Result<(), String> {
        let key = "eos_token_id";
        let tokens: Vec<u32> = match config[key] {
            Value::Array(_) => field(config, key)?.unwrap_or_default(),
            _ => field(config, key)?.into_iter().collect(),
        };
        // A configuration that was shrunk for a test often keeps an id that can never be sampled.
        self.eos_tokens.extend(tokens.into_iter().filter(|&token| (token as usize) < self.vocab));
        self.eos_tokens.sort_unstable();
        self.eos_tokens.dedup();
        Ok(())
    }
}
