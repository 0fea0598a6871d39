//! Moves blocks with NVIDIA's NIXL, in place of the peer protocol's frames of blocks.
//!
//! The sender gathers the blocks in a buffer on its device. The receiver reads that into a buffer of
//! its own, checks it, and only then copies it to a pool. NIXL never touches a pool, because a read
//! cannot be cancelled: one that ends late would write to blocks that have been used again. Nothing is
//! ever written to a peer.

mod agent;
mod buffers;
mod library;
mod remote;

use std::io;
use std::sync::{Arc, Mutex, OnceLock};

use metrics::Counter;
use serde::{Deserialize, Serialize};
use terrace_cuda::Gpu;
use tokio::io::{AsyncRead, AsyncWrite};

use self::agent::Agent;
pub(crate) use self::buffers::Buffer;
use self::buffers::Buffers;
pub(super) use self::library::Library;
pub(super) use self::remote::{Metadata, Remote};
use super::lock::lock;
use super::wire::{Wire, invalid};
use crate::transfer::Storage;

/// Stands for a frame of blocks. The receiver says when it has read them, and the sender answers that.
/// Without the answer, the sender may have given up and put other blocks there.
#[derive(Serialize, Deserialize)]
struct Ready {
    address: usize,
    checksum: u64,
}

pub(super) struct Nixl {
    agent: &'static Agent,
    buffers: Arc<Buffers>,
    pub(super) metadata: Metadata,
    /// Links to one peer share its entry, as NIXL knows each agent once.
    remotes: Mutex<Vec<Arc<Remote>>>,
    pub(super) read_bytes: OnceLock<Counter>,
}

impl Nixl {
    pub(super) fn start(
        library: Library,
        engine: &str,
        loopback_only: bool,
        storage: &Storage,
        gpu: Option<&Gpu>,
    ) -> io::Result<Self> {
        let buffers = Buffers::new(storage, gpu)?;
        let ((memory, len), start) = (buffers.all(), buffers.start());
        buffers.bind_thread()?;
        let agent = Agent::start(library, engine, loopback_only, (memory, len, start.gpu))?;
        let metadata = Metadata { agent: agent.metadata()?, buffers: start };
        Ok(Self {
            agent,
            buffers,
            metadata,
            remotes: Mutex::default(),
            read_bytes: OnceLock::new(),
        })
    }

    /// The most blocks in one exchange.
    pub(super) fn buffer_blocks(&self) -> usize {
        self.buffers.blocks
    }

    /// A buffer, unless all are in use. It also readies the calling thread for NIXL.
    pub(super) fn buffer(&self) -> Option<Buffer> {
        self.buffers.bind_thread().ok()?;
        self.buffers.take()
    }

    /// Whether to read from a peer now.
    pub(super) fn can_read(&self, remote: &Remote) -> bool {
        if self.buffers.bind_thread().is_err() {
            return false;
        } else if remote.is_being_read() {
            self.buffers.drop_ended_reads();
        }
        remote.is_usable()
    }

    /// Connects to a peer's agent, and forgets those that nothing uses any more.
    pub(super) fn connect(&self, metadata: Metadata) -> io::Result<Arc<Remote>> {
        self.buffers.bind_thread()?;
        let mut remotes = lock(&self.remotes);
        if let Some(known) = remotes.iter().find(|it| it.metadata.agent == metadata.agent) {
            return Ok(known.clone());
        }
        let unused = remotes.extract_if(.., |it| Arc::strong_count(it) == 1 && !it.is_being_read());
        unused.for_each(|remote| self.agent.forget(&remote.name));
        let remote = Arc::new(Remote::new(self.agent, self.agent.load(&metadata.agent)?, metadata));
        remotes.push(remote.clone());
        Ok(remote)
    }

    /// Reads whatever a peer has in its first buffer. That tests the way there, and the time that UCX
    /// takes to set it up is not mistaken for the link's speed.
    pub(super) async fn probe(&self, remote: &Remote, len: usize) -> io::Result<()> {
        let Some(buffer) = self.buffer() else { return Ok(()) };
        remote.read(remote.metadata.buffers.address, buffer, len).await.map(drop)
    }

    /// Has the other side read the first `len` bytes of `buffer`.
    pub(super) async fn send(
        wire: &mut Wire<impl AsyncRead + AsyncWrite + Unpin>,
        buffer: Buffer,
        len: usize,
    ) -> io::Result<()> {
        if len > 0 {
            let (address, checksum) = (buffer.location(len).address, buffer.checksum(len)?);
            wire.send(&Ready { address, checksum }).await?;
            wire.receive::<()>().await?;
            wire.send(&()).await?;
        }
        Ok(())
    }

    /// The other side of that. It returns the buffer only if its first `len` bytes are what was sent.
    pub(super) async fn receive(
        &self,
        wire: &mut Wire<impl AsyncRead + AsyncWrite + Unpin>,
        remote: &Remote,
        buffer: Buffer,
        len: usize,
    ) -> io::Result<Buffer> {
        if len == 0 {
            return Ok(buffer);
        }
        let Ready { address, checksum } = wire.receive().await?;
        if address.checked_add(len).is_none() {
            return Err(invalid("it offered blocks outside its memory"));
        }
        let buffer = remote.read(address, buffer, len).await?;
        wire.send(&()).await?;
        let intact = buffer.checksum(len)? == checksum;
        wire.receive::<()>().await?;
        if !intact {
            return Err(invalid("what NIXL read fails its checksum"));
        }
        self.read_bytes.get().inspect(|counter| counter.increment(len as u64));
        Ok(buffer)
    }
}
