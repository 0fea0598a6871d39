//! The disk tier: one file of fixed slots, each of which proves its own contents.
//!
//! There is no index to keep consistent. A slot is a label and a block, and the label's checksum
//! covers the hash and the block, so whatever a crash or a bad disk leaves is found when it is
//! read. Reads go through a memory map. Writes do not, because a full disk would then end the
//! process.

use std::cmp::Reverse;
use std::fs::{File, OpenOptions, TryLockError};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use memmap2::{MmapOptions, MmapRaw};

use crate::{BlockHash, BlockId, Bytes, Namespace};

/// The version of the file format. It is part of each file's name.
pub const DISK_VERSION: u32 = 1;

const MAGIC: &[u8; 12] = b"TERRACE KV\r\n";
const HEADER_BYTES: usize = 64;
const LABEL_BYTES: usize = 64;

/// What stands before each block.
struct Label {
    hash: BlockHash,
    /// The transfer that wrote it, from 1, and its place in that. Higher places are nearer the tail.
    transfer: u64,
    place: u32,
    checksum: u32,
}

impl Label {
    fn parse(bytes: &[u8; LABEL_BYTES]) -> Self {
        fn at<const N: usize>(bytes: &[u8], start: usize) -> [u8; N] {
            std::array::from_fn(|index| bytes[start + index])
        }
        Self {
            hash: BlockHash::from_bytes(at(bytes, 0)),
            transfer: u64::from_le_bytes(at(bytes, 32)),
            place: u32::from_le_bytes(at(bytes, 40)),
            checksum: u32::from_le_bytes(at(bytes, 44)),
        }
    }

    fn bytes(&self) -> Vec<u8> {
        let (place, checksum) = (self.place.to_le_bytes(), self.checksum.to_le_bytes());
        [&self.hash.to_bytes()[..], &self.transfer.to_le_bytes(), &place, &checksum, &[0; 16]]
            .concat()
    }
}

fn checksum(hash: BlockHash, block: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&hash.to_bytes());
    hasher.update(block);
    hasher.finalize()
}

/// The open file of one worker.
pub struct DiskStore {
    path: PathBuf,
    file: Mutex<File>,
    map: MmapRaw,
    block_bytes: usize,
    transfers: AtomicU64,
}

/// The file of one worker, locked and not yet changed.
pub struct DiskFile {
    path: PathBuf,
    file: File,
    digest: [u8; 32],
}

impl DiskFile {
    /// Takes the first file in `folder` for this namespace that no other worker has, or a new one.
    pub fn claim(folder: &Path, namespace: &Namespace) -> io::Result<Self> {
        let (path, file) = claim(folder, namespace)?;
        Ok(Self { path, file, digest: namespace.digest() })
    }

    /// The disk space that it takes already. Slots that were never written take none.
    pub fn allocated(&self) -> io::Result<Bytes> {
        let metadata = self.file.metadata()?;
        #[cfg(unix)]
        let bytes = 512 * std::os::unix::fs::MetadataExt::blocks(&metadata);
        #[cfg(not(unix))]
        let bytes = metadata.len();
        Ok(Bytes(bytes))
    }

    /// The most blocks that a file of this size holds.
    pub fn blocks_within(size: Bytes, block_bytes: Bytes) -> u64 {
        size.0.saturating_sub(HEADER_BYTES as u64) / (LABEL_BYTES as u64 + block_bytes.0)
    }
}

impl DiskStore {
    /// Makes a pool of `blocks` in a file, which is cut short if it is longer. Also returns the
    /// blocks that it seems to hold, the first to evict first.
    pub fn open(
        DiskFile { path, mut file, digest }: DiskFile,
        block_bytes: usize,
        blocks: u32,
    ) -> io::Result<(Self, Vec<(BlockId, BlockHash)>)> {
        let len = (LABEL_BYTES + block_bytes).checked_mul(blocks as usize);
        let len = HEADER_BYTES + len.ok_or(io::ErrorKind::FileTooLarge)?;
        let (version, size) = (DISK_VERSION.to_le_bytes(), (block_bytes as u64).to_le_bytes());
        let header = [&MAGIC[..], &version, &digest, &size, &[0; 8]].concat();
        let mut found = [0; HEADER_BYTES];
        if file.read_exact(&mut found).is_err() || found[..] != header {
            // The slots vouch for themselves, so they outlive a damaged header. If the disk is
            // full, every write will say so.
            let _ = file.rewind().and_then(|()| file.write_all(&header));
        }
        let stored = file.metadata()?.len().min(len as u64);
        file.set_len(stored)?;

        let mut labels = Vec::new();
        for id in 0..(stored as usize).saturating_sub(HEADER_BYTES) / (LABEL_BYTES + block_bytes) {
            let mut bytes = [0; LABEL_BYTES];
            file.seek(SeekFrom::Start((HEADER_BYTES + id * (LABEL_BYTES + block_bytes)) as u64))?;
            let label = file.read_exact(&mut bytes).map(|()| Label::parse(&bytes));
            labels.extend(label.ok().filter(|l| l.transfer > 0).map(|l| (BlockId(id as u32), l)));
        }
        labels.sort_by_key(|(_, label)| (label.transfer, Reverse(label.place)));
        // A damaged label may hold any number.
        let latest = labels.iter().map(|(_, label)| label.transfer).rfind(|&n| n < 1 << 48);
        let store = Self {
            path,
            map: MmapOptions::new().len(len).map_raw_read_only(&file)?,
            file: Mutex::new(file),
            block_bytes,
            transfers: AtomicU64::new(latest.unwrap_or(0)),
        };
        Ok((store, labels.into_iter().map(|(id, label)| (id, label.hash)).collect()))
    }

    /// Its file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Writes the block at `place` in a transfer. Place 0 begins a new transfer.
    pub fn write(
        &self,
        id: BlockId,
        hash: BlockHash,
        place: usize,
        block: &[u8],
    ) -> io::Result<()> {
        assert_eq!(block.len(), self.block_bytes);
        let new = u64::from(place == 0);
        let transfer = self.transfers.fetch_add(new, Ordering::Relaxed) + new;
        let label = Label { hash, transfer, place: place as u32, checksum: checksum(hash, block) };
        let (start, mut file) = (self.start(id) as u64, self.file());
        // The label goes last, so that a new slot is not listed before it is whole.
        file.seek(SeekFrom::Start(start + LABEL_BYTES as u64))?;
        file.write_all(block)?;
        file.seek(SeekFrom::Start(start))?;
        file.write_all(&label.bytes())
    }

    /// Reads a block into `out`. It fails unless the slot holds an intact block of that hash.
    pub fn read(&self, id: BlockId, hash: BlockHash, out: &mut [u8]) -> io::Result<()> {
        assert_eq!(out.len(), self.block_bytes);
        let (start, len) = (self.start(id), LABEL_BYTES + self.block_bytes);
        // Touching a page that is past the file's end, or unreadable, would end the process.
        if self.file().metadata()?.len() < (start + len) as u64 {
            return Err(io::Error::other("the file was cut short"));
        }
        #[cfg(target_os = "linux")]
        match self.map.advise_range(memmap2::Advice::PopulateRead, start, len) {
            // Kernels before 5.14 do not know this advice.
            Err(error) if error.kind() != io::ErrorKind::InvalidInput => return Err(error),
            _ => {}
        }
        let mut label = [0; LABEL_BYTES];
        // SAFETY: the slot is within the map and the file. It is copied before it is looked at.
        unsafe {
            let slot = self.map.as_ptr().add(start);
            slot.copy_to(label.as_mut_ptr(), LABEL_BYTES);
            slot.add(LABEL_BYTES).copy_to(out.as_mut_ptr(), out.len());
        }
        match Label::parse(&label) {
            label if label.hash == hash && label.checksum == checksum(hash, out) => Ok(()),
            _ => Err(io::Error::other("a block fails its checksum")),
        }
    }

    fn start(&self, id: BlockId) -> usize {
        let start = HEADER_BYTES + id.index() * (LABEL_BYTES + self.block_bytes);
        assert!(start < self.map.len(), "outside the disk pool");
        start
    }

    fn file(&self) -> std::sync::MutexGuard<'_, File> {
        self.file.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }
}

fn claim(folder: &Path, namespace: &Namespace) -> io::Result<(PathBuf, File)> {
    std::fs::create_dir_all(folder)?;
    let mut options = OpenOptions::new();
    options.read(true).write(true).create(true);
    // Keys and values give away the prompts that they came from.
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    let digest = blake3::Hash::from(namespace.digest()).to_hex();
    let mut worker = 0;
    loop {
        let path = folder.join(format!("v{DISK_VERSION}-{}-{worker}.kv", &digest[..16]));
        let file = options.open(&path)?;
        match file.try_lock() {
            Ok(()) => return Ok((path, file)),
            Err(TryLockError::WouldBlock) => worker += 1,
            Err(TryLockError::Error(error)) => return Err(error),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hash(byte: u8) -> BlockHash {
        BlockHash::from_bytes([byte; 32])
    }

    fn open(folder: &Path, model: &[u8], blocks: u32) -> (DiskStore, Vec<(BlockId, BlockHash)>) {
        let file = DiskFile::claim(folder, &Namespace::new(model, "", "", 16)).unwrap();
        DiskStore::open(file, 100, blocks).unwrap()
    }

    /// A chain of three blocks in slots 2, 0 and 3.
    fn filled(folder: &Path) -> DiskStore {
        let (store, _) = open(folder, b"a", 4);
        for (place, (slot, byte)) in [(2, 1), (0, 2), (3, 3)].into_iter().enumerate() {
            store.write(BlockId(slot), hash(byte), place, &[byte; 100]).unwrap();
        }
        store
    }

    #[test]
    fn blocks_outlive_the_store_and_come_back_tail_first_in_a_pool_of_any_size() {
        let folder = tempfile::tempdir().unwrap();
        drop(filled(folder.path()));
        let listed = [(3, 3), (0, 2), (2, 1)].map(|(slot, byte)| (BlockId(slot), hash(byte)));
        assert_eq!(open(folder.path(), b"a", 9).1, listed);
        let ((store, found), mut block) = (open(folder.path(), b"a", 3), [0; 100]);
        store.read(BlockId(0), hash(2), &mut block).unwrap();
        assert_eq!((&found[..], block), (&listed[1..], [2; 100]));
    }

    #[test]
    fn another_model_or_a_second_worker_gets_a_file_of_its_own() {
        let folder = tempfile::tempdir().unwrap();
        let first = filled(folder.path());
        assert_eq!(open(folder.path(), b"a", 4).1, []);
        drop(first);
        assert_eq!(open(folder.path(), b"b", 4).1, []);
        assert_eq!(open(folder.path(), b"a", 4).1.len(), 3);
    }

    #[test]
    fn no_damaged_byte_and_no_cut_gives_a_wrong_block() {
        let folder = tempfile::tempdir().unwrap();
        let path = filled(folder.path()).path().to_owned();
        let whole = std::fs::read(&path).unwrap();
        for at in 0..whole.len() {
            let mut flipped = whole.clone();
            flipped[at] ^= 0x10;
            for (bytes, at_least) in [(&flipped[..], 2), (&whole[..at], 0)] {
                std::fs::write(&path, bytes).unwrap();
                let ((store, found), mut block) = (open(folder.path(), b"a", 4), [0; 100]);
                let intact = found.iter().filter(|&&(id, hash)| {
                    let read = store.read(id, hash, &mut block).is_ok();
                    assert!(!read || block == [hash.to_bytes()[0]; 100], "byte {at}");
                    read
                });
                assert!(intact.count() >= at_least, "byte {at}");
            }
        }
    }

    #[test]
    fn a_file_that_is_cut_short_while_open_gives_an_error() {
        let folder = tempfile::tempdir().unwrap();
        let store = filled(folder.path());
        File::create(store.path()).unwrap();
        assert!(store.read(BlockId(3), hash(3), &mut [0; 100]).is_err());
    }

    #[test]
    fn version_1_keeps_its_layout() {
        let folder = tempfile::tempdir().unwrap();
        let path = filled(folder.path()).path().to_owned();
        let file = std::fs::read(&path).unwrap();
        assert_eq!((&file[..16], file.len()), (&b"TERRACE KV\r\n\x01\0\0\0"[..], 64 + 4 * 164));
        let checksum = crc32fast::hash(&[2; 132]).to_le_bytes();
        let label = [&[2; 32][..], &[1, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0], &checksum, &[0; 16]];
        assert_eq!(file[64..228], [&label.concat()[..], &[2; 100]].concat());
    }
}
