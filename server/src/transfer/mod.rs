//! Carries out the core's transfers, on threads of their own.
//!
//! Each link and direction has a *lane*: a thread that copies one transfer after the other. A slow
//! disk or peer therefore delays only the transfers that need it.

mod copy;
mod storage;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam::channel::{Sender, unbounded};
use terrace_kvcache::{Place, Transfer};

use self::copy::Lane;
pub(crate) use self::storage::{RankStorage, STAGE_BLOCKS, Stage, Storage};
use crate::peer::Network;

/// Hears how many leading blocks of a transfer arrived, and how long copying them took.
pub type Copied = Box<dyn FnOnce(usize, Duration) + Send>;

/// Whatever moves an engine's blocks.
pub trait Transfers: Send {
    /// Starts a transfer without waiting for it, and calls `done` when it has ended in any way.
    fn start(&mut self, transfer: Transfer, done: Copied);
}

struct Queued {
    transfer: Transfer,
    since: Instant,
    done: Copied,
}

/// Moves real bytes.
pub(crate) struct Lanes {
    storage: Arc<Storage>,
    network: Arc<Network>,
    /// By the slower end, and whether that is the source. A queue is no longer than the blocks that
    /// can be pinned.
    lanes: HashMap<(Place, bool), Sender<Queued>>,
}

impl Lanes {
    pub(crate) fn new(storage: Arc<Storage>, network: Arc<Network>) -> Self {
        Self { storage, network, lanes: HashMap::new() }
    }
}

impl Transfers for Lanes {
    fn start(&mut self, transfer: Transfer, done: Copied) {
        let slowness = |place| match place {
            Place::Device(_) => 0,
            Place::Lent(_) => 1,
            Place::Host(_) => 2,
            Place::Disk(_) => 3,
            Place::Borrowed(_) | Place::Peer(_) => 4,
        };
        let reads = slowness(transfer.from) >= slowness(transfer.to);
        let queue = match self.lanes.entry((if reads { transfer.from } else { transfer.to }, reads))
        {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let (queue, transfers) = unbounded();
                let mut lane = Lane::new(self.storage.clone(), self.network.clone(), &transfer);
                let work = move || transfers.iter().for_each(|queued| run(&mut lane, queued));
                if let Err(error) =
                    std::thread::Builder::new().name("terrace-copy".into()).spawn(work)
                {
                    tracing::warn!("no thread for a transfer: {error}");
                    return done(0, Duration::ZERO);
                }
                entry.insert(queue)
            }
        };
        queue
            .send(Queued { transfer, since: Instant::now(), done })
            .expect("a lane outlives its queue");
    }
}

fn run(lane: &mut Lane, Queued { transfer, since, done }: Queued) {
    let (mut start, mut copied) = (Instant::now(), 0);
    let result = catch_unwind(AssertUnwindSafe(|| {
        // Setting a lane up says nothing about its link.
        lane.prepare(&transfer)?;
        start = Instant::now();
        lane.copy(&transfer, since, &mut copied)
    }));
    if let Ok(Err(error)) = result {
        let Transfer { from, to, blocks, .. } = transfer;
        let (from, to, lost) = (lane.describe(from), lane.describe(to), blocks.len() - copied);
        tracing::warn!(
            "{lost} KV blocks did not get from {from} to {to}, and will be computed if needed: {error}"
        );
    }
    done(copied, start.elapsed());
}
