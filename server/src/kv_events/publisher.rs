//! The state that the connections share: the catalog, and the history of each rank.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;

use tokio::sync::{Notify, Semaphore, SemaphorePermit};
use tokio::time::{Instant, sleep_until};

use super::catalog::Catalog;
use super::config::KvEventsConfig;
use super::event::encode;
use super::history::History;
use super::update::Update;

/// How many snapshots may be in memory at once.
const MAX_SNAPSHOTS: usize = 4;
/// After making one, the thread makes none for this many times as long, so that it keeps up.
const SNAPSHOT_REST: u32 = 4;

pub(super) struct Batch<'a> {
    pub(super) sequence: u64,
    pub(super) payload: Rc<[u8]>,
    _snapshot: Option<SemaphorePermit<'a>>,
}

pub(super) struct Publisher {
    pub(super) topic: String,
    /// The most batches that a subscriber may be behind, and that can be replayed.
    max_lag: u64,
    replayable: u64,
    catalog: RefCell<Catalog>,
    histories: Vec<RefCell<History>>,
    grown: Notify,
    snapshots: Semaphore,
    next_snapshot: Cell<Instant>,
}

impl Publisher {
    pub(super) fn new(config: &KvEventsConfig, block_size: usize, ranks: usize) -> Self {
        let max_lag = if config.hwm == 0 { u64::MAX } else { config.hwm };
        let replayable = config.replay_endpoint.as_ref().map_or(0, |_| config.buffer_steps);
        Self {
            topic: config.topic.clone(),
            max_lag,
            replayable,
            catalog: Catalog::new(block_size, ranks).into(),
            histories: (0..ranks).map(|_| History::new(max_lag.max(replayable)).into()).collect(),
            grown: Notify::new(),
            snapshots: Semaphore::new(MAX_SNAPSHOTS),
            next_snapshot: Instant::now().into(),
        }
    }

    pub(super) fn apply(&self, update: Update) {
        let by_rank = self.catalog.borrow_mut().apply(update).into_iter().enumerate();
        for (rank, events) in by_rank.filter(|(_, events)| !events.is_empty()) {
            self.histories[rank].borrow_mut().push(encode(&events, rank).into());
            self.grown.notify_waiters();
        }
    }

    /// The numbers of the batches that can be replayed.
    pub(super) fn replay_range(&self, rank: usize) -> Range<u64> {
        let history = self.histories[rank].borrow();
        history.start().max(history.end().saturating_sub(self.replayable))..history.end()
    }

    pub(super) fn payload(&self, rank: usize, sequence: u64) -> Option<Rc<[u8]>> {
        self.histories[rank].borrow().get(sequence)
    }

    /// The batch that a new subscriber begins with. `None` if replay could not give it all that it
    /// has missed: it would then never learn of a prefix that stays cached, or of what follows one.
    pub(super) fn first(&self, rank: usize) -> Option<u64> {
        let Range { start, end } = self.replay_range(rank);
        (start == 0).then_some(end)
    }

    /// Waits for the batch with this number. A subscriber that has none to go on from, or is too far
    /// behind, gets a snapshot under the number of the latest.
    pub(super) async fn batch(&self, rank: usize, next: Option<u64>) -> Batch<'_> {
        let end = || self.histories[rank].borrow().end();
        while next == Some(end()) {
            self.grown.notified().await;
        }
        if let Some(sequence) = next.filter(|next| end() - next <= self.max_lag)
            && let Some(payload) = self.payload(rank, sequence)
        {
            return Batch { sequence, payload, _snapshot: None };
        }
        let permit = self.snapshots.acquire().await.ok();
        while self.next_snapshot.get() > Instant::now() {
            sleep_until(self.next_snapshot.get()).await;
        }
        let began = Instant::now();
        let payload = encode(&self.catalog.borrow().snapshot(rank), rank).into();
        self.next_snapshot.set(Instant::now() + began.elapsed() * SNAPSHOT_REST);
        Batch { sequence: end() - 1, payload, _snapshot: permit }
    }
}
