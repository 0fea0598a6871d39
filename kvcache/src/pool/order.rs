//! The order in which a pool's cached blocks are evicted.

use crate::BlockId;

/// The first link of each queue is its head; a block's link follows those.
const QUEUES: usize = 3;

/// The queues of cached blocks, each from the oldest to the latest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Queue {
    /// Spare, or already passed on to the next tier, so evicting them loses nothing.
    Spent,
    Ordinary,
    /// Reused, under [`Eviction::Frequency`](crate::Eviction::Frequency).
    Protected,
}

#[derive(Clone, Copy, Debug)]
struct Link {
    before: u32,
    after: u32,
    queue: Option<Queue>,
}

/// Circular lists through one array, so that every operation takes constant time.
#[derive(Debug)]
pub(super) struct EvictionOrder {
    links: Vec<Link>,
    lengths: [usize; QUEUES],
}

impl EvictionOrder {
    pub(super) fn new() -> Self {
        let heads = (0..QUEUES as u32).map(|at| Link { before: at, after: at, queue: None });
        Self { links: heads.collect(), lengths: [0; QUEUES] }
    }

    pub(super) fn len(&self, queue: Queue) -> usize {
        self.lengths[queue as usize]
    }

    pub(super) fn total(&self) -> usize {
        self.lengths.iter().sum()
    }

    pub(super) fn contains(&self, id: BlockId) -> bool {
        self.links.get(QUEUES + id.index()).is_some_and(|link| link.queue.is_some())
    }

    pub(super) fn push(&mut self, id: BlockId, queue: Queue) {
        let (at, head) = (QUEUES + id.index(), queue as usize);
        let before = std::mem::replace(&mut self.links[head].before, at as u32);
        self.links[before as usize].after = at as u32;
        if self.links.len() <= at {
            self.links.resize(at + 1, Link { before: 0, after: 0, queue: None });
        }
        self.links[at] = Link { before, after: head as u32, queue: Some(queue) };
        self.lengths[head] += 1;
    }

    pub(super) fn remove(&mut self, id: BlockId) {
        let link = &mut self.links[QUEUES + id.index()];
        let (before, after) = (link.before, link.after);
        self.lengths[link.queue.take().expect("a cached block is queued") as usize] -= 1;
        self.links[before as usize].after = after;
        self.links[after as usize].before = before;
    }

    pub(super) fn oldest(&self, queue: Queue) -> Option<BlockId> {
        self.links[queue as usize].after.checked_sub(QUEUES as u32).map(BlockId)
    }

    /// The next block to go, of those that are not spent. Protected blocks may keep three quarters
    /// of the `room`; the rest gives new blocks the time to be reused.
    pub(super) fn victim(&self, room: usize) -> Option<BlockId> {
        let crowding = 4 * self.len(Queue::Protected) > 3 * room;
        self.oldest(Queue::Ordinary).filter(|_| !crowding).or(self.oldest(Queue::Protected))
    }
}
