//! Finds a model in a folder or on the Hugging Face Hub.
//!
//! The cache is shared with other Hugging Face tools. A file enters it only once its status, size
//! and hash are checked, and is checked again before use, since others may have stored anything.

mod blob;
mod cache;
mod checksum;
mod client;
mod error;
mod lock;
mod model;
mod names;
mod progress;
mod retry;
mod settings;
mod snapshot;

use std::path::{Path, PathBuf};

pub use crate::error::{DownloadError, HubError};
pub use crate::model::{Parts, is_model_file};
pub use crate::names::Revision;

use crate::cache::Cache;
use crate::names::RepoId;
use crate::settings::Settings;

/// The folder that holds `model`: a folder, a hub id, or a hub id with `@REVISION`. Downloads go to
/// the cache that other Hugging Face tools use, and draw a progress bar on stderr.
pub async fn locate(model: &str, parts: Parts) -> Result<PathBuf, HubError> {
    if Path::new(model).is_dir() {
        return Ok(model.into());
    }
    let (id, revision) = hub_name(model)?;
    model::download(&id, &revision, parts).await.map_err(|cause| match cause {
        DownloadError::Spec(error) => HubError::Spec(error),
        cause => HubError::Download { model: model.into(), cause },
    })
}

/// The name under which [`locate`] finds a revision of `model`.
pub fn at_revision(model: &str, revision: Option<&Revision>) -> Result<String, HubError> {
    let Some(revision) = revision else { return Ok(model.into()) };
    match RepoId::parse(model).filter(|_| !Path::new(model).exists()) {
        Some(id) => Ok(format!("{id}@{revision}")),
        None => Err(HubError::NoRevisions(model.into())),
    }
}

/// The files that [`locate`] may read for a hub id: the token's, and those in the cache.
pub fn local_files(model: &str) -> Vec<PathBuf> {
    let (Ok((id, _)), Ok(settings)) = (hub_name(model), Settings::from_env()) else {
        return Vec::new();
    };
    let mut files = Cache::new(&settings.cache, &id).files();
    files.extend(settings.token_file);
    files
}

fn hub_name(model: &str) -> Result<(RepoId, Revision), HubError> {
    if Path::new(model).is_file() {
        return Err(HubError::NotAFolder(model.into()));
    }
    let (id, revision) = model.split_once('@').unwrap_or((model, "main"));
    let id = RepoId::parse(id).filter(|_| !Path::new(model).exists());
    let id = id.ok_or_else(|| HubError::NoSuchFolder(model.into()))?;
    Ok((id, revision.parse()?))
}

#[cfg(test)]
mod tests {
    use super::hub_name;

    #[test]
    fn a_path_is_never_taken_for_a_hub_id() {
        let name = |model| hub_name(model).ok().map(|(id, revision)| format!("{id} {revision}"));
        assert_eq!(name("meta-llama/Llama-3.1-8B").unwrap(), "meta-llama/Llama-3.1-8B main");
        assert_eq!(name("a/b@refs/pr/1").unwrap(), "a/b refs/pr/1");
        let paths = ["", "model", "./model", "../model", "/models/a", "a/b/c", "~/a", "src/lib.rs"];
        for path in paths.into_iter().chain(["a--b/c", "a/b@", "a/b@../c", "a/b@/c"]) {
            assert_eq!(name(path), None, "{path}");
        }
        let error = hub_name("src/lib.rs").err().unwrap().to_string();
        assert!(error.contains("is a file; give the folder"), "{error}");
    }
}
