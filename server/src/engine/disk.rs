//! Opens the disk pool of each worker, if all of them fit the disk.

use std::io;
use std::path::Path;
use std::sync::Arc;

use terrace_kvcache::Bytes;
use terrace_kvcache::store::{DiskFile, DiskStore, blocks_within, unshared_files};
use terrace_model::{BackendError, ModelInfo, Result};

use super::ClusterOptions;
use super::memory::suggestion;
use super::options::MAX_BLOCKS;

/// One pool for each worker, or none without `--kv-disk`. `memory` is what the other tiers leave.
pub(super) fn open(
    info: &ModelInfo,
    cluster: &ClusterOptions,
    memory: Bytes,
) -> Result<Vec<Arc<DiskStore>>> {
    let (folder, workers) = (&cluster.kv_disk_dir, cluster.workers.len() as u64);
    let blocks = cluster.kv_disk.blocks(info.block_size, info.block_bytes, info.groups);
    if blocks == 0 {
        return Ok(Vec::new());
    }
    let failed = |error: io::Error| {
        BackendError(format!("cannot keep a disk pool in {}: {error}", folder.display()))
    };
    let claim = |worker| DiskFile::open(folder, &info.namespace(), worker);
    let files: Vec<_> =
        (0..cluster.workers.len()).map(claim).collect::<io::Result<_>>().map_err(failed)?;
    let held = files.iter().map(|file| Ok(file.allocated()?.0)).sum::<io::Result<u64>>();
    let (held, mut free) = (held.map_err(failed)?, fs4::available_space(folder).map_err(failed)?);
    let mut kind = "";
    if is_in_memory(folder).map_err(failed)? {
        (free, kind) = (free.min(memory.0), ", which is in main memory,");
    }
    // This comes before any file is cut to size, so a refusal loses nothing.
    let most = blocks_within(Bytes(free.saturating_add(held) / workers), info.block_bytes);
    if blocks > most {
        let each = if workers > 1 { format!(" for each of {workers} workers") } else { "".into() };
        return Err(BackendError(format!(
            "a disk pool of {}{each} does not fit: {}{kind} has {} free, and the pool's files hold \
             {} already; what fits is --kv-disk {}",
            Bytes(blocks.saturating_mul(info.block_bytes.0)),
            folder.display(),
            Bytes(free),
            Bytes(held),
            suggestion(most * info.block_bytes.0)
        )));
    }
    let blocks = blocks.min(MAX_BLOCKS) as u32;
    let block_bytes = info.block_bytes.0 as usize;
    let open = |file| DiskStore::open(file, block_bytes, blocks, &cluster.model_name).map(Arc::new);
    let stores: Vec<_> = files.into_iter().map(open).collect::<io::Result<_>>().map_err(failed)?;
    for path in unshared_files(folder, &info.namespace(), stores.len()).map_err(failed)? {
        if !stores[0].absorb(&path).unwrap_or(false) {
            tracing::warn!(
                "{} is from another server of version 0.1.0; it joins the shared pool at a start with room for it in --kv-disk",
                path.display()
            );
        }
    }
    Ok(stores)
}

/// Whether the files in a folder take main memory, as those in `/dev/shm` do.
#[cfg(target_os = "linux")]
fn is_in_memory(folder: &Path) -> io::Result<bool> {
    const TMPFS_MAGIC: rustix::fs::FsWord = 0x0102_1994;
    Ok(rustix::fs::statfs(folder)?.f_type == TMPFS_MAGIC)
}

#[cfg(not(target_os = "linux"))]
fn is_in_memory(_: &Path) -> io::Result<bool> {
    Ok(false)
}
