//! A model's own defaults for the sampling fields.

use std::fmt;
use std::io::ErrorKind;
use std::path::Path;

use super::error::{ApiError, ApiResult};
use super::fields::Fields;
use super::keys::Tenant;

/// The settings that a model's `generation_config.json` can give.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SamplingDefaults {
    pub(super) temperature: f32,
    pub(super) top_p: f32,
    /// 0 or -1 for all.
    pub(super) top_k: i64,
    pub(super) min_p: f32,
    pub(super) repetition_penalty: f32,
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
    /// Reads the folder's `generation_config.json`, if it has one. Like vLLM, it ignores
    /// `do_sample`.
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

    pub(super) fn replace(self, fields: &mut Fields) -> ApiResult<Self> {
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
