//! The blocks of one memory: who holds them, what they are named, and which to evict next.
//!
//! A block is in exactly one state. *Free*: it holds nothing. *Held*: at least one user refers to
//! it, and it is never evicted. *Cached*: it has a name and no user, and is evicted least recently
//! used first. Only a held block whose contents are complete is given a name.

use std::collections::{BTreeMap, HashMap};

use crate::BlockName;

/// The position of a block in its pool's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BlockId(pub u32);

impl BlockId {
    /// The position, for indexing.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// How many blocks are in each state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Occupancy {
    /// Blocks that hold nothing.
    pub free: usize,
    /// Blocks in use.
    pub held: usize,
    /// Blocks kept for reuse, which can be evicted.
    pub cached: usize,
}

#[derive(Clone, Copy, Debug)]
enum Slot {
    Free,
    Held { users: u32, name: Option<BlockName> },
    Cached { since: u64, name: BlockName },
}

/// A fixed number of blocks with a prefix index over them.
#[derive(Debug)]
pub struct BlockPool {
    capacity: usize,
    /// Grows on demand, so that a large pool costs nothing until it is used.
    slots: Vec<Slot>,
    /// A stack: reusing the latest block first keeps the touched memory small.
    freed: Vec<BlockId>,
    index: HashMap<BlockName, BlockId>,
    /// Cached blocks by the logical time of their release.
    lru: BTreeMap<u64, BlockId>,
    clock: u64,
}

impl BlockPool {
    /// A pool of `capacity` free blocks.
    pub fn new(capacity: u32) -> Self {
        Self {
            capacity: capacity as usize,
            slots: Vec::new(),
            freed: Vec::new(),
            index: HashMap::new(),
            lru: BTreeMap::new(),
            clock: 0,
        }
    }

    /// Counts the blocks in each state.
    pub fn occupancy(&self) -> Occupancy {
        let free = self.freed.len() + self.capacity - self.slots.len();
        Occupancy { free, held: self.capacity - free - self.lru.len(), cached: self.lru.len() }
    }

    /// The blocks of the longest prefix of `names` that is present.
    pub fn matching<'a>(&'a self, names: &'a [BlockName]) -> impl Iterator<Item = BlockId> + 'a {
        names.iter().map_while(|name| self.index.get(name).copied())
    }

    /// Takes hold of `prefix`, which [`matching`](Self::matching) just returned, and of enough
    /// empty blocks to make `total`. Returns `None` and changes nothing if there is no room.
    pub fn acquire(&mut self, mut prefix: Vec<BlockId>, total: usize) -> Option<Vec<BlockId>> {
        let is_cached = |id: &&BlockId| matches!(self.slots[id.index()], Slot::Cached { .. });
        let needed = prefix.iter().filter(is_cached).count() + total - prefix.len();
        if needed > self.capacity - self.occupancy().held {
            return None;
        }
        for id in &prefix {
            let slot = &mut self.slots[id.index()];
            *slot = match *slot {
                Slot::Held { users, name } => Slot::Held { users: users + 1, name },
                Slot::Cached { since, name } => {
                    self.lru.remove(&since);
                    Slot::Held { users: 1, name: Some(name) }
                }
                Slot::Free => unreachable!("a matched block has contents"),
            };
        }
        prefix.resize_with(total, || self.allocate().expect("the room was counted above"));
        Some(prefix)
    }

    /// Takes hold of one empty block, evicting if none is free. `None` means that all are held.
    pub fn allocate(&mut self) -> Option<BlockId> {
        let id = self.freed.pop().or_else(|| self.grow()).or_else(|| self.evict())?;
        self.slots[id.index()] = Slot::Held { users: 1, name: None };
        Some(id)
    }

    /// Makes a held block matchable, now that it is computed.
    pub fn publish(&mut self, id: BlockId, name: BlockName) {
        if let Some(&twin) = self.index.get(&name) {
            // Of two equal blocks the one in use keeps the name, so a parent outlives its children.
            let Slot::Cached { since, .. } = self.slots[twin.index()] else { return };
            self.lru.remove(&since);
            self.free(twin);
        }
        let Slot::Held { name: unnamed @ None, .. } = &mut self.slots[id.index()] else {
            unreachable!("only a held block without a name is published");
        };
        *unnamed = Some(name);
        self.index.insert(name, id);
    }

    /// Lets go of one sequence's blocks. Its tail will be evicted before its head, because a block
    /// is of no use without those before it.
    pub fn release(&mut self, blocks: &[BlockId]) {
        for &id in blocks.iter().rev() {
            match &mut self.slots[id.index()] {
                Slot::Held { users: users @ 2.., .. } => *users -= 1,
                Slot::Held { name: None, .. } => self.free(id),
                &mut Slot::Held { name: Some(name), .. } => {
                    self.clock += 1;
                    self.lru.insert(self.clock, id);
                    self.slots[id.index()] = Slot::Cached { since: self.clock, name };
                }
                Slot::Free | Slot::Cached { .. } => unreachable!("a block was released twice"),
            }
        }
    }

    /// Checks the books against `holdings`, which lists each block once for each of its users.
    pub fn audit(&self, holdings: impl IntoIterator<Item = BlockId>) -> Result<(), String> {
        let mut holders = vec![0; self.slots.len()];
        for id in holdings {
            *holders.get_mut(id.index()).ok_or(format!("{id:?} was never allocated"))? += 1;
        }
        let (mut free, mut cached, mut named) = (0, 0, 0);
        for ((slot, holders), id) in self.slots.iter().zip(holders).zip((0..).map(BlockId)) {
            let (users, name, listed) = match *slot {
                Slot::Free => (0, None, self.freed.contains(&id)),
                Slot::Held { users, name } => (users, name, users > 0),
                Slot::Cached { since, name } => (0, Some(name), self.lru.get(&since) == Some(&id)),
            };
            let indexed = name.is_none_or(|name| self.index.get(&name) == Some(&id));
            if users != holders || !listed || !indexed {
                return Err(format!("{id:?} is {slot:?} and has {holders} holders"));
            }
            free += usize::from(matches!(slot, Slot::Free));
            cached += usize::from(matches!(slot, Slot::Cached { .. }));
            named += usize::from(name.is_some());
        }
        let listed = (self.freed.len(), self.lru.len(), self.index.len());
        if listed != (free, cached, named) {
            return Err(format!("lists hold {listed:?}; blocks are {:?}", (free, cached, named)));
        }
        Ok(())
    }

    fn grow(&mut self) -> Option<BlockId> {
        (self.slots.len() < self.capacity).then(|| {
            self.slots.push(Slot::Free);
            BlockId(self.slots.len() as u32 - 1)
        })
    }

    fn evict(&mut self) -> Option<BlockId> {
        let (_, id) = self.lru.pop_first()?;
        if let Slot::Cached { name, .. } = &self.slots[id.index()] {
            self.index.remove(name);
        }
        Some(id)
    }

    fn free(&mut self, id: BlockId) {
        self.slots[id.index()] = Slot::Free;
        self.freed.push(id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(ids: &[u8]) -> Vec<BlockName> {
        ids.iter().map(|&id| BlockName::from_bytes([id; 32])).collect()
    }

    /// Computes a sequence from scratch and lets go of it.
    fn cache(pool: &mut BlockPool, ids: &[u8]) {
        let blocks = pool.acquire(Vec::new(), ids.len()).unwrap();
        blocks.iter().zip(names(ids)).for_each(|(&id, name)| pool.publish(id, name));
        pool.release(&blocks);
    }

    #[test]
    fn the_oldest_tail_is_evicted_first() {
        let mut pool = BlockPool::new(4);
        cache(&mut pool, &[1, 2]);
        cache(&mut pool, &[3, 4]);
        cache(&mut pool, &[5]);
        assert_eq!(pool.matching(&names(&[1, 2])).count(), 1);
        assert_eq!(pool.matching(&names(&[3, 4])).count(), 2);
    }

    #[test]
    fn a_hit_protects_a_block_from_eviction() {
        let mut pool = BlockPool::new(2);
        cache(&mut pool, &[1]);
        cache(&mut pool, &[2]);
        let hit = pool.acquire(pool.matching(&names(&[1])).collect(), 1).unwrap();
        pool.release(&hit);
        cache(&mut pool, &[3]);
        assert_eq!(pool.matching(&names(&[1])).count(), 1);
        assert_eq!(pool.matching(&names(&[2])).count(), 0);
    }

    #[test]
    fn a_matched_block_does_not_also_count_as_room() {
        let mut pool = BlockPool::new(3);
        cache(&mut pool, &[1, 2]);
        assert_eq!(pool.acquire(pool.matching(&names(&[1, 2])).collect(), 4), None);
        assert_eq!(pool.occupancy(), Occupancy { free: 1, held: 0, cached: 2 });
    }

    #[test]
    fn a_block_computed_twice_is_kept_once() {
        let mut pool = BlockPool::new(4);
        cache(&mut pool, &[1, 2]);
        cache(&mut pool, &[1, 2]);
        assert_eq!(pool.occupancy(), Occupancy { free: 2, held: 0, cached: 2 });
        assert_eq!(pool.audit([]), Ok(()));
    }

    #[test]
    fn the_audit_notices_a_leak() {
        let mut pool = BlockPool::new(2);
        let block = pool.allocate().unwrap();
        assert_eq!(pool.audit([block]), Ok(()));
        assert!(pool.audit([]).is_err());
    }
}
