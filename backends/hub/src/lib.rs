//! Finds a model in a folder or on the Hugging Face Hub.

mod download;
mod progress;

use std::path::{Path, PathBuf};

use terrace_shape::ShapeError;

/// Why a model could not be found.
#[derive(Debug, thiserror::Error)]
pub enum HubError {
    /// The name is no folder, and cannot be a hub id.
    #[error("model `{0}` is not a folder, and not a hub id of the form owner/name")]
    NoSuchFolder(String),
    /// The hub did not deliver it.
    #[error("model `{model}` is not a folder, and {cause}")]
    Download {
        /// The hub id.
        model: String,
        /// What went wrong.
        cause: String,
    },
    /// Its configuration rules it out, so its weights were not downloaded.
    #[error(transparent)]
    Shape(#[from] ShapeError),
}

/// The parts of a model to download beside its configuration.
#[derive(Clone, Copy, Debug)]
pub struct Parts {
    /// The tokenizer and the chat template.
    pub tokenizer: bool,
    /// The safetensors files.
    pub weights: bool,
}

/// The folder that holds `model`, which is a folder or a hub id. Downloads go to the cache that
/// other Hugging Face tools use, and draw a progress bar on stderr.
pub async fn locate(model: &str, parts: Parts) -> Result<PathBuf, HubError> {
    if Path::new(model).is_dir() {
        return Ok(model.into());
    }
    let (owner, name) = split_id(model).ok_or_else(|| HubError::NoSuchFolder(model.into()))?;
    download::download(owner, name, parts).await
}

fn split_id(model: &str) -> Option<(&str, &str)> {
    let valid = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    let id = model.split_once('/').filter(|(owner, name)| valid(owner) && valid(name));
    id.filter(|_| !Path::new(model).exists())
}

#[cfg(test)]
mod tests {
    use super::split_id;

    #[test]
    fn a_path_is_never_taken_for_a_hub_id() {
        assert_eq!(split_id("meta-llama/Llama-3.1-8B"), Some(("meta-llama", "Llama-3.1-8B")));
        for path in ["", "model", "./model", "../model", "/models/a", "a/b/c", "~/a", "src/lib.rs"]
        {
            assert_eq!(split_id(path), None, "{path}");
        }
    }
}
