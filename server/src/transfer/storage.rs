//! The memory behind each place, and copies into and out of it.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use terrace_kvcache::store::{Copier, Device, DiskStore, Memory, Span};
use terrace_kvcache::{BlockHash, BlockId, Place, RankId, Tier, Transfer};

/// What goes to or from a disk or a peer at once, unless one block is larger.
const STAGE_BYTES: usize = 4 << 20;
/// The most blocks in that, so that the list of their hashes stays small.
pub(crate) const STAGE_BLOCKS: usize = 512;
/// Adjacent blocks are merged into copies of up to this size. Longer ones gain little, and would
/// hold up the small copies of a step.
const SPAN_BYTES: usize = 8 << 20;

pub(crate) struct RankStorage {
    pub(crate) device: Arc<dyn Device>,
    /// The rank's own blocks, then those that it lends.
    pub(crate) pool: Memory,
    pub(crate) first_lent: usize,
    pub(crate) host: Memory,
    pub(crate) disk: Option<Arc<DiskStore>>,
}

pub(crate) struct Storage {
    pub(crate) block_bytes: usize,
    pub(crate) layers: usize,
    pub(crate) ranks: Vec<RankStorage>,
}

impl Storage {
    /// The blocks that a [`Stage`] holds.
    pub(crate) fn stage_blocks(&self) -> usize {
        (STAGE_BYTES / self.block_bytes).clamp(1, STAGE_BLOCKS)
    }

    pub(super) fn disk(&self, rank: RankId) -> &DiskStore {
        self.ranks[rank.index()].disk.as_ref().expect("a rank with disk blocks has a file")
    }

    /// The bytes of a block that hold these layers, or all. A hybrid model's block is no multiple of
    /// its layers.
    fn bytes_of(&self, layers: Option<Range<usize>>) -> Range<usize> {
        let Range { start, end } = layers.unwrap_or(0..self.layers);
        start * self.block_bytes / self.layers..end * self.block_bytes / self.layers
    }

    /// The address of some bytes of a block in memory.
    fn address(&self, place: Place, id: BlockId, part: &Range<usize>) -> usize {
        let rank = |rank: RankId| &self.ranks[rank.index()];
        let (memory, first) = match place {
            Place::Device(id) => (&rank(id).pool, 0),
            Place::Lent(id) => (&rank(id).pool, rank(id).first_lent),
            Place::Host(id) => (&rank(id).host, 0),
            _ => unreachable!("{place:?} is not in memory"),
        };
        let start = (first + id.index()) * self.block_bytes;
        memory.address(start + part.start..start + part.end)
    }
}

/// One thread's means of copying: a copier, and a buffer for blocks on their way to or from a disk
/// or a peer. Nothing reaches a pool before it has been checked there.
///
/// A copy that is given `other` uses that memory, which may be on the device, in place of the buffer.
pub(crate) struct Stage {
    storage: Arc<Storage>,
    copier: Box<dyn Copier>,
    buffer: Memory,
}

impl Stage {
    pub(crate) fn new(storage: Arc<Storage>, rank: RankId) -> io::Result<Self> {
        let device = &storage.ranks[rank.index()].device;
        let buffer = device.host_memory(storage.stage_blocks() * storage.block_bytes)?;
        Ok(Self { copier: device.copier()?, buffer, storage })
    }

    /// The first `blocks` blocks of the buffer.
    pub(crate) fn buffer(&mut self, blocks: usize) -> &mut [u8] {
        // SAFETY: the buffer is this stage's alone, and no copy outlasts its call.
        unsafe { self.buffer.bytes_mut(0..blocks * self.storage.block_bytes) }
    }

    /// Copies blocks from memory to the buffer.
    ///
    /// # Safety
    /// Nothing may write those blocks meanwhile.
    pub(crate) unsafe fn gather(
        &mut self,
        place: Place,
        ids: &[BlockId],
        other: Option<&Memory>,
    ) -> io::Result<()> {
        let spans =
            self.beside(place, ids, other).map(|(from, to, len)| Span { from, to, len }).collect();
        // SAFETY: by the contract above.
        unsafe { self.copy(spans) }
    }

    /// Copies blocks from a rank's tiers to the buffer, and says how many leading ones are intact.
    ///
    /// # Safety
    /// Nothing may write those in memory meanwhile.
    pub(crate) unsafe fn collect(
        &mut self,
        rank: RankId,
        blocks: &[(Tier, BlockId)],
        hashes: &[BlockHash],
        other: Option<&Memory>,
    ) -> io::Result<usize> {
        let (storage, mut spans, mut intact) = (self.storage.clone(), Vec::new(), 0);
        let len = storage.block_bytes;
        for (&(tier, id), &hash) in blocks.iter().zip(hashes) {
            let to = other.unwrap_or(&self.buffer).address(intact * len..(intact + 1) * len);
            if tier != Tier::Disk {
                let place =
                    if tier == Tier::Host { Place::Host(rank) } else { Place::Device(rank) };
                let from = storage.address(place, id, &(0..len));
                spans.push(Span { from, to, len });
            } else {
                let at = if other.is_some() { 0 } else { intact };
                if storage.disk(rank).read(hash, &mut self.buffer(at + 1)[at * len..]).is_err() {
                    break;
                } else if other.is_some() {
                    // SAFETY: the buffer is this stage's alone, and `other` is the caller's.
                    unsafe {
                        self.copy(vec![Span { from: self.buffer.address(0..len), to, len }])?
                    };
                }
            }
            intact += 1;
        }
        // SAFETY: by the contract above.
        unsafe { self.copy(spans) }.map(|()| intact)
    }

    /// Copies blocks from the buffer to memory.
    ///
    /// # Safety
    /// Nothing may touch those blocks meanwhile.
    pub(crate) unsafe fn scatter(
        &mut self,
        place: Place,
        ids: &[BlockId],
        other: Option<&Memory>,
    ) -> io::Result<()> {
        let spans =
            self.beside(place, ids, other).map(|(to, from, len)| Span { from, to, len }).collect();
        // SAFETY: by the contract above.
        unsafe { self.copy(spans) }
    }

    /// Carries out a transfer between two places in memory, with no buffer between them.
    ///
    /// # Safety
    /// The cache must have asked for it, and not yet heard of its end.
    pub(super) unsafe fn direct(&mut self, transfer: &Transfer) -> io::Result<()> {
        let storage = &self.storage;
        let part = storage.bytes_of(transfer.layers.clone());
        let spans = transfer.blocks.iter().map(|block| Span {
            from: storage.address(transfer.from, block.from, &part),
            to: storage.address(transfer.to, block.to, &part),
            len: part.len(),
        });
        let spans = spans.collect();
        // SAFETY: the cache pins both ends of a transfer.
        unsafe { self.copy(spans) }
    }

    /// The address of each block, that of its place in the buffer, and its length.
    fn beside(
        &self,
        place: Place,
        ids: &[BlockId],
        other: Option<&Memory>,
    ) -> impl Iterator<Item = (usize, usize, usize)> {
        let len = self.storage.block_bytes;
        ids.iter().enumerate().map(move |(at, &id)| {
            let staged = other.unwrap_or(&self.buffer).address(at * len..(at + 1) * len);
            (self.storage.address(place, id, &(0..len)), staged, len)
        })
    }

    /// # Safety
    /// As for [`Copier::copy`].
    unsafe fn copy(&mut self, spans: Vec<Span>) -> io::Result<()> {
        // SAFETY: merging changes no byte's source or target.
        unsafe { self.copier.copy(&merged(spans)) }
    }
}

fn merged(mut spans: Vec<Span>) -> Vec<Span> {
    spans.sort_unstable_by_key(|span| span.from);
    spans.dedup_by(|next, run| {
        let follows = (run.from + run.len, run.to + run.len) == (next.from, next.to);
        let merges = follows && run.len + next.len <= SPAN_BYTES;
        run.len += if merges { next.len } else { 0 };
        merges
    });
    spans
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_of_a_block_is_copied_whatever_the_number_of_layers() {
        let storage = Storage { block_bytes: 4096, layers: 30, ranks: Vec::new() };
        assert_eq!(storage.bytes_of(None), 0..4096);
        let [first, rest] = [0..7, 7..30].map(|layers| storage.bytes_of(Some(layers)));
        assert_eq!((first.start, first.end, rest.end), (0, rest.start, 4096));
    }

    #[test]
    fn only_spans_that_follow_each_other_at_both_ends_merge() {
        let span = |(from, to, len)| Span { from, to, len };
        let spans = [(20, 120, 10), (0, 100, 10), (30, 200, 10), (10, 110, 10), (50, 210, 10)];
        assert_eq!(
            merged(spans.map(span).into()),
            [(0, 100, 30), (30, 200, 10), (50, 210, 10)].map(span)
        );
    }
}
