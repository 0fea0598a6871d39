//! Why a model could not be found.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use terrace_spec::SpecError;

/// Why a model could not be found.
#[derive(Debug, thiserror::Error)]
pub enum HubError {
    /// The name is no folder, and cannot be a hub id.
    #[error("model `{0}` is not a folder, and not a hub id of the form owner/name")]
    NoSuchFolder(String),
    /// The name is that of a file, such as a model's `config.json`.
    #[error("model `{0}` is a file; give the folder that has `config.json` in it")]
    NotAFolder(String),
    /// A revision was given for what is not a hub id.
    #[error("--revision needs a hub id of the form owner/name, which `{0}` is not")]
    NoRevisions(String),
    /// The text cannot name a revision.
    #[error("`{0}` is not the name of a branch, a tag or a commit")]
    BadRevision(String),
    /// The hub did not deliver it.
    #[error("model `{model}` is not a folder, and {cause}")]
    Download {
        /// The hub id.
        model: String,
        /// What went wrong.
        cause: DownloadError,
    },
    /// Its configuration rules it out, so its weights were not downloaded.
    #[error(transparent)]
    Spec(SpecError),
}

/// Why a model did not come from the hub or its cache. Each message continues a sentence.
#[derive(Debug, thiserror::Error)]
pub enum DownloadError {
    /// A variable of the environment is unusable.
    #[error("{0}")]
    Settings(String),
    /// The hub answered, and will answer the same again.
    #[error("{0}")]
    Refused(String),
    /// The hub or the network failed in a way that may pass.
    #[error("downloading {file} failed: {cause}")]
    Unavailable {
        /// The file's name in the repository.
        file: String,
        /// What went wrong.
        cause: String,
        /// How long the hub asked to be left alone.
        retry_after: Option<Duration>,
    },
    /// What came is not the file.
    #[error("the download of {file} was discarded: {difference}")]
    Mismatch {
        /// The file's name in the repository.
        file: String,
        /// How it differs from what the hub lists.
        difference: String,
    },
    /// The cache lacks a file.
    #[error("its {0} is not cached")]
    NotCached(String),
    /// A cached file is not what the hub listed.
    #[error("its cached {0} is missing or damaged")]
    Damaged(String),
    /// Neither the cache nor the hub has all of it.
    #[error("{cache}, and {hub}")]
    Neither {
        /// What the cache lacks.
        cache: Box<Self>,
        /// Why the hub did not make up for it.
        hub: Box<Self>,
    },
    /// The cache could not be read or written.
    #[error("the cache is unusable at {}: {cause}", path.display())]
    Io {
        /// The file or folder.
        path: PathBuf,
        /// What went wrong.
        cause: io::Error,
    },
    /// Its configuration rules it out.
    #[error(transparent)]
    Spec(#[from] SpecError),
}

impl DownloadError {
    pub(crate) fn io(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Io { path: path.into(), cause }
    }

    pub(crate) fn unavailable(file: &str, cause: impl Into<String>) -> Self {
        Self::Unavailable { file: file.into(), cause: cause.into(), retry_after: None }
    }
}

pub(crate) type Result<T> = std::result::Result<T, DownloadError>;
