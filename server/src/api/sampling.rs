//! The fields that decide how tokens are sampled, and a model's own defaults for them.

use std::collections::BTreeMap;
use std::fmt;
use std::io::ErrorKind;
use std::path::Path;

use terrace_scheduler::{Sampling, TokenId};

use super::App;
use super::error::{ApiError, ApiResult};
use super::fields::Fields;
use super::keys::Tenant;

const MAX_BIASES: usize = 1024;

/// The settings that a model's `generation_config.json` can give.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SamplingDefaults {
    temperature: f32,
    top_p: f32,
    /// 0 or -1 for all.
    top_k: i64,
    min_p: f32,
    repetition_penalty: f32,
}

impl Default for SamplingDefaults {
    /// OpenAI's.
    fn default() -> Self {
        Self { temperature: 1.0, top_p: 1.0, top_k: 0, min_p: 0.0, repetition_penalty: 1.0 }
    }
}

impl fmt::Display for SamplingDefaults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { temperature, top_p, top_k, min_p, repetition_penalty } = self;
        write!(
            f,
            "temperature {temperature}, top_p {top_p}, top_k {top_k}, min_p {min_p}, repetition_penalty {repetition_penalty}"
        )
    }
}

impl SamplingDefaults {
    /// Reads the folder's `generation_config.json`, if it has one. Like vLLM, it ignores `do_sample`.
    pub fn from_folder(folder: &Path) -> Result<Self, String> {
        let path = folder.join("generation_config.json");
        let failed = |cause: &dyn fmt::Display| format!("{}: {cause}", path.display());
        let text = match std::fs::read_to_string(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Self::default()),
            text => text.map_err(|error| failed(&error))?,
        };
        let json = text.trim_start_matches('\u{feff}').as_bytes();
        let mut fields = Fields::parse(json, Tenant::default()).map_err(|error| failed(&error))?;
        Self::default().replace(&mut fields).map_err(|error| failed(&error))
    }

    fn replace(self, fields: &mut Fields) -> ApiResult<Self> {
        let mut positive = |name: &str, default: f32, most: f64| match fields.take::<f64>(name)? {
            None => Ok(default),
            Some(value) if value > 0.0 && value <= most => {
                Ok((value as f32).max(f32::MIN_POSITIVE))
            }
            Some(value) => Err(ApiError::invalid(
                name,
                format!("must be above 0 and at most {most}, not {value}"),
            )),
        };
        Ok(Self {
            top_p: positive("top_p", self.top_p, 1.0)?,
            repetition_penalty: positive("repetition_penalty", self.repetition_penalty, 100.0)?,
            temperature: fields.within("temperature", 0.0..=2.0)?.unwrap_or(self.temperature),
            min_p: fields.within("min_p", 0.0..=1.0)?.unwrap_or(self.min_p),
            top_k: fields.within("top_k", -1..=i64::MAX)?.unwrap_or(self.top_k),
        })
    }
}

pub(super) fn take(app: &App, fields: &mut Fields) -> ApiResult<Sampling> {
    let SamplingDefaults { temperature, top_p, top_k, min_p, repetition_penalty } =
        app.options.sampling.replace(fields)?;
    let seed = fields.within("seed", i128::from(i64::MIN)..=u64::MAX.into())?;
    Ok(Sampling {
        repetition_penalty,
        frequency_penalty: fields.within("frequency_penalty", -2.0..=2.0)?.unwrap_or(0.0),
        presence_penalty: fields.within("presence_penalty", -2.0..=2.0)?.unwrap_or(0.0),
        logit_bias: logit_bias(app, fields)?,
        temperature,
        min_p,
        top_k: (top_k > 0).then_some(top_k as usize),
        top_p,
        seed: seed.map_or_else(rand::random, |seed| seed as u64),
        ..Sampling::default()
    })
}

fn logit_bias(app: &App, fields: &mut Fields) -> ApiResult<Vec<(TokenId, f32)>> {
    let name = "logit_bias";
    let biases: BTreeMap<String, f32> = fields.take(name)?.unwrap_or_default();
    if biases.len() > MAX_BIASES {
        return Err(ApiError::invalid(name, format!("may have at most {MAX_BIASES} entries")));
    }
    let entry = |(key, bias): (String, f32)| {
        let token = key
            .parse()
            .map_err(|_| ApiError::invalid(name, format!("`{key}` is not a token id")))?;
        app.check_tokens(name, &[token])?;
        match (-100.0..=100.0).contains(&bias) {
            true => Ok((token, bias)),
            false => {
                Err(ApiError::invalid(name, format!("a bias must be from -100 to 100, not {bias}")))
            }
        }
    };
    biases.into_iter().map(entry).collect()
}
