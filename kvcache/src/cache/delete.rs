//! Forgets blocks on request, and follows what other servers do to a shared disk.

use rustc_hash::FxHashSet;

use super::Cache;
use super::evict::Displace;
use crate::pool::Holder;
use crate::reuse::SegmentId;
use crate::{BlockId, DiskChange, Owner, RankId, Selection, Tier};

impl Cache {
    /// Says whose these device blocks are. Their copies in other tiers get the same owner.
    pub fn set_owner(&mut self, rank: RankId, blocks: &[BlockId], owner: Owner) {
        blocks.iter().for_each(|&block| self.device_mut(rank).set_owner(block, owner));
    }

    /// Forgets the selected blocks in `tiers`, and ends the holds of hints and pins on them. Requests
    /// keep the blocks that they use. Returns how many there were.
    pub fn delete(&mut self, selection: &Selection, tiers: &[Tier]) -> usize {
        let mut deleted = 0;
        for pool in self.pools().filter(|pool| tiers.contains(&pool.1)).collect::<Vec<_>>() {
            let blocks = self.pool(pool).selected(selection);
            let gone: FxHashSet<_> = blocks.iter().collect();
            self.revoke_holds(|hold| {
                (hold.rank, hold.tier) == pool
                    && hold.blocks.iter().any(|block| gone.contains(block))
            });
            blocks.iter().for_each(|&block| self.pool_mut(pool).delete(block));
            deleted += blocks.len();
        }
        for pool in self.pools().filter(|pool| !tiers.contains(&pool.1)) {
            self.pool_mut(pool).forget_duplication();
        }
        deleted
    }

    /// Whether a block that was deleted is still being written to a disk.
    pub fn is_writing_deleted(&self) -> bool {
        let chains = self.jobs.values().map(|job| &job.pins[0]);
        let mut on_disk = chains.filter(|(pool, _)| pool.1 == Tier::Disk);
        on_disk.any(|(pool, blocks)| blocks.iter().any(|&block| self.pool(*pool).is_deleted(block)))
    }

    /// Takes in what a rank's disk pool holds at the start, or has gained or lost by other servers.
    pub fn disk_changed(&mut self, rank: RankId, changes: impl IntoIterator<Item = DiskChange>) {
        let (at, segment) = ((rank, Tier::Disk), SegmentId::foreign(self.now));
        for change in changes {
            let disk = self.pool_mut(at);
            match change {
                DiskChange::Removed(hash) => {
                    let Some(block) = disk.find(&hash) else { continue };
                    disk.forget(block);
                    // The store knows of this one.
                    disk.forgotten.as_mut().and_then(Vec::pop);
                }
                DiskChange::Used(hash) => {
                    let block = disk.find(&hash);
                    disk.hold(block.as_slice(), Holder::Copy);
                    disk.set_segment(block.as_slice(), segment);
                    disk.release(block.as_slice(), Holder::Copy);
                }
                DiskChange::Added(hash, _) if disk.claimant(&hash).is_some() => {}
                DiskChange::Added(hash, owner) => {
                    self.make_room(at, 1, Displace::Any);
                    let disk = self.pool_mut(at);
                    let Some(block) = disk.allocate(Holder::Copy) else { continue };
                    disk.set_segment(&[block], segment);
                    disk.publish(block, hash);
                    disk.set_owner(block, owner);
                    disk.release(&[block], Holder::Copy);
                }
            }
        }
    }
}
