//! The public traces that `trace fetch` knows: where their makers keep them, and their checksums.

use crate::Invalid;

/// A public trace, pinned to one revision.
#[derive(Debug, Clone, PartialEq, Eq, serde::Deserialize, serde::Serialize)]
pub struct PublicTrace {
    /// What `trace fetch` calls it.
    pub name: String,
    /// What it holds.
    pub about: String,
    /// Its licence.
    pub licence: String,
    /// Whom to credit.
    pub credit: String,
    /// Where its makers keep it.
    pub url: String,
    /// Its size.
    pub bytes: u64,
    /// Its SHA-256, in lower-case hexadecimal.
    pub sha256: String,
}

impl PublicTrace {
    /// Every known trace.
    pub fn all() -> Vec<Self> {
        serde_json::from_str(include_str!("../catalog.json")).expect("the catalog is valid")
    }

    /// The trace called `name`.
    pub fn named(name: &str) -> Result<Self, Invalid> {
        Self::all().into_iter().find(|trace| trace.name == name).ok_or_else(|| {
            let names: Vec<String> = Self::all().into_iter().map(|trace| trace.name).collect();
            Invalid(format!("no public trace is called {name:?}; there are {}", names.join(", ")))
        })
    }

    /// The name that its makers gave the file.
    pub fn file_name(&self) -> &str {
        self.url.rsplit('/').next().unwrap_or(&self.name)
    }
}
