//! The files of one commit: checked in the cache, and downloaded or repaired if the hub is there.

use std::path::PathBuf;

use crate::blob::Blob;
use crate::cache::Cache;
use crate::checksum::Listing;
use crate::client::{Client, Head};
use crate::error::{DownloadError, Result};
use crate::names::{Commit, is_file_name};
use crate::progress::Progress;
use crate::retry::retrying;

/// Whether a commit has a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Presence {
    /// It does, and the file is intact in the snapshot's folder.
    Here,
    /// The hub has said that it does not.
    Absent,
    /// The cache does not say, and there is no hub to ask.
    Unknown,
}

pub(crate) struct Snapshot<'a> {
    pub(crate) cache: &'a Cache,
    pub(crate) progress: &'a Progress,
    pub(crate) commit: &'a Commit,
    /// Without one, only the cache is used.
    pub(crate) client: Option<&'a Client>,
}

impl Snapshot<'_> {
    pub(crate) fn folder(&self) -> PathBuf {
        self.cache.snapshot(self.commit)
    }

    /// Sees to it that a file is intact in the folder, if the commit has it.
    pub(crate) async fn fetch(&self, file: &str) -> Result<Presence> {
        if !is_file_name(file) {
            return Err(DownloadError::Refused(format!(
                "{file:?} is no name for one of its files"
            )));
        }
        match self.client {
            Some(client) => self.download(client, file).await,
            None => self.check(file).await,
        }
    }

    /// Fetches a file that the model cannot do without.
    pub(crate) async fn require(&self, file: &str) -> Result<()> {
        match self.fetch(file).await? {
            Presence::Here => Ok(()),
            Presence::Absent if self.client.is_some() => {
                Err(DownloadError::Refused(format!("the Hugging Face Hub has no {file} for it")))
            }
            Presence::Absent | Presence::Unknown => Err(DownloadError::NotCached(file.into())),
        }
    }

    async fn check(&self, file: &str) -> Result<Presence> {
        let Self { cache, commit, .. } = *self;
        match cache.listing(commit, file).or_else(|| cache.linked_listing(commit, file)) {
            Some(listing) if self.is_intact(file, &listing).await? => Ok(Presence::Here),
            Some(_) => Err(DownloadError::Damaged(file.into())),
            // A cache that was copied without its links holds nothing to check a file against.
            None if self.folder().join(file).is_file() => Ok(Presence::Here),
            None if cache.is_noted_absent(commit, file) => Ok(Presence::Absent),
            None => Ok(Presence::Unknown),
        }
    }

    async fn download(&self, client: &Client, file: &str) -> Result<Presence> {
        let Self { cache, progress, commit, .. } = *self;
        // A commit never changes, so a file that is as it was listed needs no request.
        let known = cache.listing(commit, file);
        if let Some(listing) = &known
            && self.is_intact(file, listing).await?
        {
            return Ok(Presence::Here);
        }
        let exists = known.is_some() || self.folder().join(file).symlink_metadata().is_ok();
        let ask = || client.head(commit.as_str(), file);
        let head = match !exists && cache.is_noted_absent(commit, file) {
            // A mirror's 404 may have been a mistake. That is worth one question, and no wait.
            true => ask().await.unwrap_or(Head::Absent { certain: false }),
            false => retrying(ask).await?,
        };
        let listing = match head {
            Head::Found(_, listing) => listing,
            Head::Absent { .. } if exists => {
                return self.check(file).await.map_err(|damage| DownloadError::Neither {
                    cache: damage.into(),
                    hub: DownloadError::Refused("the hub answers 404 Not Found for it".into())
                        .into(),
                });
            }
            Head::Absent { certain } => {
                cache.note_absence(commit, file, certain);
                return Ok(Presence::Absent);
            }
        };
        // Noted first, so that a failed download is not later taken for a file that never was.
        cache.note_listing(commit, file, &listing);
        if known.as_ref() == Some(&listing) || !self.is_intact(file, &listing).await? {
            Blob { client, cache, progress, commit, file, listing: &listing }.install().await?;
        }
        Ok(Presence::Here)
    }

    async fn is_intact(&self, file: &str, listing: &Listing) -> Result<bool> {
        self.cache.is_intact(&self.folder().join(file), file, listing, self.progress).await
    }
}
