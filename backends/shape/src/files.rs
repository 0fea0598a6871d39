//! Which files of a model's folder hold its weights.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use crate::ShapeError;
use crate::config::{field, parse, read};

/// The weights of a model that is not sharded.
pub const SINGLE_WEIGHTS: &str = "model.safetensors";

/// The list of a sharded model's files.
pub const WEIGHTS_INDEX: &str = "model.safetensors.index.json";

/// The names of the weight files. Those that an index lists need not exist yet.
pub fn weight_files(folder: &Path) -> Result<BTreeSet<String>, ShapeError> {
    if folder.join(SINGLE_WEIGHTS).exists() {
        return Ok([SINGLE_WEIGHTS.to_owned()].into());
    }
    if !folder.join(WEIGHTS_INDEX).exists() {
        let cause = format!(
            "has neither {SINGLE_WEIGHTS} nor {WEIGHTS_INDEX} (--load-format dummy runs without \
             weights)"
        );
        return Err(ShapeError { path: folder.to_owned(), cause });
    }
    read(folder.join(WEIGHTS_INDEX), |json| {
        let map: BTreeMap<String, String> =
            field(&parse(json)?, "weight_map")?.ok_or("`weight_map` is missing")?;
        match map.values().find(|name| Path::new(name).file_name() != Some(name.as_ref())) {
            Some(name) => Err(format!("shard `{name}` is not a file in the model's folder")),
            None => Ok(map.into_values().collect()),
        }
    })
}
