//! The buffers that NIXL moves blocks between. They are on the device, and are all that is registered.

use std::io;
use std::sync::{Arc, Mutex};

use terrace_cuda::{Gpu, TransferMemory};
use terrace_kvcache::store::{Copier, Memory, Span};

use super::agent::{Location, Read};
use crate::peer::lock::lock;
use crate::transfer::{STAGE_BLOCKS, Storage};

const BUFFERS: usize = 8;
/// The size of each on a GPU, where a smaller one would take less time than the messages around it.
const GPU_BUFFER_BYTES: usize = 32 << 20;

pub(super) struct Buffers {
    memory: Memory,
    gpu: Option<TransferMemory>,
    block_bytes: usize,
    /// What each holds.
    pub(super) blocks: usize,
    unused: Mutex<Vec<Unused>>,
}

struct Unused {
    memory: Memory,
    copier: Box<dyn Copier>,
    /// A read into it that has not been seen to end, with what that keeps alive.
    read: Option<(Read, Arc<()>)>,
}

impl Buffers {
    /// `gpu` is that of the first rank.
    pub(super) fn new(storage: &Storage, gpu: Option<&Gpu>) -> io::Result<Arc<Self>> {
        let block_bytes = storage.block_bytes;
        let blocks = match gpu {
            Some(_) => (GPU_BUFFER_BYTES / block_bytes).clamp(1, STAGE_BLOCKS),
            None => storage.stage_blocks(),
        };
        let len = blocks * block_bytes;
        let gpu = gpu.map(|gpu| TransferMemory::new(gpu, BUFFERS * len)).transpose();
        let gpu = gpu.map_err(|error| io::Error::other(format!("{error}; see --kv-device")))?;
        let memory = match &gpu {
            Some(gpu) => gpu.memory(),
            None => Memory::anonymous(BUFFERS * len)?,
        };
        let unused = (0..BUFFERS).map(|index| {
            let start = memory.address(index * len..(index + 1) * len);
            let copier = storage.ranks[0].device.copier()?;
            Ok(Unused { memory: Memory::new(start, len, memory.clone()), copier, read: None })
        });
        let unused = Mutex::new(unused.collect::<io::Result<_>>()?);
        Ok(Arc::new(Self { memory, gpu, block_bytes, blocks, unused }))
    }

    /// The memory of all of them, and its length.
    pub(super) fn all(&self) -> (Memory, usize) {
        (self.memory.clone(), BUFFERS * self.blocks * self.block_bytes)
    }

    pub(super) fn start(&self) -> Location {
        let gpu = self.gpu.as_ref().map(|gpu| gpu.ordinal() as u64);
        Location { gpu, address: self.memory.address(0..0) }
    }

    /// UCX works on the GPU of the thread that calls it.
    pub(super) fn bind_thread(&self) -> io::Result<()> {
        self.gpu.iter().try_for_each(TransferMemory::bind).map_err(io::Error::other)
    }

    /// Frees the buffers of reads that were given up, and have ended since.
    pub(super) fn drop_ended_reads(&self) {
        for buffer in lock(&self.unused).iter_mut() {
            buffer.read.take_if(|(read, _)| read.has_ended().unwrap_or(true));
        }
    }

    /// One that no one uses, and that no read can still write to.
    pub(super) fn take(self: &Arc<Self>) -> Option<Buffer> {
        self.drop_ended_reads();
        let mut unused = lock(&self.unused);
        let index = unused.iter().rposition(|buffer| buffer.read.is_none())?;
        Some(Buffer { own: Some(unused.remove(index)), buffers: self.clone() })
    }
}

/// One buffer, for one exchange.
pub(crate) struct Buffer {
    /// Taken only by `drop`.
    own: Option<Unused>,
    buffers: Arc<Buffers>,
}

impl Buffer {
    fn own(&mut self) -> &mut Unused {
        self.own.as_mut().expect("it is not dropped")
    }

    pub(crate) fn memory(&self) -> &Memory {
        &self.own.as_ref().expect("it is not dropped").memory
    }

    pub(super) fn location(&self, len: usize) -> Location {
        Location { address: self.memory().address(0..len), ..self.buffers.start() }
    }

    /// While this is set, the buffer is given to no one else.
    pub(super) fn read(&mut self) -> &mut Option<(Read, Arc<()>)> {
        &mut self.own().read
    }

    pub(in crate::peer) fn copy_from(&mut self, bytes: &[u8]) -> io::Result<()> {
        let (from, len) = (bytes.as_ptr().expose_provenance(), bytes.len());
        let span = Span { from, to: self.memory().address(0..len), len };
        // SAFETY: both ends are borrowed.
        unsafe { self.own().copier.copy(&[span]) }
    }

    pub(in crate::peer) fn copy_to(&mut self, out: &mut [u8]) -> io::Result<()> {
        let (to, len) = (out.as_mut_ptr().expose_provenance(), out.len());
        let span = Span { from: self.memory().address(0..len), to, len };
        // SAFETY: both ends are borrowed.
        unsafe { self.own().copier.copy(&[span]) }
    }

    /// Of its first `len` bytes. Peers have the same KV format, and so the same kind of device.
    pub(super) fn checksum(&self, len: usize) -> io::Result<u64> {
        let start = self.location(len).address - self.buffers.start().address;
        match &self.buffers.gpu {
            Some(gpu) => gpu.checksum(start..start + len).map_err(io::Error::other),
            // SAFETY: it is main memory, and a buffer with a read under way is not passed on.
            None => Ok(crc32fast::hash(unsafe { self.memory().bytes(0..len) }).into()),
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        lock(&self.buffers.unused).extend(self.own.take());
    }
}
