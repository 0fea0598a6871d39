//! What `terrace quantize` did, which it prints and leaves beside the weights.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use serde::{Deserialize, Serialize};
use terrace_kvcache::Bytes;

use crate::{BackendError, Result};

pub(super) const FILE: &str = "terrace_quantize.json";
pub(super) const VERSION: u32 = 1;

/// The contents of `terrace_quantize.json`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Record {
    /// The version of this format.
    pub version: u32,
    /// The hub id or folder of the original.
    pub source: String,
    /// The size of the layers' matrices with their scales, for each of their weights.
    pub bits_per_weight: f64,
    /// The size of all tensors.
    pub weight_bytes: u64,
    /// The layers' matrices, in order.
    pub matrices: Vec<Entry>,
}

/// One matrix.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Entry {
    /// Its module.
    pub name: String,
    /// Its format.
    pub format: String,
    /// Its weights.
    pub weights: usize,
    /// The divergence with only its matmul in the smallest format, if that was measured.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sensitivity: Option<f64>,
}

impl Record {
    /// The record in a model's folder, if it has one.
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(FILE);
        let failed = |cause: String| BackendError(format!("{}: {cause}", path.display()));
        if !path.exists() {
            return Ok(None);
        }
        let text = std::fs::read(&path).map_err(|error| failed(error.to_string()))?;
        let json: serde_json::Value =
            serde_json::from_slice(&text).map_err(|error| failed(error.to_string()))?;
        if json["version"] != VERSION {
            return Err(failed(format!("version {} is not {VERSION}", json["version"])));
        }
        serde_json::from_value(json).map_err(|error| failed(error.to_string()))
    }
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut formats: BTreeMap<&str, (usize, usize)> = BTreeMap::new();
        for entry in &self.matrices {
            let (matrices, weights) = formats.entry(&entry.format).or_default();
            (*matrices, *weights) = (*matrices + 1, *weights + entry.weights);
        }
        let all: usize = formats.values().map(|(_, weights)| weights).sum();
        for (format, (matrices, weights)) in formats {
            let share = 100.0 * weights as f64 / all as f64;
            writeln!(f, "{format:<7} {matrices} matrices, {share:.1}% of the layers' weights")?;
        }
        writeln!(f, "bits    {:.2} a weight, scales included", self.bits_per_weight)?;
        write!(f, "size    {}", Bytes(self.weight_bytes))
    }
}
