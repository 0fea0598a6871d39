//! Downloads one file into the cache, going on from where an earlier attempt or run stopped.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use indicatif::ProgressBar;
use reqwest::StatusCode;

use crate::cache::Cache;
use crate::checksum::Listing;
use crate::client::{Client, header};
use crate::error::{DownloadError, Result};
use crate::lock::Lock;
use crate::names::Commit;
use crate::progress::Progress;
use crate::retry::Backoff;

/// A file of a commit, and where it comes from and goes to.
pub(crate) struct Blob<'a> {
    pub(crate) client: &'a Client,
    pub(crate) cache: &'a Cache,
    pub(crate) progress: &'a Progress,
    pub(crate) commit: &'a Commit,
    pub(crate) file: &'a str,
    pub(crate) listing: &'a Listing,
}

impl Blob<'_> {
    /// Puts the listed content in the snapshot, unless another process does so first.
    pub(crate) async fn install(&self) -> Result<()> {
        let Self { cache, progress, commit, file, listing, .. } = *self;
        let (blob, lock_file) = (cache.blob(&listing.etag), cache.lock_file(&listing.etag));
        let lock = Lock::wait(&lock_file, file).await.map_err(DownloadError::io(&lock_file))?;
        let in_snapshot = cache.snapshot(commit).join(file);
        if !in_snapshot.is_symlink()
            && cache.is_intact(&in_snapshot, file, listing, progress).await?
        {
            return Ok(());
        }
        if !cache.is_intact(&blob, file, listing, progress).await? {
            if blob.exists() || in_snapshot.exists() {
                tracing::warn!("the cached {file} is damaged, and is downloaded again");
            }
            let partial = Partial::beside(&blob, lock.is_some() && listing.has_hash())?;
            self.download(&partial).await?;
            let hashed = partial.finish(&blob)?;
            cache.note_hash(&listing.etag, &hashed);
        }
        cache.link(commit, file, &listing.etag)
    }

    async fn download(&self, partial: &Partial) -> Result<()> {
        let bar = self.progress.bar("downloading", self.file, self.listing.size);
        let (mut backoff, mut furthest, mut restarted) = (Backoff::default(), 0, false);
        loop {
            match self.attempt(partial, &bar).await {
                Ok(()) => return Ok(()),
                // The fault may lie in what an earlier run left. A second one is the server's.
                Err(error @ DownloadError::Mismatch { .. }) => {
                    partial.clear()?;
                    if std::mem::replace(&mut restarted, true) {
                        return Err(error);
                    }
                    tracing::warn!("{error}; starting it again");
                }
                Err(error) => {
                    // A line that keeps breaking still gets there, if each attempt gets further.
                    if partial.size()? > furthest {
                        (backoff, furthest) = (Backoff::default(), partial.size()?);
                    }
                    backoff.after(error).await?;
                }
            }
        }
    }

    async fn attempt(&self, partial: &Partial, bar: &ProgressBar) -> Result<()> {
        let have = partial.size()?;
        if self.listing.size.is_none_or(|size| have < size) {
            self.receive(partial, have, bar).await?;
        }
        let matches = self.listing.matches(&partial.path, &ProgressBar::hidden()).await;
        if matches.map_err(DownloadError::io(&partial.path))? {
            return Ok(());
        }
        Err(match (partial.size()?, self.listing.size) {
            // Only a hash can show later that these bytes were the start of the file.
            (have, Some(size)) if have < size && self.listing.has_hash() => {
                DownloadError::unavailable(self.file, format!("it ended at byte {have} of {size}"))
            }
            (have, Some(size)) if have != size => self.wrong_size(have, size),
            _ => self.mismatch(format!("its hash is not {}", self.listing.etag.as_str())),
        })
    }

    async fn receive(&self, partial: &Partial, mut have: u64, bar: &ProgressBar) -> Result<()> {
        let mut reply = self.client.get(self.commit, self.file, have).await?;
        match reply.status() {
            StatusCode::RANGE_NOT_SATISFIABLE => return Ok(()),
            StatusCode::PARTIAL_CONTENT => {
                let range = header(&reply, "content-range").unwrap_or_default();
                if !range.starts_with(&format!("bytes {have}-")) {
                    return Err(self.mismatch(format!("it did not resume at byte {have}")));
                }
            }
            // The server ignores ranges, or none was asked for.
            _ => {
                let sizes = reply.content_length().zip(self.listing.size);
                if let Some((sent, size)) = sizes.filter(|(sent, size)| sent != size) {
                    return Err(self.wrong_size(sent, size));
                }
                partial.clear()?;
                have = 0;
            }
        }
        bar.set_position(have);
        bar.reset_eta();
        while let Some(bytes) = self.client.read(&mut reply, self.file).await? {
            have += bytes.as_ref().len() as u64;
            if let Some(size) = self.listing.size.filter(|&size| have > size) {
                return Err(self.mismatch(format!("it has more than the {size} bytes listed")));
            }
            (&partial.file).write_all(bytes.as_ref()).map_err(DownloadError::io(&partial.path))?;
            bar.set_position(have);
        }
        Ok(())
    }

    fn wrong_size(&self, found: u64, listed: u64) -> DownloadError {
        self.mismatch(format!("it has {found} bytes, not the {listed} listed"))
    }

    fn mismatch(&self, difference: String) -> DownloadError {
        DownloadError::Mismatch { file: self.file.into(), difference }
    }
}

/// The bytes of a blob that have come so far, under a name that no tool takes for a blob.
struct Partial {
    file: File,
    path: PathBuf,
    /// Whether a later run may go on with it. That takes a lock to write and a hash to check.
    resumable: bool,
}

impl Partial {
    fn beside(blob: &Path, resumable: bool) -> Result<Self> {
        let path = match resumable {
            true => blob.with_added_extension("incomplete"),
            false => blob.with_added_extension(format!("{:08x}.incomplete", rand::random::<u32>())),
        };
        let file = fs::create_dir_all(blob.parent().expect("it lies in the cache"))
            .and_then(|()| File::options().append(true).create(true).open(&path));
        let file = file.map_err(DownloadError::io(&path))?;
        Ok(Self { file, path, resumable })
    }

    fn size(&self) -> Result<u64> {
        Ok(self.file.metadata().map_err(DownloadError::io(&self.path))?.len())
    }

    fn clear(&self) -> Result<()> {
        self.file.set_len(0).map_err(DownloadError::io(&self.path))
    }

    /// Renames it, so that a process which has the old blob mapped keeps what it had.
    fn finish(self, blob: &Path) -> Result<fs::Metadata> {
        let finish = || {
            self.file.sync_all()?;
            fs::rename(&self.path, blob)?;
            self.file.metadata()
        };
        finish().map_err(DownloadError::io(blob))
    }
}

impl Drop for Partial {
    fn drop(&mut self) {
        if !self.resumable || self.size().is_ok_and(|size| size == 0) {
            fs::remove_file(&self.path).ok();
        }
    }
}
