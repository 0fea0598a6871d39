//! The memory and the threads that request bodies may take.

use std::sync::Arc;

use tokio::sync::Semaphore;

use crate::frontend::Lanes;

/// The largest request body.
pub const MAX_BODY_BYTES: usize = 8 << 20;

/// The most that large bodies may take together, from their arrival until they are queued.
const MAX_HELD_BYTES: usize = 512 << 20;

/// The bodies of the first lane.
const SMALL_BODY_BYTES: usize = 4 << 10;

pub(super) const MAX_THREADS_PER_LANE: usize = 16;

/// What bodies may take together.
pub(super) struct Budget {
    /// A permit for each byte of large bodies.
    pub(super) held: Arc<Semaphore>,
    pub(super) lanes: Lanes,
}

impl Default for Budget {
    fn default() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let threads = (cores / 2).clamp(1, MAX_THREADS_PER_LANE);
        let lanes = Lanes::new(SMALL_BODY_BYTES, MAX_BODY_BYTES, threads);
        Self { held: Arc::new(Semaphore::new(MAX_HELD_BYTES)), lanes }
    }
}
