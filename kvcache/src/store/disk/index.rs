//! One server's view of which slot of a disk pool has which block, and which to write next.
//!
//! The [`Cache`](crate::Cache) chooses what to evict. Only when another server has taken those slots
//! first does this choose, and it takes the one that was used longest ago.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::slots::Label;
use crate::{BlockHash, DiskChange};

#[derive(Clone, Copy, Debug, Default)]
struct Slot {
    hash: Option<BlockHash>,
    /// When it was last claimed or found, by this index's own clock.
    stamp: u64,
}

#[derive(Debug, Default)]
pub(super) struct Index {
    /// Slots are below this.
    pub(super) capacity: u32,
    /// Grows on demand. Each is either in `free` or, by its stamp, in `taken`.
    slots: Vec<Slot>,
    free: BTreeSet<u32>,
    taken: BTreeSet<(u64, u32)>,
    by_hash: FxHashMap<BlockHash, u32>,
    clock: u64,
    /// The highest number of a transfer that it knows of.
    pub(super) transfers: u64,
    /// What the cache has yet to hear.
    pub(super) changes: Vec<DiskChange>,
}

impl Index {
    pub(super) fn new(capacity: u32) -> Self {
        Self { capacity, ..Self::default() }
    }

    /// The slots that it knows anything of are below this.
    pub(super) fn len(&self) -> u32 {
        self.slots.len() as u32
    }

    pub(super) fn find(&self, hash: &BlockHash) -> Option<u32> {
        self.by_hash.get(hash).copied()
    }

    pub(super) fn has_room(&self) -> bool {
        !self.free.is_empty() || self.len() < self.capacity
    }

    /// Frees the slot of a block that the cache no longer counts on.
    pub(super) fn release(&mut self, hash: &BlockHash) {
        if let Some(slot) = self.by_hash.remove(hash) {
            self.slots[slot as usize].hash = None;
            self.vacate(slot);
        }
    }

    /// Takes a slot to write.
    pub(super) fn claim(&mut self) -> u32 {
        let unused = Some(self.len()).filter(|&next| next < self.capacity);
        let oldest = self.taken.first().map(|&(_, slot)| slot);
        let slot = self.free.first().copied().or(unused).or(oldest).expect("a pool has a slot");
        self.occupy(slot, None);
        slot
    }

    /// Notes that a slot is taken, by a block or by a write that has yet to end.
    pub(super) fn occupy(&mut self, slot: u32, hash: Option<BlockHash>) {
        self.vacate(slot);
        // Two servers may have written the same block.
        hash.inspect(|hash| self.release(hash));
        self.free.remove(&slot);
        self.clock += 1;
        self.slots[slot as usize] = Slot { hash, stamp: self.clock };
        self.taken.insert((self.clock, slot));
        self.by_hash.extend(hash.map(|hash| (hash, slot)));
    }

    /// Counts the block in a slot as just used, if it has one.
    pub(super) fn touch(&mut self, slot: u32) -> Option<BlockHash> {
        let own = self.slots.get_mut(slot as usize).filter(|own| own.hash.is_some())?;
        self.clock += 1;
        self.taken.remove(&(std::mem::replace(&mut own.stamp, self.clock), slot));
        self.taken.insert((self.clock, slot));
        own.hash
    }

    /// Takes in the labels that slots have now. The cache hears of the first to evict first.
    pub(super) fn found(&mut self, mut labels: Vec<(u32, Option<Label>)>) {
        labels.sort_by_key(|(_, label)| label.map(|it| (it.transfer, Reverse(it.place))));
        for (slot, label) in labels {
            match label {
                None => self.vacate(slot),
                Some(label) if self.find(&label.hash) == Some(slot) => {}
                Some(Label { hash, owner, transfer, .. }) => {
                    self.occupy(slot, Some(hash));
                    self.changes.push(DiskChange::Added(hash, owner));
                    // A damaged label may hold any number.
                    self.transfers =
                        self.transfers.max(if transfer < 1 << 48 { transfer } else { 0 });
                }
            }
        }
    }

    /// Notes that a slot holds nothing.
    pub(super) fn vacate(&mut self, slot: u32) {
        self.free.extend(self.len()..=slot);
        self.slots.resize(self.slots.len().max(slot as usize + 1), Slot::default());
        let Slot { hash, stamp } = std::mem::take(&mut self.slots[slot as usize]);
        if let Some(hash) = hash {
            self.by_hash.remove(&hash);
            self.changes.push(DiskChange::Removed(hash));
        }
        self.taken.remove(&(stamp, slot));
        self.free.insert(slot);
    }
}
