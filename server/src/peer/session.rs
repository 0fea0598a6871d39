//! What is known of one peer, and one thread's dealings with it.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use dashmap::DashMap;
use reqwest::Url;
use terrace_kvcache::{BlockCopy, BlockHash, BlockId};

use super::link::{Dialer, Link, Pulled};
use super::lock::lock;
use super::wire::{Grant, PATIENCE};

pub(super) struct Peer {
    pub(super) url: Url,
    dialer: Dialer,
    block_bytes: usize,
    state: Mutex<State>,
    /// A hash of what was put in each borrowed block. It stays here, so the peer cannot match it.
    digests: DashMap<BlockId, blake3::Hash>,
}

#[derive(Default)]
struct State {
    engine: Option<String>,
    grant: Grant,
    /// When it last let an exchange time out, unless it has answered since.
    silent_since: Option<Instant>,
}

impl Peer {
    pub(super) fn new(url: Url, dialer: Dialer, block_bytes: usize) -> Self {
        Self { url, dialer, block_bytes, state: Mutex::default(), digests: DashMap::new() }
    }

    pub(super) fn is_engine(&self, engine: &str) -> bool {
        lock(&self.state).engine.as_deref() == Some(engine)
    }

    /// Notes the share that it lends now, and says whether that is another than before.
    pub(super) fn set_grant(&self, grant: Grant) -> bool {
        std::mem::replace(&mut lock(&self.state).grant, grant) != grant
    }
}

pub(crate) struct Session {
    pub(super) peer: Arc<Peer>,
    link: Option<Link>,
}

impl Session {
    pub(super) fn new(peer: Arc<Peer>) -> Self {
        Self { peer, link: None }
    }

    /// How many of a prompt's rows it says that it has.
    pub(super) fn find(&mut self, rows: &[BlockHash]) -> io::Result<usize> {
        self.unless_silent(|link| link.find(rows))
    }

    /// Reads blocks from the peer's cache by hash, and says how many leading ones it had.
    pub(crate) fn pull(&mut self, blocks: &[BlockCopy], out: &mut [u8]) -> io::Result<usize> {
        let hashes: Vec<_> = blocks.iter().map(|block| block.hash).collect();
        self.unless_silent(|link| link.pull(&hashes, out))
    }

    /// The same for as many as fit in a buffer on the device, if NIXL can move them now.
    pub(crate) fn pull_over_nixl(&mut self, blocks: &[BlockCopy]) -> io::Result<Option<Pulled>> {
        self.unless_silent(|link| link.pull_over_nixl(blocks.iter().map(|block| block.hash)))
    }

    /// Writes blocks to the memory that it lends.
    pub(crate) fn put(&mut self, blocks: &[BlockCopy], bytes: &[u8]) -> io::Result<()> {
        for (block, bytes) in blocks.iter().zip(bytes.chunks(self.peer.block_bytes)) {
            self.peer.digests.insert(block.to, digest(block.hash, bytes));
        }
        let ids: Vec<_> = blocks.iter().map(|block| block.to).collect();
        let grant = lock(&self.peer.state).grant;
        self.unless_silent(|link| link.put(grant, &ids, bytes))
    }

    /// Reads such blocks back, and says how many leading ones are what was written.
    pub(crate) fn get(&mut self, blocks: &[BlockCopy], out: &mut [u8]) -> io::Result<usize> {
        let ids: Vec<_> = blocks.iter().map(|block| block.from).collect();
        let grant = lock(&self.peer.state).grant;
        self.unless_silent(|link| link.get(grant, &ids, out))?;
        let intact = |(block, bytes): &(&BlockCopy, &[u8])| {
            let expected = self.peer.digests.get(&block.from).map(|known| *known);
            expected == Some(digest(block.hash, bytes))
        };
        Ok(blocks.iter().zip(out.chunks(self.peer.block_bytes)).take_while(intact).count())
    }

    /// Runs an exchange, over a new link if the old one has been closed.
    pub(super) fn exchange<T>(
        &mut self,
        mut exchange: impl FnMut(&mut Link) -> io::Result<T>,
    ) -> io::Result<T> {
        let reused = self.link.is_some();
        let mut result = self.attempt(&mut exchange);
        let kind = result.as_ref().err().map(io::Error::kind);
        if reused
            && !matches!(kind, None | Some(io::ErrorKind::TimedOut | io::ErrorKind::InvalidData))
        {
            result = self.attempt(&mut exchange);
        }
        let silent = result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::TimedOut);
        lock(&self.peer.state).silent_since = silent.then(Instant::now);
        result
    }

    /// The transfers queued for a peer that has stopped answering should not each wait for it.
    fn unless_silent<T>(
        &mut self,
        exchange: impl FnMut(&mut Link) -> io::Result<T>,
    ) -> io::Result<T> {
        if lock(&self.peer.state).silent_since.is_some_and(|since| since.elapsed() < 2 * PATIENCE) {
            return Err(io::Error::other("it has stopped answering"));
        }
        self.exchange(exchange)
    }

    /// A link that fails is dropped, as it may be in the middle of a frame.
    fn attempt<T>(&mut self, exchange: impl FnOnce(&mut Link) -> io::Result<T>) -> io::Result<T> {
        let mut link = match self.link.take() {
            Some(link) => link,
            None => {
                let link = self.peer.dialer.connect(&self.peer.url)?;
                lock(&self.peer.state).engine = Some(link.engine.clone());
                link
            }
        };
        let result = exchange(&mut link)?;
        self.link = Some(link);
        Ok(result)
    }
}

fn digest(hash: BlockHash, block: &[u8]) -> blake3::Hash {
    blake3::keyed_hash(&hash.to_bytes(), block)
}
