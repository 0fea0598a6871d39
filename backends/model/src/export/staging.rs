//! A folder that takes its name only when it is complete.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::{BackendError, Result};

/// Lies beside its destination until [`commit`](Self::commit). Dropped, it leaves nothing.
pub struct Staging {
    folder: TempDir,
    destination: PathBuf,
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
        let folder = tempfile::Builder::new().prefix(&prefix).tempdir_in(parent)?;
        Ok(Self { folder, destination })
    }

    /// Where to write.
    pub fn path(&self) -> &Path {
        self.folder.path()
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
        // If only the name is taken, hours of work are worth keeping.
        self.folder.disable_cleanup(true);
        renamed.map_err(|error| {
            let kept = format!("{error}; the files are in {}", self.path().display());
            cannot_write(&self.destination, &kept)
        })
    }
}

pub(super) fn cannot_write(path: &Path, cause: &dyn std::fmt::Display) -> BackendError {
    BackendError(format!("cannot write {}: {cause}", path.display()))
}
