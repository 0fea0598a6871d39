//! Device memory for KV blocks on their way to or from another process, and their checksum.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use terrace_kvcache::store::Memory;
use terrace_model::Result;

use crate::device::Gpu;
use crate::launch::{Grid, Kernels, arguments};
use crate::memory::Buffer;
use crate::modules;

const THREAD_BLOCKS: usize = 256;
const WARPS: usize = THREAD_BLOCKS * 256 / 32;

/// One plain allocation, which CUDA IPC and GPUDirect RDMA can map, and a stream of its own.
pub struct TransferMemory {
    gpu: Gpu,
    buffer: Arc<Buffer>,
    /// The kernel, and room for each warp's sum.
    summing: Mutex<(Kernels, Buffer)>,
}

impl TransferMemory {
    /// Allocates it.
    pub fn new(gpu: &Gpu, bytes: usize) -> Result<Self> {
        gpu.bind()?;
        let gpu = gpu.for_worker(0)?;
        let buffer = Arc::new(Buffer::zeroed(&gpu, bytes)?);
        let sums = Buffer::zeroed(&gpu, WARPS * size_of::<u64>())?;
        let summing = Mutex::new((Kernels::load(&gpu, &modules::checksum())?, sums));
        gpu.synchronize()?;
        Ok(Self { gpu, buffer, summing })
    }

    /// Its addresses.
    pub fn memory(&self) -> Memory {
        Memory::new(self.buffer.address.0 as usize, self.buffer.bytes, Arc::clone(&self.buffer))
    }

    /// The index of its GPU among the visible ones.
    pub fn ordinal(&self) -> usize {
        self.gpu.context().ordinal()
    }

    /// Makes that the GPU of the calling thread.
    pub fn bind(&self) -> Result<()> {
        self.gpu.bind()
    }

    /// Of a range of whole 32-bit words, to which every copy has ended.
    pub fn checksum(&self, bytes: Range<usize>) -> Result<u64> {
        assert!(bytes.end <= self.buffer.bytes && (bytes.start | bytes.end).is_multiple_of(4));
        self.bind()?;
        let (kernels, sums) = &*self.summing.lock().unwrap_or_else(PoisonError::into_inner);
        let (words, count) = (self.buffer.address.at::<u8>(bytes.start), bytes.len() as u64 / 4);
        let grid = Grid::new(THREAD_BLOCKS, 1, 256);
        // SAFETY: the words are in bounds, and each warp has its sum.
        unsafe { kernels.launch("checksum", grid, arguments![words, count, sums.address])? };
        Ok(sums.read::<u64>(WARPS)?.into_iter().fold(0, u64::wrapping_add))
    }
}
