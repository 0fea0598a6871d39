//! The file by which the servers that share a disk pool tell each other which slots have changed.
//!
//! It is a count, the model's name, and a ring of the latest entries. It says only where to look: the
//! labels say what is there. So a server that has missed entries, or finds the file damaged, reads
//! all labels again and loses nothing.

use std::fs::{File, TryLockError};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::slots::open_private;

const NAME_START: u64 = 8;
const NAME_BYTES: usize = 248;
const RING_START: u64 = NAME_START + NAME_BYTES as u64;
const RING_ENTRIES: u64 = 1 << 20;
/// An entry is a slot, which is below this, plus `CLAIM`, `USE` or nothing.
pub(super) const MAX_SLOTS: u32 = 1 << 30;
const CLAIM: u32 = 2 * MAX_SLOTS;
const USE: u32 = MAX_SLOTS;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Entry {
    /// A server is about to write this slot.
    Claimed(u32),
    /// The slot has a new label.
    Changed(u32),
    /// A request has used its block again.
    Used(u32),
}

pub(super) struct Journal {
    file: File,
    /// How many entries it has read or written.
    seen: u64,
}

/// A journal that is locked against other servers. The lock ends with this, or with the process.
pub(super) struct Locked<'a>(&'a mut Journal);

impl Journal {
    /// Where the journal of the pool in this file is.
    pub(super) fn path(pool: &Path) -> PathBuf {
        pool.with_extension("journal")
    }

    pub(super) fn open(pool: &Path) -> io::Result<Self> {
        Ok(Self { file: open_private(&Self::path(pool))?, seen: 0 })
    }

    /// The name that [`set_name`](Locked::set_name) gave the pool in this file.
    pub(super) fn name(pool: &Path) -> Option<String> {
        let mut head = [0; RING_START as usize];
        File::open(Self::path(pool)).ok()?.read_exact(&mut head).ok()?;
        let name = String::from_utf8_lossy(&head[NAME_START as usize..]);
        Some(name.trim_end_matches('\0').to_owned()).filter(|name| !name.is_empty())
    }

    pub(super) fn has_news(&mut self) -> bool {
        self.count() != self.seen
    }

    /// Fails if another server has the lock for longer than `patience`, as one that is stopped would.
    pub(super) fn lock(&mut self, patience: Duration) -> io::Result<Locked<'_>> {
        let start = Instant::now();
        loop {
            match self.file.try_lock() {
                Ok(()) => return Ok(Locked(self)),
                Err(TryLockError::Error(error)) => return Err(error),
                Err(TryLockError::WouldBlock) if start.elapsed() > patience => {
                    return Err(io::Error::other("another server keeps the pool locked"));
                }
                Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(1)),
            }
        }
    }

    fn count(&mut self) -> u64 {
        let mut bytes = [0; 8];
        self.read_at(0, &mut bytes).map_or(0, |()| u64::from_le_bytes(bytes))
    }

    fn read_at(&mut self, start: u64, out: &mut [u8]) -> io::Result<()> {
        self.file.seek(SeekFrom::Start(start))?;
        self.file.read_exact(out)
    }

    fn write_at(&mut self, start: u64, bytes: &[u8]) -> io::Result<()> {
        self.file.seek(SeekFrom::Start(start))?;
        self.file.write_all(bytes)
    }
}

impl Locked<'_> {
    pub(super) fn set_name(&mut self, name: &str) -> io::Result<()> {
        let mut bytes = name.as_bytes()[..name.floor_char_boundary(NAME_BYTES)].to_vec();
        bytes.resize(NAME_BYTES, 0);
        self.0.write_at(NAME_START, &bytes)
    }

    /// The entries since the last call, or `None` if some are lost.
    pub(super) fn news(&mut self) -> Option<Vec<Entry>> {
        let count = self.0.count();
        let seen = std::mem::replace(&mut self.0.seen, count);
        let new = count.checked_sub(seen).filter(|&new| new <= RING_ENTRIES)?;
        let mut bytes = vec![0; 4 * new as usize];
        let (start, before_end) = ring_run(seen, bytes.len());
        let (first, wrapped) = bytes.split_at_mut(before_end);
        self.0.read_at(start, first).and_then(|()| self.0.read_at(RING_START, wrapped)).ok()?;
        let entry = |bytes: &[u8; 4]| match u32::from_le_bytes(*bytes) {
            word @ CLAIM.. => Entry::Claimed(word - CLAIM),
            word @ USE.. => Entry::Used(word - USE),
            slot => Entry::Changed(slot),
        };
        Some(bytes.as_chunks().0.iter().map(entry).collect())
    }

    /// Adds entries, which its own [`news`](Self::news) will not give. It must have been read to its end.
    pub(super) fn append(&mut self, entries: impl IntoIterator<Item = Entry>) -> io::Result<()> {
        let word = |entry| match entry {
            Entry::Claimed(slot) => (slot + CLAIM).to_le_bytes(),
            Entry::Used(slot) => (slot + USE).to_le_bytes(),
            Entry::Changed(slot) => slot.to_le_bytes(),
        };
        let bytes: Vec<u8> = entries.into_iter().flat_map(word).collect();
        for bytes in bytes.chunks(4 * RING_ENTRIES as usize) {
            let (start, before_end) = ring_run(self.0.seen, bytes.len());
            self.0.write_at(start, &bytes[..before_end])?;
            self.0.write_at(RING_START, &bytes[before_end..])?;
            let count = self.0.seen.wrapping_add(bytes.len() as u64 / 4);
            self.0.write_at(0, &count.to_le_bytes())?;
            self.0.seen = count;
        }
        Ok(())
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        let _ = self.0.file.unlock();
    }
}

/// Where the entry after `count` others starts, and how many of `len` bytes fit before the ring ends.
fn ring_run(count: u64, len: usize) -> (u64, usize) {
    let index = count % RING_ENTRIES;
    (RING_START + 4 * index, len.min(4 * (RING_ENTRIES - index) as usize))
}
