//! The blocks of one memory: who holds them, their hashes, and which to evict next.
//!
//! A block is in exactly one state. *Free*: it holds nothing. *Held*: at least one holder refers to
//! it, and it is never evicted. *Cached*: it has a hash and no holder, and can be evicted.
//! *Withdrawn*: its memory is gone. A hash can be matched only once the contents are complete.
//!
//! | A block that is | |
//! | --- | --- |
//! | Spent | Has been passed on to the next tier, or given up, and is the next to be reused |
//! | Spare | Is a window block that was never worth keeping, and counts as spent |
//! | Duplicate | Is in a lower tier, and on a device too |
//! | Expendable | Is free, or cached and spent: it can be allocated at once |
//! | Draining | Is held by transfers alone |
//! | Leaving | Is draining and spent, so it is about to be expendable |

mod block_id;
mod evict;
mod order;
mod ranking;
#[cfg(test)]
mod tests;

use std::ops::Range;

use hashbrown::HashTable;

pub use self::block_id::BlockId;
pub(crate) use self::evict::Victim;
pub(crate) use self::order::End;
use self::order::{EvictionOrder, Queue};
use self::ranking::Ranking;
use crate::reuse::SegmentId;
use crate::{BlockHash, Owner, PerTier, Selection, Tier};

/// How many blocks are in each state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Occupancy {
    /// Blocks that hold nothing.
    pub free: usize,
    /// Blocks in use.
    pub held: usize,
    /// Blocks kept for reuse, which can be evicted.
    pub cached: usize,
}

impl Occupancy {
    /// All blocks.
    pub fn total(&self) -> usize {
        self.free + self.held + self.cached
    }
}

impl std::iter::Sum for Occupancy {
    fn sum<I: Iterator<Item = Self>>(pools: I) -> Self {
        pools.fold(Self::default(), |a, b| Self {
            free: a.free + b.free,
            held: a.held + b.held,
            cached: a.cached + b.cached,
        })
    }
}

/// Who holds a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Holder {
    /// A request, a lease or a hint.
    User,
    /// A transfer, which will let go by itself.
    Copy,
}

/// Marks a block that was brought to the device ahead of its use.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Prefetched {
    pub(crate) from: Tier,
    /// Its request was already waiting.
    pub(crate) queued: bool,
}

#[derive(Clone, Copy, Debug, Default)]
struct Slot {
    hash: Option<BlockHash>,
    /// By [`Holder`].
    holders: [u32; 2],
    /// It has claimed its hash, but its contents are still on the way.
    arriving: bool,
    /// That of the request which used it last.
    segment: SegmentId,
    reused: bool,
    /// As in [`Queue`].
    spent: bool,
    duplicate: bool,
    /// It is worth keeping only while the pool has no other use for it.
    spare: bool,
    withdrawn: bool,
    /// It was deleted while someone held it, and gets no hash again until it is free.
    deleted: bool,
    prefetched: Option<Prefetched>,
}

impl Slot {
    fn is_held(&self) -> bool {
        self.holders != [0, 0]
    }

    fn is_draining(&self) -> bool {
        matches!(self.holders, [0, copies] if copies > 0)
    }
}

/// A number of blocks with a prefix index over them.
#[derive(Debug)]
pub(crate) struct BlockPool {
    /// Ids are below this.
    end: usize,
    /// Grows on demand, so that a large pool costs nothing until it is used.
    slots: Vec<Slot>,
    /// By block, as far as any has had an owner. A simulation has none.
    owners: Vec<Owner>,
    /// The hashes that it has lost since they were last taken, if its store must hear of them.
    pub(crate) forgotten: Option<Vec<BlockHash>>,
    /// The hashes that came, arrived or went since they were last taken, if anyone mirrors it.
    pub(crate) journal: Option<Vec<BlockHash>>,
    /// A stack: reusing the latest block first keeps the touched memory small.
    freed: Vec<BlockId>,
    /// The blocks that have a hash. The hashes stay in the slots, so that the table is
    /// small enough for the processor's caches.
    index: HashTable<BlockId>,
    order: EvictionOrder,
    ranking: Ranking,
    /// The most blocks that were lately asked for at once.
    peak_demand: f64,
    held: usize,
    /// Blocks that only transfers hold, and those of them that are spent.
    draining: usize,
    leaving: usize,
    /// Prefetched blocks that went unused, by the tier that they came from.
    pub(crate) wasted: PerTier<u64>,
}

impl BlockPool {
    pub(crate) fn new(blocks: u32) -> Self {
        Self {
            end: blocks as usize,
            slots: Vec::new(),
            owners: Vec::new(),
            forgotten: None,
            journal: None,
            freed: Vec::new(),
            index: HashTable::new(),
            order: EvictionOrder::new(),
            ranking: Ranking::default(),
            peak_demand: 0.0,
            held: 0,
            draining: 0,
            leaving: 0,
            wasted: PerTier::default(),
        }
    }

    pub(crate) fn occupancy(&self) -> Occupancy {
        let free = self.freed.len() + self.end - self.slots.len();
        Occupancy { free, held: self.held, cached: self.order.total() }
    }

    /// The blocks that could be allocated now.
    pub(crate) fn available(&self) -> usize {
        self.occupancy().free + self.order.total()
    }

    /// Those of them whose contents need not be passed on first.
    pub(crate) fn expendable(&self) -> usize {
        self.occupancy().free + self.order.len(Queue::Spent)
    }

    /// The blocks that become available when the transfers end.
    pub(crate) fn draining(&self) -> usize {
        self.draining
    }

    /// Those of them that become expendable.
    pub(crate) fn leaving(&self) -> usize {
        self.leaving
    }

    /// The block that has this hash, or will have it once it has arrived.
    pub(crate) fn claimant(&self, hash: &BlockHash) -> Option<BlockId> {
        let has_it = |id: &BlockId| self.slots[id.index()].hash.as_ref() == Some(hash);
        self.index.find(hash.key(), has_it).copied()
    }

    /// The block that holds this hash's contents.
    pub(crate) fn find(&self, hash: &BlockHash) -> Option<BlockId> {
        self.claimant(hash).filter(|id| !self.slots[id.index()].arriving)
    }

    pub(crate) fn is_arriving(&self, hash: &BlockHash) -> bool {
        self.claimant(hash).is_some_and(|id| self.slots[id.index()].arriving)
    }

    pub(crate) fn hashes(&self) -> impl Iterator<Item = BlockHash> + '_ {
        self.slots.iter().filter_map(|slot| slot.hash)
    }

    /// The blocks of the longest prefix of `hashes` that is present.
    pub(crate) fn matching(&self, hashes: &[BlockHash]) -> Vec<BlockId> {
        hashes.iter().map_while(|hash| self.find(hash)).collect()
    }

    pub(crate) fn is_held(&self, id: BlockId) -> bool {
        self.slots[id.index()].is_held()
    }

    pub(crate) fn is_cached(&self, id: BlockId) -> bool {
        self.order.contains(id)
    }

    pub(crate) fn is_spent(&self, id: BlockId) -> bool {
        self.slots[id.index()].spent
    }

    pub(crate) fn is_withdrawn(&self, id: BlockId) -> bool {
        self.slots[id.index()].withdrawn
    }

    pub(crate) fn hash(&self, id: BlockId) -> Option<BlockHash> {
        self.slots[id.index()].hash
    }

    pub(crate) fn segment(&self, id: BlockId) -> SegmentId {
        self.slots[id.index()].segment
    }

    /// Chooses the queue that held blocks will be cached in.
    pub(crate) fn set_segment(&mut self, blocks: &[BlockId], segment: SegmentId) {
        blocks.iter().for_each(|id| self.slots[id.index()].segment = segment);
    }

    /// Says whether a device has these held blocks too.
    pub(crate) fn set_duplicate(&mut self, blocks: &[BlockId], duplicate: bool) {
        blocks.iter().for_each(|id| self.slots[id.index()].duplicate = duplicate);
    }

    /// Whether a block can be matched.
    pub(crate) fn is_complete(&self, id: BlockId) -> bool {
        matches!(self.slots[id.index()], Slot { hash: Some(_), arriving: false, .. })
    }

    pub(crate) fn is_deleted(&self, id: BlockId) -> bool {
        self.slots[id.index()].deleted
    }

    pub(crate) fn owner(&self, id: BlockId) -> Owner {
        self.owners.get(id.index()).copied().unwrap_or_default()
    }

    pub(crate) fn set_owner(&mut self, id: BlockId, owner: Owner) {
        if owner != self.owner(id) {
            self.owners.resize(self.owners.len().max(id.index() + 1), Owner::default());
            self.owners[id.index()] = owner;
        }
    }

    /// The selected blocks, with those that are arriving.
    pub(crate) fn selected(&self, selection: &Selection) -> Vec<BlockId> {
        let is_selected = |&id: &BlockId| {
            self.slots[id.index()]
                .hash
                .is_some_and(|hash| selection.contains(&hash, self.owner(id)))
        };
        (0..self.slots.len() as u32).map(BlockId).filter(is_selected).collect()
    }

    /// Like [`forget`](Self::forget), and a copy that is under way does not bring the block back.
    pub(crate) fn delete(&mut self, id: BlockId) {
        self.slots[id.index()].deleted = self.is_held(id);
        self.forget(id);
    }

    pub(crate) fn is_spare(&self, id: BlockId) -> bool {
        self.slots[id.index()].spare
    }

    pub(crate) fn is_reused(&self, id: BlockId) -> bool {
        self.slots[id.index()].reused
    }

    /// Notes that a request reused a held block, and says whether it had been prefetched for that.
    pub(crate) fn note_reuse(&mut self, id: BlockId) -> Option<Prefetched> {
        let slot = &mut self.slots[id.index()];
        slot.reused = true;
        slot.prefetched.take()
    }

    pub(crate) fn note_prefetch(&mut self, id: BlockId, prefetched: Prefetched) {
        self.slots[id.index()].prefetched = Some(prefetched);
    }

    /// Takes hold of blocks that are held or cached.
    pub(crate) fn hold(&mut self, blocks: &[BlockId], holder: Holder) {
        for &id in blocks {
            if !self.is_held(id) {
                self.order.remove(id);
            }
            self.update(id, |slot| {
                slot.spent &= slot.is_held() && holder == Holder::Copy;
                slot.spare = false;
                slot.holders[holder as usize] += 1;
            });
        }
    }

    /// Takes hold of one empty block, if any is [expendable](Self::expendable).
    pub(crate) fn allocate(&mut self, holder: Holder) -> Option<BlockId> {
        if self.freed.is_empty() && !self.grow() {
            let spent = self.order.at(Queue::Spent, End::Oldest)?;
            self.forget(spent);
        }
        let id = self.freed.pop().expect("a block was just freed");
        self.update(id, |slot| slot.holders[holder as usize] = 1);
        Some(id)
    }

    /// Lets go of a chain of blocks, whose tail will be evicted before its head.
    pub(crate) fn release(&mut self, blocks: &[BlockId], holder: Holder) {
        for &id in blocks.iter().rev() {
            self.update(id, |slot| {
                let count = &mut slot.holders[holder as usize];
                *count = count.checked_sub(1).expect("a block is released once by each holder");
            });
            let slot = &self.slots[id.index()];
            let queue = match slot {
                _ if slot.is_held() => continue,
                Slot { hash: None, .. } => {
                    self.free(id);
                    continue;
                }
                Slot { spent: true, .. } | Slot { spare: true, .. } => Queue::Spent,
                Slot { duplicate: true, .. } => Queue::Duplicate,
                _ => Queue::Segment(slot.segment),
            };
            self.order.push(id, queue);
        }
    }

    /// Claims a hash for a held block whose contents are on the way, so that no one else sends for
    /// them too.
    pub(crate) fn announce(&mut self, id: BlockId, hash: BlockHash) {
        if self.claimant(&hash).is_none() {
            self.set_hash(id, hash);
            self.slots[id.index()].arriving = true;
        }
    }

    /// Makes a held block matchable, now that its contents are complete.
    pub(crate) fn publish(&mut self, id: BlockId, hash: BlockHash) {
        let slot = &mut self.slots[id.index()];
        if std::mem::take(&mut slot.arriving) {
            self.journal.iter_mut().for_each(|journal| journal.push(hash));
        }
        if slot.hash.is_some() || slot.withdrawn || slot.deleted {
            return;
        }
        // Of two equal blocks the one in use keeps the hash, so a parent outlives its children.
        if let Some(twin) = self.claimant(&hash) {
            if self.is_held(twin) {
                return;
            }
            let old = &mut self.slots[twin.index()];
            old.prefetched = None;
            self.slots[id.index()].reused |= old.reused;
            self.forget(twin);
        }
        self.set_hash(id, hash);
    }

    /// Publishes a block as spare, until someone else takes hold of it. One that replaces a twin
    /// which is not spare is not spare either.
    pub(crate) fn publish_spare(&mut self, id: BlockId, hash: BlockHash) {
        let spare = self.claimant(&hash).is_none_or(|twin| self.is_spare(twin));
        self.publish(id, hash);
        self.slots[id.index()].spare = spare;
    }

    /// Takes a block's hash away. It is free at once, or when its last holder lets go.
    pub(crate) fn forget(&mut self, id: BlockId) {
        let slot = &mut self.slots[id.index()];
        let Some(hash) = slot.hash.take() else { return };
        slot.arriving = false;
        self.forgotten.iter_mut().for_each(|forgotten| forgotten.push(hash));
        self.journal.iter_mut().for_each(|journal| journal.push(hash));
        let entry = self.index.find_entry(hash.key(), |&other| other == id);
        entry.expect("a block with a hash is in the index").remove();
        if !slot.is_held() {
            self.order.remove(id);
            self.free(id);
        }
    }

    /// Takes every hash away.
    pub(crate) fn forget_all(&mut self) {
        (0..self.slots.len() as u32).for_each(|id| self.forget(BlockId(id)));
    }

    /// Adds free blocks, and returns their ids.
    pub(crate) fn extend(&mut self, blocks: u32) -> Range<u32> {
        let start = self.end as u32;
        self.end = start.saturating_add(blocks) as usize;
        start..self.end as u32
    }

    /// Takes blocks out of use, with their contents.
    pub(crate) fn withdraw(&mut self, ids: impl IntoIterator<Item = BlockId>) {
        for id in ids {
            while self.slots.len() <= id.index() && self.grow() {}
            self.slots[id.index()].withdrawn = true;
            self.forget(id);
        }
        self.freed.retain(|id| !self.slots[id.index()].withdrawn);
    }

    /// Puts back those of these blocks that are withdrawn, empty.
    pub(crate) fn restore(&mut self, ids: impl IntoIterator<Item = BlockId>) {
        for id in ids {
            if std::mem::take(&mut self.slots[id.index()].withdrawn) && !self.is_held(id) {
                self.free(id);
            }
        }
    }

    /// Checks the books against `holdings`, which lists each block once for each of its holders.
    pub(crate) fn audit(&self, holdings: &[(BlockId, Holder)]) -> Result<(), String> {
        let mut holders = vec![[0; 2]; self.slots.len()];
        for &(id, holder) in holdings {
            let counts = holders.get_mut(id.index());
            counts.ok_or_else(|| format!("{id:?} was never allocated"))?[holder as usize] += 1;
        }
        let mut listed = vec![0; self.slots.len()];
        self.freed.iter().for_each(|id| listed[id.index()] += 1);
        for (slot, id) in self.slots.iter().zip((0..).map(BlockId)) {
            let (idle, hashed) = (!slot.is_held(), slot.hash.is_some());
            let sound = slot.holders == holders[id.index()]
                && listed[id.index()] == u32::from(idle && !hashed && !slot.withdrawn)
                && self.order.contains(id) == (idle && hashed)
                && !(slot.arriving && idle || slot.withdrawn && hashed)
                && slot.hash.is_none_or(|hash| self.claimant(&hash) == Some(id));
            if !sound {
                return Err(format!("{id:?} is {slot:?}, held by {:?}", holders[id.index()]));
            }
        }
        let count = |test: fn(&Slot) -> bool| self.slots.iter().filter(|slot| test(slot)).count();
        let counted = [
            count(|slot| slot.hash.is_some()),
            count(Slot::is_held),
            count(Slot::is_draining),
            count(|slot| slot.is_draining() && slot.spent),
        ];
        match [self.index.len(), self.held, self.draining, self.leaving] {
            kept if kept == counted => Ok(()),
            kept => Err(format!("the totals are {kept:?}, but the blocks make {counted:?}")),
        }
    }

    /// Changes who holds a block, and keeps the totals.
    fn update(&mut self, id: BlockId, change: impl FnOnce(&mut Slot)) {
        let counts = |slot: &Slot| {
            [slot.is_held(), slot.is_draining(), slot.is_draining() && slot.spent].map(usize::from)
        };
        let slot = &mut self.slots[id.index()];
        let before = counts(slot);
        change(slot);
        let after = counts(slot);
        self.held = self.held + after[0] - before[0];
        self.draining = self.draining + after[1] - before[1];
        self.leaving = self.leaving + after[2] - before[2];
    }

    /// Gives a block without a hash one that no other block has.
    fn set_hash(&mut self, id: BlockId, hash: BlockHash) {
        self.slots[id.index()].hash = Some(hash);
        self.journal.iter_mut().for_each(|journal| journal.push(hash));
        let hash =
            |id: &BlockId| self.slots[id.index()].hash.expect("it is indexed by its hash").key();
        // Routing asks every pool for hashes that it lacks, which is slow in a crowded table.
        self.index.reserve(self.index.len() / 2, hash);
        self.index.insert_unique(hash(&id), id, hash);
    }

    fn grow(&mut self) -> bool {
        let grows = self.slots.len() < self.end;
        if grows {
            self.freed.push(BlockId(self.slots.len() as u32));
            self.slots.push(Slot::default());
        }
        grows
    }

    fn free(&mut self, id: BlockId) {
        self.set_owner(id, Owner::default());
        let slot = &mut self.slots[id.index()];
        if let Some(prefetched) = slot.prefetched {
            self.wasted[prefetched.from] += 1;
        }
        *slot = Slot { withdrawn: slot.withdrawn, ..Slot::default() };
        if !slot.withdrawn {
            self.freed.push(id);
        }
    }
}
