//! One repository's part of the cache, laid out as `huggingface_hub` does.
//!
//! ```text
//! .locks/models--OWNER--NAME/ETAG.lock   held while a blob is written
//! models--OWNER--NAME/
//!   blobs/ETAG                           a file's content, and ETAG.incomplete while it arrives
//!   snapshots/COMMIT/FILE                a link to its blob
//!   refs/REVISION                        the commit of a branch or a tag
//!   .no_exist/COMMIT/FILE                the commit has no such file
//!   .terrace/listed/COMMIT/FILE          ours: the etag and size that the hub listed
//!   .terrace/hashed/ETAG                 ours: the size and time of a large file whose hash was right
//! ```
//!
//! The notes of the last three lines only save work, so a cache that is read-only does without them.

use std::fs::{self, Metadata};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use crate::checksum::Listing;
use crate::error::{DownloadError, Result};
use crate::names::{Commit, Etag, RepoId, Revision};
use crate::progress::Progress;

/// A file up to this size is hashed at every use. That covers any error page.
const ALWAYS_HASHED_BYTES: u64 = 16 << 20;

pub(crate) struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub(crate) fn new(root: &Path, id: &RepoId) -> Self {
        let name = format!("models--{}--{}", id.owner, id.name);
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub(crate) fn snapshot(&self, commit: &Commit) -> PathBuf {
        self.folder.join("snapshots").join(commit.as_str())
    }

    pub(crate) fn blob(&self, etag: &Etag) -> PathBuf {
        self.folder.join("blobs").join(etag.as_str())
    }

    pub(crate) fn lock_file(&self, etag: &Etag) -> PathBuf {
        self.locks.join(format!("{}.lock", etag.as_str()))
    }

    /// The files of all snapshots.
    pub(crate) fn files(&self) -> Vec<PathBuf> {
        entries(self.folder.join("snapshots")).flat_map(entries).collect()
    }

    /// The commit that `revision` was when it was last downloaded.
    pub(crate) fn commit(&self, revision: &Revision) -> Option<Commit> {
        let stored = || Commit::parse(fs::read_to_string(self.reference(revision)).ok()?.trim());
        revision.commit().or_else(stored)
    }

    pub(crate) fn set_commit(&self, revision: &Revision, commit: &Commit) -> Result<()> {
        let path = self.reference(revision);
        self.write(&path, commit.as_str()).map_err(DownloadError::io(&path))
    }

    fn reference(&self, revision: &Revision) -> PathBuf {
        self.folder.join("refs").join(revision.as_str())
    }

    /// What the hub listed for a file, if we ever asked.
    pub(crate) fn listing(&self, commit: &Commit, file: &str) -> Option<Listing> {
        let text = fs::read_to_string(self.listing_note(commit, file)).ok()?;
        let (etag, size) = text.split_once(' ')?;
        Some(Listing { etag: Etag::parse(etag)?, size: size.parse().ok() })
    }

    /// What the name of its blob says of a file that another tool downloaded.
    pub(crate) fn linked_listing(&self, commit: &Commit, file: &str) -> Option<Listing> {
        let blob = fs::read_link(self.snapshot(commit).join(file)).ok()?;
        Some(Listing { etag: Etag::parse(blob.file_name()?.to_str()?)?, size: None })
    }

    pub(crate) fn note_listing(&self, commit: &Commit, file: &str, listing: &Listing) {
        let size = listing.size.map(|size| size.to_string()).unwrap_or_default();
        let text = format!("{} {size}", listing.etag.as_str());
        self.write(&self.listing_note(commit, file), &text).ok();
        fs::remove_file(self.absence_note(commit, file)).ok();
    }

    fn listing_note(&self, commit: &Commit, file: &str) -> PathBuf {
        self.folder.join(".terrace/listed").join(commit.as_str()).join(file)
    }

    pub(crate) fn is_noted_absent(&self, commit: &Commit, file: &str) -> bool {
        self.absence_note(commit, file).exists() || self.listing_note(commit, file).exists()
    }

    /// Other tools never ask again for a file in `.no_exist`, so only a `certain` absence goes
    /// there. A mirror's bare 404 is kept as an empty listing.
    pub(crate) fn note_absence(&self, commit: &Commit, file: &str, certain: bool) {
        let note = match certain {
            true => self.absence_note(commit, file),
            false => self.listing_note(commit, file),
        };
        if !note.exists() {
            self.write(&note, "").ok();
        }
    }

    fn absence_note(&self, commit: &Commit, file: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit.as_str()).join(file)
    }

    /// Whether `path` holds the listed content. A large file is hashed once, and again only when
    /// its size or time has changed.
    pub(crate) async fn is_intact(
        &self,
        path: &Path,
        file: &str,
        listing: &Listing,
        progress: &Progress,
    ) -> Result<bool> {
        let Some(found) = path.metadata().ok().filter(Metadata::is_file) else { return Ok(false) };
        if listing.size.is_some_and(|size| size != found.len()) {
            return Ok(false);
        }
        let mut bar = indicatif::ProgressBar::hidden();
        if found.len() > ALWAYS_HASHED_BYTES && listing.has_hash() {
            let noted = fs::read_to_string(self.hash_note(&listing.etag));
            // Where no note can be kept, the hash would be paid for at every start.
            if noted.is_ok_and(|noted| noted == stamp(&found)) || self.is_read_only() {
                return Ok(true);
            }
            bar = progress.bar("checking", file, Some(found.len()));
        }
        let intact = listing.matches(path, &bar).await.map_err(DownloadError::io(path))?;
        if intact {
            self.note_hash(&listing.etag, &found);
        }
        Ok(intact)
    }

    /// Notes that the file which had this metadata hashed to `etag`.
    pub(crate) fn note_hash(&self, etag: &Etag, hashed: &Metadata) {
        if hashed.len() > ALWAYS_HASHED_BYTES {
            self.write(&self.hash_note(etag), &stamp(hashed)).ok();
        }
    }

    fn hash_note(&self, etag: &Etag) -> PathBuf {
        self.folder.join(".terrace/hashed").join(etag.as_str())
    }

    fn is_read_only(&self) -> bool {
        let notes = self.folder.join(".terrace/hashed");
        fs::create_dir_all(&notes).and_then(|()| tempfile::tempfile_in(&notes)).is_err()
    }

    /// Makes a blob a file of a snapshot, in one step, since others may be reading the snapshot.
    pub(crate) fn link(&self, commit: &Commit, file: &str, etag: &Etag) -> Result<()> {
        let (snapshot, target) =
            (self.snapshot(commit), Path::new("../../blobs").join(etag.as_str()));
        let path = snapshot.join(file);
        if fs::read_link(&path).is_ok_and(|linked| linked == target) {
            return Ok(());
        }
        fs::create_dir_all(&snapshot).map_err(DownloadError::io(&snapshot))?;
        let linked = match tempfile::Builder::new().make_in(&self.folder, |at| symlink(&target, at))
        {
            Ok(link) => link.persist(&path).map_err(|error| error.error),
            // On a file system without links, the layout has the content in the snapshot itself.
            Err(_) => fs::rename(self.blob(etag), &path),
        };
        linked.map_err(DownloadError::io(&path))
    }

    /// Replaces a small file in one step. The draft lies where no other tool looks.
    fn write(&self, path: &Path, text: &str) -> io::Result<()> {
        fs::create_dir_all(path.parent().expect("it lies in the cache"))?;
        let mut draft =
            tempfile::Builder::new().make_in(&self.folder, |at| fs::File::create_new(at))?;
        draft.write_all(text.as_bytes())?;
        draft.persist(path)?;
        Ok(())
    }
}

/// The paths in a folder; none if it cannot be read.
pub(crate) fn entries(folder: PathBuf) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// What changes when a file is written to.
fn stamp(file: &Metadata) -> String {
    let time = file.modified().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    format!("{} {}", file.len(), time.unwrap_or_default().as_nanos())
}

fn symlink(target: &Path, link: &Path) -> io::Result<()> {
    #[cfg(unix)]
    return std::os::unix::fs::symlink(target, link);
    #[cfg(windows)]
    return std::os::windows::fs::symlink_file(target, link);
}
