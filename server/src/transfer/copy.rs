//! One transfer between any two places.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use terrace_kvcache::{BlockCopy, BlockId, Place, RankId, Transfer};

use super::{Stage, Storage};
use crate::peer::{Network, PATIENCE, Pulled, Session};

/// A peer is slow while an exchange takes longer than the delay plus its bytes at this rate. A
/// transfer waits for a slow peer only for [`PATIENCE`], its time in the queue included.
const SLOW_DELAY: Duration = Duration::from_millis(500);
const SLOW_BYTES_A_SECOND: f64 = 10e6;

const GONE: &str = "it no longer has them";

fn in_memory(place: Place) -> bool {
    matches!(place, Place::Device(_) | Place::Host(_) | Place::Lent(_))
}

/// What one lane keeps between its transfers.
pub(super) struct Lane {
    storage: Arc<Storage>,
    network: Arc<Network>,
    stage: Option<Stage>,
    session: Option<Session>,
    slow_peer: bool,
}

impl Lane {
    /// A lane for transfers over the same link as `first`.
    pub(super) fn new(storage: Arc<Storage>, network: Arc<Network>, first: &Transfer) -> Self {
        let session = [first.from, first.to].into_iter().find_map(|place| match place {
            Place::Borrowed(peer) | Place::Peer(peer) => Some(network.session(peer)),
            _ => None,
        });
        Self { storage, network, stage: None, session, slow_peer: false }
    }

    pub(super) fn prepare(&mut self, transfer: &Transfer) -> io::Result<()> {
        if self.stage.is_none() {
            let rank = [transfer.to, transfer.from].into_iter().find_map(|place| match place {
                Place::Device(rank) | Place::Host(rank) | Place::Disk(rank) => Some(rank),
                _ => None,
            });
            self.stage = Some(Stage::new(self.storage.clone(), rank.unwrap_or(RankId(0)))?);
        }
        Ok(())
    }

    /// Counts the leading blocks that have arrived in `copied`.
    pub(super) fn copy(
        &mut self,
        transfer: &Transfer,
        queued: Instant,
        copied: &mut usize,
    ) -> io::Result<()> {
        if in_memory(transfer.from) && in_memory(transfer.to) {
            // SAFETY: the transfer's end is reported only after this returns.
            unsafe { self.stage.as_mut().expect("it is prepared").direct(transfer)? };
            *copied = transfer.blocks.len();
            return Ok(());
        }
        assert!(transfer.layers.is_none(), "layers move only between devices");
        if let Place::Disk(rank) = transfer.to {
            self.storage.disk(rank).release(&transfer.evicted);
        }
        while *copied < transfer.blocks.len() {
            if self.slow_peer && queued.elapsed() > PATIENCE {
                return Err(io::Error::other("the peer is too slow"));
            }
            let (start, rest) = (Instant::now(), &transfer.blocks[*copied..]);
            let (read, shortfall) = match self.pull_over_nixl(transfer, rest)? {
                Some(pulled) => pulled,
                None => {
                    let batch = &rest[..rest.len().min(self.storage.stage_blocks())];
                    let (read, shortfall) = self.read(transfer.from, batch)?;
                    self.write(transfer.to, &batch[..read], *copied)?;
                    (read, shortfall)
                }
            };
            let bytes = read * self.storage.block_bytes;
            let allowed = SLOW_DELAY + Duration::from_secs_f64(bytes as f64 / SLOW_BYTES_A_SECOND);
            self.slow_peer = self.session.is_some() && start.elapsed() > allowed;
            *copied += read;
            shortfall.map_or(Ok(()), Err)?;
        }
        if let (Place::Disk(rank), [_, ..]) = (transfer.to, &transfer.reused[..]) {
            // If this fails, other servers only evict in a worse order.
            let _ = self.storage.disk(rank).touch(&transfer.reused);
        }
        Ok(())
    }

    pub(super) fn describe(&self, place: Place) -> String {
        match place {
            Place::Device(rank) => format!("worker {}", rank.0),
            Place::Host(_) => "the host pool".into(),
            Place::Disk(rank) => self.storage.disk(rank).path().display().to_string(),
            Place::Lent(rank) => format!("the memory that worker {} lends", rank.0),
            Place::Borrowed(peer) | Place::Peer(peer) => self.network.url(peer).to_string(),
        }
    }

    /// Moves the first of these blocks from a peer's cache to their places, if NIXL can do that now.
    /// Returns what [`read`](Self::read) does.
    fn pull_over_nixl(
        &mut self,
        transfer: &Transfer,
        blocks: &[BlockCopy],
    ) -> io::Result<Option<(usize, Option<io::Error>)>> {
        let pulled = match (transfer.from, &mut self.session) {
            (Place::Peer(_), Some(session)) if in_memory(transfer.to) => {
                session.pull_over_nixl(blocks)?
            }
            _ => None,
        };
        let Some(Pulled { buffer, asked, found }) = pulled else { return Ok(None) };
        let ids: Vec<BlockId> = blocks[..found].iter().map(|block| block.to).collect();
        let stage = self.stage.as_mut().expect("it is prepared");
        // SAFETY: the cache pins the targets of a transfer.
        unsafe { stage.scatter(transfer.to, &ids, Some(buffer.memory()))? };
        Ok(Some((found, (found < asked).then(|| io::Error::other(GONE)))))
    }

    /// Fills the buffer. Returns how many leading blocks are intact, and why the next is not.
    fn read(
        &mut self,
        place: Place,
        batch: &[BlockCopy],
    ) -> io::Result<(usize, Option<io::Error>)> {
        let stage = self.stage.as_mut().expect("it is prepared");
        let (read, cause) = match (place, &mut self.session) {
            (Place::Disk(rank), _) => {
                let (disk, buffer) = (self.storage.disk(rank), stage.buffer(batch.len()));
                let blocks = batch.iter().zip(buffer.chunks_mut(self.storage.block_bytes));
                let mut results = blocks.map(|(block, out)| disk.read(block.hash, out));
                let failure =
                    results.by_ref().enumerate().find_map(|(at, read)| Some((at, read.err()?)));
                return Ok(failure.map_or((batch.len(), None), |(at, error)| (at, Some(error))));
            }
            (Place::Borrowed(_), Some(session)) => (
                session.get(batch, stage.buffer(batch.len()))?,
                "it returned other bytes than it was given",
            ),
            (Place::Peer(_), Some(session)) => {
                (session.pull(batch, stage.buffer(batch.len()))?, GONE)
            }
            _ => {
                let ids: Vec<BlockId> = batch.iter().map(|block| block.from).collect();
                // SAFETY: the cache pins the sources of a transfer.
                unsafe { stage.gather(place, &ids, None)? };
                return Ok((batch.len(), None));
            }
        };
        Ok((read, (read < batch.len()).then(|| io::Error::other(cause))))
    }

    /// Empties the buffer, whose first block is at `first` in its transfer.
    fn write(&mut self, place: Place, batch: &[BlockCopy], first: usize) -> io::Result<()> {
        let stage = self.stage.as_mut().expect("it is prepared");
        match (place, &mut self.session) {
            (Place::Disk(rank), _) => {
                let (disk, buffer) = (self.storage.disk(rank), stage.buffer(batch.len()));
                let blocks: Vec<_> = batch.iter().map(|block| (block.hash, block.owner)).collect();
                disk.write(&blocks, first, buffer)
            }
            (Place::Borrowed(_), Some(session)) => session.put(batch, stage.buffer(batch.len())),
            _ => {
                let ids: Vec<BlockId> = batch.iter().map(|block| block.to).collect();
                // SAFETY: the cache pins the targets of a transfer.
                unsafe { stage.scatter(place, &ids, None) }
            }
        }
    }
}
