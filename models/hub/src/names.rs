//! Names that become parts of paths in the cache. None of them can lead out of its folder.

use std::fmt;
use std::str::FromStr;

use crate::HubError;

/// Leaves room for a suffix within the 255 bytes of a file name.
const MAX_NAME_BYTES: usize = 200;

/// Whether `name` is one entry of a folder, on any system.
pub(crate) fn is_file_name(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len())
        && !name.starts_with('.')
        && !name.contains(|c: char| c.is_control() || "/\\:".contains(c))
}

fn is_plain(name: &str) -> bool {
    is_file_name(name) && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

/// `owner/name`
#[derive(Clone, Debug)]
pub(crate) struct RepoId {
    pub(crate) owner: String,
    pub(crate) name: String,
}

impl RepoId {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        // The cache joins the two parts with `--`, so the hub allows it in neither.
        let valid = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric())
                && is_plain(part)
                && !part.contains("--")
        };
        let (owner, name) = text.split_once('/')?;
        (valid(owner) && valid(name)).then(|| Self { owner: owner.into(), name: name.into() })
    }
}

impl fmt::Display for RepoId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.owner, self.name)
    }
}

/// A branch, a tag or a commit of a repository on the hub.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Revision(String);

impl Revision {
    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }

    /// The commit, if this is a whole hash, which unlike a branch or a tag cannot move.
    pub(crate) fn commit(&self) -> Option<Commit> {
        is_hex(&self.0, 40).then(|| Commit(self.0.clone()))
    }
}

impl FromStr for Revision {
    type Err = HubError;

    fn from_str(text: &str) -> Result<Self, HubError> {
        match text.len() <= MAX_NAME_BYTES && text.split('/').all(is_file_name) {
            true => Ok(Self(text.into())),
            false => Err(HubError::BadRevision(text.into())),
        }
    }
}

impl fmt::Display for Revision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The hash of a commit, which names its folder in the cache.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Commit(String);

impl Commit {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        is_plain(text).then(|| Self(text.into()))
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }
}

/// The tag of a file's content, which names its blob in the cache.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Etag(String);

impl Etag {
    /// Takes it bare, or as a header has it: quoted, and perhaps marked as weak.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let text = text.trim_start_matches("W/").trim_matches('"');
        is_plain(text).then(|| Self(text.into()))
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }
}

/// Whether `text` is a hash of so many digits, as git and the hub write them.
pub(crate) fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}
