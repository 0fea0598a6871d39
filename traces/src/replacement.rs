//! A file that takes its name only when it is complete.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

/// Writes beside a path, and moves there on [`commit`](Self::commit). Dropped, it leaves nothing.
#[derive(Debug)]
pub struct Replacement {
    file: File,
    /// The temporary name and the final one. A device or a pipe is written in place and has none.
    names: Option<(PathBuf, PathBuf)>,
}

impl Replacement {
    /// Starts a file that will replace whatever `path` names or links to.
    pub fn create(path: &Path) -> io::Result<Self> {
        if path.metadata().is_ok_and(|existing| !existing.is_file()) {
            return Ok(Self { file: File::create(path)?, names: None });
        }
        let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let temporary = path.with_added_extension(format!("{}.part", std::process::id()));
        Ok(Self { file: File::create(&temporary)?, names: Some((temporary, path)) })
    }

    /// Gives the file its name.
    pub fn commit(self) -> io::Result<()> {
        let Some((temporary, path)) = &self.names else { return Ok(()) };
        self.file.sync_all()?;
        fs::rename(temporary, path)
    }
}

impl Write for Replacement {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl Drop for Replacement {
    fn drop(&mut self) {
        if let Some((temporary, _)) = &self.names {
            // After a commit there is nothing to remove.
            let _ = fs::remove_file(temporary);
        }
    }
}
