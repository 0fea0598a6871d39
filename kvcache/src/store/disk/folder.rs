//! The folder of the disk tier: the names of its files, who has them open, and listing them.
//!
//! A server has a shared lock on each pool that it uses, so a pool that can be locked has no user.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use super::journal::Journal;
use super::slots::{DISK_VERSION, Slots, allocated, open_private};
use crate::{Bytes, Namespace};

/// The file of one worker, open and not yet changed.
pub struct DiskFile {
    pub(super) path: PathBuf,
    pub(super) file: File,
    pub(super) namespace: [u8; 32],
}

impl DiskFile {
    /// Opens the file in `folder` that this worker of each server with this namespace uses.
    pub fn open(folder: &Path, namespace: &Namespace, worker: usize) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        let path = folder.join(format!("{}{worker}.kv", prefix(namespace)));
        Ok(Self { file: open_private(&path)?, path, namespace: namespace.digest() })
    }

    /// The disk space that it takes already.
    pub fn allocated(&self) -> io::Result<Bytes> {
        allocated(&self.file)
    }
}

/// A pool's file, as it was found.
#[derive(Clone, Debug)]
pub struct PoolFile {
    /// Where it is.
    pub path: PathBuf,
    /// What its last server called the model. Version 0.1.0 did not say.
    pub model: Option<String>,
    /// The disk space that it takes.
    pub bytes: Bytes,
    /// The blocks that it lists.
    pub blocks: usize,
    /// Whether a server has it open.
    pub in_use: bool,
}

impl PoolFile {
    /// Those in a folder, by name. A folder that does not exist has none.
    pub fn list(folder: &Path) -> io::Result<Vec<Self>> {
        let describe = |path: PathBuf| {
            let file = File::open(&path)?;
            let (bytes, in_use) = (allocated(&file)?, !is_unused(&file)?);
            let blocks = match Slots::block_bytes_of(&file) {
                Some(block_bytes) => {
                    let slots = Slots::new(&path, file, block_bytes)?;
                    (0..slots.count()?).filter_map(|slot| slots.label(slot)).count()
                }
                None => 0,
            };
            Ok(Self { model: Journal::name(&path), path, bytes, blocks, in_use })
        };
        pools(folder)?.into_iter().map(describe).collect()
    }
}

/// The files of a namespace that version 0.1.0 gave to further servers, which now share the first.
pub fn unshared_files(
    folder: &Path,
    namespace: &Namespace,
    workers: usize,
) -> io::Result<Vec<PathBuf>> {
    let is_unshared = |path: &PathBuf| {
        let stem = path.file_stem().and_then(|stem| stem.to_str());
        let worker = stem.and_then(|stem| stem.strip_prefix(&prefix(namespace))?.parse().ok());
        worker.is_some_and(|worker: usize| worker >= workers) && !Journal::path(path).exists()
    };
    Ok(pools(folder)?.into_iter().filter(is_unshared).collect())
}

/// Whether no other handle has a lock on a file.
pub(super) fn is_unused(file: &File) -> io::Result<bool> {
    match file.try_lock() {
        Ok(()) => file.unlock().map(|()| true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

fn prefix(namespace: &Namespace) -> String {
    format!("v{DISK_VERSION}-{}-", &blake3::Hash::from(namespace.digest()).to_hex()[..16])
}

/// The files with a pool's name, and no others.
fn pools(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries?,
    };
    let is_pool = |name: &str| {
        let parts = name.strip_prefix(&format!("v{DISK_VERSION}-"))?.strip_suffix(".kv")?;
        let (namespace, worker) = parts.split_once('-').filter(|(digest, _)| digest.len() == 16)?;
        u64::from_str_radix(namespace, 16).ok().and(worker.parse::<usize>().ok())
    };
    let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.retain(|path| path.file_name().and_then(|name| is_pool(name.to_str()?)).is_some());
    paths.sort();
    Ok(paths)
}
