//! The error of a tokenizer or its chat template.

use std::path::Path;

/// A tokenizer or template that cannot be loaded, or that fails on some input.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct TokenizerError(pub(super) String);

impl TokenizerError {
    pub(crate) fn new(problem: &str) -> Self {
        Self(problem.into())
    }

    pub(super) fn in_file(path: &Path, cause: impl std::fmt::Display) -> Self {
        Self(format!("{}: {cause}", path.display()))
    }
}
