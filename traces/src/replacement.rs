//! A file that takes its name only when it is complete.

#[cfg(unix)]
mod signals;

use std::fs::{self, File};
use std::io::{self, ErrorKind, Seek, Write};
use std::path::{self, Path, PathBuf};

use same_file::Handle;

/// Writes a file with no name, and gives it one on [`commit`](Self::commit). However the process
/// ends before that, nothing is left.
#[derive(Debug)]
pub struct Replacement {
    file: File,
    /// A device, a pipe or a standard stream is written in place and has none.
    destination: Option<PathBuf>,
}

impl Replacement {
    /// Starts a file that will replace whatever `path` names or links to.
    pub fn create(path: &Path) -> io::Result<Self> {
        if path.metadata().is_ok_and(|existing| !existing.is_file()) {
            return Ok(Self { file: File::create(path)?, destination: None });
        }
        // `/dev/stdout` may lead to a file that the shell has opened to append to.
        let mut streams = [Handle::stdout(), Handle::stderr()].into_iter().flatten();
        let named = Handle::from_path(path).ok();
        if let Some(stream) = streams.find(|stream| Some(stream) == named.as_ref()) {
            return Ok(Self { file: stream.as_file().try_clone()?, destination: None });
        }
        let destination = Self::destination(path)?;
        let file = tempfile::tempfile_in(folder_of(&destination))?;
        Ok(Self { file, destination: Some(destination) })
    }

    /// The path without links at which a file written to `path` ends up. It need not exist yet.
    pub fn destination(path: &Path) -> io::Result<PathBuf> {
        let missing = match path.canonicalize() {
            Err(error) if error.kind() == ErrorKind::NotFound => error,
            found => return found,
        };
        let path = path::absolute(path)?;
        let names_folder = path.to_string_lossy().ends_with(path::is_separator);
        let name = path.file_name().filter(|_| !names_folder).ok_or(missing)?;
        let folder = folder_of(&path).canonicalize()?;
        // A loop of links has failed above, with another error.
        match fs::read_link(&path) {
            Ok(target) => Self::destination(&folder.join(target)),
            Err(_) => Ok(folder.join(name)),
        }
    }

    /// Gives the file its name, and the owner and permissions of the file that had the name.
    pub fn commit(mut self) -> io::Result<()> {
        let Some(path) = &self.destination else { return Ok(()) };
        take_over_access(&self.file, path)?;
        self.file.sync_all()?;
        // Only a rename replaces a file in one step, so there is a second name for a moment.
        #[cfg(unix)]
        let _deferred = signals::Deferred::new();
        let mut names = tempfile::Builder::new();
        names.prefix(".terrace-").suffix(".part");
        if let Ok(linked) = names.make_in(folder_of(path), |name| link(&self.file, name)) {
            return Ok(linked.persist(path)?);
        }
        let mut copy = names.make_in(folder_of(path), |name| File::create_new(name))?;
        take_over_access(copy.as_file(), path)?;
        self.file.rewind()?;
        io::copy(&mut self.file, copy.as_file_mut())?;
        copy.as_file().sync_all()?;
        copy.persist(path)?;
        Ok(())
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

fn folder_of(path: &Path) -> &Path {
    path.parent().expect("it is the absolute path of a file")
}

/// Names a file that has no name. Only Linux can, and not on every file system.
fn link(file: &File, name: &Path) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    {
        use rustix::fs::{AtFlags, CWD, linkat};
        let open = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(file));
        Ok(linkat(CWD, open, CWD, name, AtFlags::SYMLINK_FOLLOW)?)
    }
    #[cfg(not(target_os = "linux"))]
    Err(io::Error::new(ErrorKind::Unsupported, format!("{file:?} cannot become {name:?}")))
}

/// Gives `file` the owner, group and permissions of the file at `old`, if there is one.
fn take_over_access(file: &File, old: &Path) -> io::Result<()> {
    let Ok(metadata) = old.metadata() else { return Ok(()) };
    #[cfg(unix)]
    {
        use std::os::unix::fs::{MetadataExt, fchown};
        // A member of the group may set it, but only root may set the owner.
        fchown(file, None, Some(metadata.gid())).ok();
        fchown(file, Some(metadata.uid()), None).ok();
    }
    #[cfg(target_os = "linux")]
    {
        use rustix::fs::{XattrFlags, fremovexattr, fsetxattr, getxattr};
        const ACL: &str = "system.posix_acl_access";
        let mut acl = vec![0; 1 << 16];
        match getxattr(old, ACL, &mut acl[..]) {
            Ok(length) => fsetxattr(file, ACL, &acl[..length], XattrFlags::empty())?,
            // The new file may have inherited a list from its folder.
            Err(_) => fremovexattr(file, ACL).unwrap_or_default(),
        }
    }
    // A file system with one mode for all its files refuses to be told so.
    if file.metadata()?.permissions() == metadata.permissions() {
        return Ok(());
    }
    file.set_permissions(metadata.permissions())
}

#[cfg(all(test, unix))]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_file_that_cannot_be_linked_is_copied_with_the_same_result() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("rows");
        fs::write(&path, "old").unwrap();
        fs::set_permissions(&path, PermissionsExt::from_mode(0o640)).unwrap();
        // A deleted file is what a file system without O_TMPFILE provides.
        let file = tempfile::NamedTempFile::new_in(&folder).unwrap().into_file();
        let mut replacement = Replacement { file, destination: Some(path.clone()) };
        replacement.write_all(b"new").unwrap();
        replacement.commit().unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), "new");
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o640);
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    }
}
