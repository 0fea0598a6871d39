//! Memory that several threads, or a device, use different parts of at once.

use std::any::Any;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use memmap2::{MmapOptions, MmapRaw};

/// A range of addresses, in main memory or on a device, that stays allocated while this exists.
///
/// Who may touch which block is decided by the [`Cache`](crate::Cache), not by borrowing.
#[derive(Clone)]
pub struct Memory {
    start: usize,
    len: usize,
    _owner: Arc<dyn Any + Send + Sync>,
}

impl Memory {
    /// The `len` bytes from the address `start`, which `owner` frees when it is dropped.
    pub fn new(start: usize, len: usize, owner: impl Any + Send + Sync) -> Self {
        Self { start, len, _owner: Arc::new(owner) }
    }

    /// Zeroed main memory, which becomes resident as it is written.
    pub fn anonymous(len: usize) -> io::Result<Self> {
        let map = MmapOptions::new().len(len.max(1)).map_anon()?;
        // A first copy into small pages spends most of its time on page faults.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        let map = MmapRaw::from(map);
        Ok(Self::new(map.as_mut_ptr().expose_provenance(), len, map))
    }

    /// The address of a range of its bytes.
    #[inline(always)]
    pub fn address(&self, bytes: Range<usize>) -> usize {
        assert!(bytes.start <= bytes.end && bytes.end <= self.len, "outside the memory");
        self.start + bytes.start
    }

    /// A range of its bytes.
    ///
    /// # Safety
    /// It must be main memory, and nothing may write those bytes while the slice is in use.
    #[inline(always)]
    pub unsafe fn bytes(&self, bytes: Range<usize>) -> &[u8] {
        let start = std::ptr::with_exposed_provenance(self.address(bytes.clone()));
        // SAFETY: the range is in bounds, and the caller vouches for the rest.
        unsafe { std::slice::from_raw_parts(start, bytes.len()) }
    }

    /// A range of its bytes, to write.
    ///
    /// # Safety
    /// It must be main memory, and nothing else may touch those bytes while the slice is in use.
    #[inline(always)]
    #[allow(clippy::mut_from_ref, reason = "the contract makes it exclusive")]
    pub unsafe fn bytes_mut(&self, bytes: Range<usize>) -> &mut [u8] {
        let start = std::ptr::with_exposed_provenance_mut(self.address(bytes.clone()));
        // SAFETY: as in `bytes`.
        unsafe { std::slice::from_raw_parts_mut(start, bytes.len()) }
    }
}

/// One contiguous copy between addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// The source.
    pub from: usize,
    /// The target.
    pub to: usize,
    /// The bytes.
    pub len: usize,
}

/// Copies among a kind of device and main memory, beside whatever the device computes.
pub trait Copier: Send {
    /// Returns when the copies have ended, even if one fails.
    ///
    /// # Safety
    /// Each span must lie in live [`Memory`] of this kind of device or of the host. Nothing else may
    /// write its source or touch its target meanwhile.
    unsafe fn copy(&mut self, spans: &[Span]) -> io::Result<()>;
}

/// What a backend offers for moving its blocks.
pub trait Device: Send + Sync {
    /// Its KV pool. A block is one contiguous run, in which the layers follow each other.
    fn pool(&self) -> Memory;

    /// Main memory that it copies to and from at full speed.
    fn host_memory(&self, len: usize) -> io::Result<Memory>;

    /// A copier for one thread.
    fn copier(&self) -> io::Result<Box<dyn Copier>>;
}

/// A device whose pool is in main memory.
#[derive(Clone)]
pub struct MainMemory(pub Memory);

impl Device for MainMemory {
    fn pool(&self) -> Memory {
        self.0.clone()
    }

    fn host_memory(&self, len: usize) -> io::Result<Memory> {
        Memory::anonymous(len)
    }

    fn copier(&self) -> io::Result<Box<dyn Copier>> {
        Ok(Box::new(self.clone()))
    }
}

impl Copier for MainMemory {
    unsafe fn copy(&mut self, spans: &[Span]) -> io::Result<()> {
        for span in spans {
            let from = std::ptr::with_exposed_provenance::<u8>(span.from);
            // SAFETY: by the contract of this method.
            unsafe { from.copy_to(std::ptr::with_exposed_provenance_mut(span.to), span.len) };
        }
        Ok(())
    }
}
