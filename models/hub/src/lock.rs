//! The lock that every Hugging Face tool holds while it writes a blob.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::Path;
use std::time::Duration;

use same_file::Handle;

/// A thread that blocked on the lock could not be cancelled, so the lock is polled.
const POLL: Duration = Duration::from_millis(100);

/// Released when dropped, or when the process ends in any way.
pub(crate) struct Lock {
    _file: Handle,
}

impl Lock {
    /// Waits for as long as another process downloads `file`. `None` if the file system has no locks.
    pub(crate) async fn wait(path: &Path, file: &str) -> io::Result<Option<Self>> {
        fs::create_dir_all(path.parent().expect("it lies in the cache"))?;
        let mut announced = false;
        loop {
            let lock = open(path)?;
            match lock.try_lock() {
                Ok(()) => {
                    // Some tools delete the file as they let go, and a lock on that guards nothing.
                    let held = Handle::from_file(lock)?;
                    if Handle::from_path(path).is_ok_and(|named| named == held) {
                        return Ok(Some(Self { _file: held }));
                    }
                }
                Err(TryLockError::WouldBlock) if announced => {}
                Err(TryLockError::WouldBlock) => {
                    tracing::info!("waiting for another process, which is downloading {file}");
                    announced = true;
                }
                Err(TryLockError::Error(_)) => return Ok(None),
            }
            tokio::time::sleep(POLL).await;
        }
    }
}

fn open(path: &Path) -> io::Result<File> {
    let file = File::options().write(true).create(true).truncate(false).open(path)?;
    // Users who share a cache must be able to open each other's locks. Only the owner can see to it.
    #[cfg(unix)]
    file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o664)).ok();
    Ok(file)
}
