//! Moves KV blocks on streams of their own, beside the steps.

use std::io;
use std::sync::Arc;

use cudarc::driver::{CudaStream, result, sys};
use terrace_kvcache::store::{Copier, Device, Memory, Span};

use crate::device::{During, Gpu};
use crate::graph::exclude_recording;
use crate::memory::Buffer;

/// A GPU and its KV pool.
pub(crate) struct CudaDevice {
    pub(crate) gpu: Gpu,
    pub(crate) pool: Arc<Buffer>,
}

/// Page-locked host memory, by its address.
struct Locked(Gpu, usize);

impl Drop for Locked {
    fn drop(&mut self) {
        let (_, _turn) = (self.0.bind(), exclude_recording());
        // SAFETY: it came from `malloc_host`, and a copy ends before its memory can be dropped.
        let _ = unsafe { result::free_host(std::ptr::with_exposed_provenance_mut(self.1)) };
    }
}

impl Device for CudaDevice {
    fn pool(&self) -> Memory {
        Memory::new(self.pool.address.0 as usize, self.pool.bytes, Arc::clone(&self.pool))
    }

    fn host_memory(&self, len: usize) -> io::Result<Memory> {
        self.gpu.bind().map_err(io::Error::other)?;
        // SAFETY: the driver hands out zeroed pages, and `Locked` frees them once.
        let start = unsafe { result::malloc_host(len.max(1), sys::CU_MEMHOSTALLOC_PORTABLE) };
        let start = start.during("pinning host memory").map_err(io::Error::other)?;
        let start = start.expose_provenance();
        Ok(Memory::new(start, len, Locked(self.gpu.clone(), start)))
    }

    fn copier(&self) -> io::Result<Box<dyn Copier>> {
        let stream = self.gpu.context().new_stream().during("creating a stream");
        Ok(Box::new(StreamCopier(stream.map_err(io::Error::other)?)))
    }
}

struct StreamCopier(Arc<CudaStream>);

impl Copier for StreamCopier {
    unsafe fn copy(&mut self, spans: &[Span]) -> io::Result<()> {
        let stream = &self.0;
        let queued = stream.context().bind_to_thread().and_then(|()| {
            spans.iter().try_for_each(|&Span { from, to, len }| {
                // SAFETY: by the contract of this method. With unified addressing the driver tells
                // from an address which device it is on, if any.
                unsafe { sys::cuMemcpyAsync(to as u64, from as u64, len, stream.cu_stream()) }
                    .result()
            })
        });
        queued.and(stream.synchronize()).during("copying blocks").map_err(io::Error::other)
    }
}
