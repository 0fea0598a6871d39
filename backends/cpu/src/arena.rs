//! Memory for packed weights, in huge pages where the system has them.
//!
//! Decoding streams through every weight once a token. With small pages it would miss the TLB, and
//! restart the hardware prefetcher, every 4 KiB.

use std::cell::RefCell;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use memmap2::{MmapOptions, MmapRaw};

/// Address space reserved at a time. Only what is written becomes resident.
const RESERVE: usize = 256 << 20;
const ALIGN: usize = 64;

#[derive(Default)]
pub(crate) struct Arena {
    /// The latest mapping, and how much of it is taken.
    open: RefCell<Option<(Arc<MmapRaw>, usize)>>,
}

/// Zeroed, cache-line-aligned bytes that nothing else refers to.
pub(crate) struct Region {
    map: Arc<MmapRaw>,
    range: Range<usize>,
}

impl Arena {
    pub(crate) fn allocate(&self, len: usize) -> io::Result<Region> {
        let (map, start) = match self.open.take() {
            Some((map, used)) if used + len <= map.len() => (map, used),
            _ => {
                let map = MmapOptions::new().len(len.max(RESERVE)).map_anon()?;
                #[cfg(target_os = "linux")]
                let _ = map.advise(memmap2::Advice::HugePage);
                (Arc::new(map.into()), 0)
            }
        };
        self.open.replace(Some((Arc::clone(&map), (start + len).next_multiple_of(ALIGN))));
        Ok(Region { map, range: start..start + len })
    }
}

impl Region {
    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: the range lies in the mapping, and belongs to this region alone.
        unsafe {
            std::slice::from_raw_parts(self.map.as_ptr().add(self.range.start), self.range.len())
        }
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`, and the region is borrowed exclusively.
        unsafe {
            std::slice::from_raw_parts_mut(
                self.map.as_mut_ptr().add(self.range.start),
                self.range.len(),
            )
        }
    }
}
