//! A folder that takes its name only when it is complete.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use crate::{BackendError, Result};

/// The random characters that end the name of a staging folder.
const RANDOM_CHARS: usize = 6;

/// Lies beside its destination until [`commit`](Self::commit). Dropped, it leaves nothing, and what a
/// killed process leaves is removed by the next one for the same destination.
pub struct Staging {
    folder: PathBuf,
    destination: PathBuf,
    /// Tells other processes that the folder is in use.
    _lock: Option<File>,
    is_kept: bool,
}

impl Staging {
    /// `destination` must not exist, or be an empty folder: nothing is ever overwritten.
    pub fn create(destination: &Path) -> Result<Self> {
        Self::beside(destination).map_err(|error| cannot_write(destination, &error))
    }

    fn beside(destination: &Path) -> io::Result<Self> {
        let destination = match destination.read_dir().map(|mut entries| entries.next()) {
            Ok(None) => destination.canonicalize()?,
            Ok(Some(_)) => return Err(io::Error::other("it exists and is not empty")),
            Err(error) if error.kind() == ErrorKind::NotFound => std::path::absolute(destination)?,
            Err(error) => return Err(error),
        };
        let (Some(parent), Some(name)) = (destination.parent(), destination.file_name()) else {
            return Err(io::Error::other("it does not name a new folder"));
        };
        fs::create_dir_all(parent)?;
        let prefix = format!(".{}.part-", name.display());
        remove_abandoned(parent, &prefix);
        let mut names = tempfile::Builder::new();
        let folder = names.prefix(&prefix).rand_bytes(RANDOM_CHARS).tempdir_in(parent)?.keep();
        let staging = Self { _lock: lock(&folder), folder, destination, is_kept: false };
        staging.take_over_access()?;
        Ok(staging)
    }

    /// Takes the owner and permissions of an empty folder that it will replace.
    fn take_over_access(&self) -> io::Result<()> {
        let Ok(old) = self.destination.metadata() else { return Ok(()) };
        #[cfg(unix)]
        {
            use std::os::unix::fs::{MetadataExt, chown};
            // A member of the group may set it, but only root may set the owner.
            chown(&self.folder, None, Some(old.gid())).ok();
            chown(&self.folder, Some(old.uid()), None).ok();
        }
        // A file system with one mode for all its folders refuses to be told so.
        if self.folder.metadata()?.permissions() == old.permissions() {
            return Ok(());
        }
        fs::set_permissions(&self.folder, old.permissions())
    }

    /// Where to write.
    pub fn path(&self) -> &Path {
        &self.folder
    }

    /// Flushes the files to the disk, and gives the folder its name.
    pub fn commit(mut self) -> Result<()> {
        let rename = || {
            for entry in self.path().read_dir()? {
                File::options().write(true).open(entry?.path())?.sync_all()?;
            }
            #[cfg(unix)]
            File::open(self.path())?.sync_all()?;
            fs::rename(self.path(), &self.destination)
        };
        let renamed = rename();
        self.is_kept = true;
        renamed.map_err(|error| {
            // If only the name is taken, hours of work are worth keeping, out of the next run's way.
            let kept = self.folder.with_added_extension("kept");
            let kept = fs::rename(&self.folder, &kept).map_or(&self.folder, |()| &kept);
            cannot_write(
                &self.destination,
                &format!("{error}; the files are in {}", kept.display()),
            )
        })
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // After a signal, the thread that writes may add a file while the others are removed.
        let is_refilled = |error: io::Error| {
            matches!(error.kind(), ErrorKind::DirectoryNotEmpty | ErrorKind::NotFound)
        };
        for _ in 0..10 {
            if self.is_kept || !fs::remove_dir_all(&self.folder).is_err_and(is_refilled) {
                break;
            }
        }
    }
}

fn lock(folder: &Path) -> Option<File> {
    File::open(folder).ok().filter(|folder| folder.try_lock().is_ok())
}

/// Removes the staging folders with this prefix that no process holds.
fn remove_abandoned(parent: &Path, prefix: &str) {
    for entry in parent.read_dir().into_iter().flatten().flatten() {
        let name = entry.file_name();
        let random = name.to_str().and_then(|name| name.strip_prefix(prefix));
        let is_staging = random.is_some_and(|random| random.len() == RANDOM_CHARS)
            && entry.file_type().is_ok_and(|kind| kind.is_dir());
        if is_staging && let Some(_held) = lock(&entry.path()) {
            fs::remove_dir_all(entry.path()).ok();
        }
    }
}

pub(super) fn cannot_write(path: &Path, cause: &dyn std::fmt::Display) -> BackendError {
    BackendError(format!("cannot write {}: {cause}", path.display()))
}

pub(super) fn write_json(path: &Path, value: &impl serde::Serialize) -> Result<()> {
    let text = serde_json::to_string_pretty(value).expect("it is plain data") + "\n";
    fs::write(path, text).map_err(|error| cannot_write(path, &error))
}
