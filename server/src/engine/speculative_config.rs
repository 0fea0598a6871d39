//! vLLM's `--speculative-config`.

use std::str::FromStr;

use serde::Deserialize;
use terrace_model::Quant;
use terrace_scheduler::{MAX_DRAFT_TOKENS, MAX_NGRAM};

/// The n-grams that are looked up unless a length is given. vLLM takes only those of 5 tokens, but
/// here a short match is drafted from only if such matches have been holding.
const NGRAMS: (usize, usize) = (2, 16);

/// How a server speculates.
#[derive(Clone, Debug, PartialEq)]
pub struct SpeculativeConfig {
    /// Where drafts come from.
    pub method: SpeculativeMethod,
    /// The most tokens in one.
    pub num_speculative_tokens: usize,
    /// As in [`Speculation`](terrace_scheduler::Speculation).
    pub fixed_length: bool,
}

/// Where drafts come from.
#[derive(Clone, Debug, PartialEq)]
pub enum SpeculativeMethod {
    /// The request's own text, after a match of at least and at most this many tokens.
    Ngram(usize, usize),
    /// A smaller model.
    DraftModel(DraftModelOptions),
}

/// A draft model.
#[derive(Clone, Debug, PartialEq)]
pub struct DraftModelOptions {
    /// Its name, which must be that of a folder by the time that an engine loads it.
    pub model: String,
    /// Its branch, tag or commit on the hub.
    pub revision: Option<String>,
    /// The format to give its weights.
    pub quant: Option<Quant>,
    /// The longest sequence to draft to.
    pub max_model_len: Option<usize>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Keys {
    method: Option<String>,
    num_speculative_tokens: Option<usize>,
    fixed_length: Option<bool>,
    prompt_lookup_min: Option<usize>,
    prompt_lookup_max: Option<usize>,
    model: Option<String>,
    revision: Option<String>,
    quantization: Option<String>,
    max_model_len: Option<usize>,
    draft_tensor_parallel_size: Option<usize>,
}

impl FromStr for SpeculativeConfig {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let object: serde_json::Map<_, _> = serde_json::from_str(text).map_err(|error| {
            format!(
                r#"expected JSON such as {{"method":"ngram","num_speculative_tokens":6}}: {error}"#
            )
        })?;
        let keys: Keys = serde_path_to_error::deserialize(serde_json::Value::Object(object))
            .map_err(|error| error.to_string())?;
        let is_ngram = |name: &str| matches!(name, "ngram" | "[ngram]" | "ngram_gpu");
        let model = keys.model.as_deref().filter(|model| !is_ngram(model));
        let method = match (keys.method.as_deref().or(keys.model.as_deref()), model) {
            (Some(method), None) if is_ngram(method) => keys.ngram()?,
            (Some(method), Some(_)) if is_ngram(method) => {
                return Err("the method ngram takes no `model`".into());
            }
            (Some(method), _) if keys.method.is_some() && method != "draft_model" => {
                return Err(format!(
                    "the method `{method}` is not served; take ngram or draft_model"
                ));
            }
            (_, Some(model)) => keys.draft_model(model)?,
            (Some(_), None) => return Err("the method draft_model needs a `model`".into()),
            (None, None) => return Err(r#"give "method":"ngram", or a draft `model`"#.into()),
        };
        let num_speculative_tokens = keys
            .num_speculative_tokens
            .filter(|tokens| (1..=MAX_DRAFT_TOKENS).contains(tokens))
            .ok_or(format!("give `num_speculative_tokens`, from 1 to {MAX_DRAFT_TOKENS}"))?;
        if keys.draft_tensor_parallel_size.is_some_and(|size| size != 1) {
            return Err("`draft_tensor_parallel_size` must be 1, as a worker has one device".into());
        }
        Ok(Self { method, num_speculative_tokens, fixed_length: keys.fixed_length == Some(true) })
    }
}

impl Keys {
    fn ngram(&self) -> Result<SpeculativeMethod, String> {
        if self.revision.is_some() || self.quantization.is_some() || self.max_model_len.is_some() {
            return Err("`revision`, `quantization` and `max_model_len` are a draft model's".into());
        }
        // As in vLLM, one of them stands for both.
        let (min, max) = (self.prompt_lookup_min, self.prompt_lookup_max);
        match min.or(max).zip(max.or(min)).unwrap_or(NGRAMS) {
            (min, max) if 1 <= min && min <= max && max <= MAX_NGRAM => {
                Ok(SpeculativeMethod::Ngram(min, max))
            }
            _ => {
                Err(format!("expected 1 <= prompt_lookup_min <= prompt_lookup_max <= {MAX_NGRAM}"))
            }
        }
    }

    fn draft_model(&self, model: &str) -> Result<SpeculativeMethod, String> {
        if self.prompt_lookup_min.or(self.prompt_lookup_max).is_some() {
            return Err(
                "`prompt_lookup_min` and `prompt_lookup_max` are for the method ngram".into()
            );
        }
        if self.max_model_len.is_some_and(|len| len < 2) {
            return Err("`max_model_len` must be at least 2".into());
        }
        let quant = self.quantization.as_deref().map(str::parse).transpose();
        Ok(SpeculativeMethod::DraftModel(DraftModelOptions {
            model: model.into(),
            revision: self.revision.clone(),
            quant: quant.map_err(|expected| format!("quantization: {expected}"))?,
            max_model_len: self.max_model_len,
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(keys: &str) -> Result<SpeculativeMethod, String> {
        let config = format!(r#"{{"num_speculative_tokens":3,{keys}}}"#).parse();
        config.map(|config: SpeculativeConfig| config.method)
    }

    #[test]
    fn the_method_and_the_lengths_follow_from_each_other_as_in_vllm() {
        for (keys, min, max) in [
            (r#""method":"ngram""#, 2, 16),
            (r#""model":"[ngram]","prompt_lookup_max":4"#, 4, 4),
            (r#""method":"ngram","model":null,"prompt_lookup_min":3"#, 3, 3),
            (r#""method":"ngram_gpu","prompt_lookup_min":1,"prompt_lookup_max":7"#, 1, 7),
        ] {
            assert_eq!(parse(keys), Ok(SpeculativeMethod::Ngram(min, max)));
        }
        for keys in [r#""model":"a/b""#, r#""method":"draft_model","model":"a/b""#] {
            assert!(
                matches!(parse(keys), Ok(SpeculativeMethod::DraftModel(it)) if it.model == "a/b")
            );
        }
    }

    #[test]
    fn an_error_names_the_key() {
        for (keys, cause) in [
            (r#""method":"mtp""#, "`mtp` is not served"),
            (r#""method":"eagle3","model":"a/b""#, "`eagle3` is not served"),
            (r#""method":"draft_model""#, "draft_model needs a `model`"),
            (r#""fixed_length":true"#, "a draft `model`"),
            (r#""method":"ngram","model":"a/b""#, "takes no `model`"),
            (r#""method":"ngram","num_speculative_tokens":0"#, "from 1 to 32"),
            (r#""method":"ngram","num_speculative_tokens":"6""#, "num_speculative_tokens: invalid"),
            (
                r#""method":"ngram","prompt_lookup_min":5,"prompt_lookup_max":4"#,
                "prompt_lookup_min <=",
            ),
            (r#""method":"ngram","disable_by_batch_size":4"#, "`disable_by_batch_size`"),
            (r#""model":"a/b","quantization":"awq""#, "quantization: expected"),
            (r#""model":"a/b","draft_tensor_parallel_size":2"#, "one device"),
            ("method", "expected JSON"),
        ] {
            let error = parse(keys).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }
}
