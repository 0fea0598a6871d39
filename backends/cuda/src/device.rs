//! Finds a usable GPU, and owns its context and stream.

use std::sync::Arc;

use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
use cudarc::driver::{CudaContext, CudaStream};
use terrace_model::{BackendError, Result};

/// Why there is no GPU to use.
#[derive(Debug, thiserror::Error)]
pub enum Unavailable {
    /// The machine has no NVIDIA driver or device.
    #[error("no NVIDIA GPU was found: {0}")]
    NoGpu(String),
    /// It has one that this backend cannot use.
    #[error("the GPU cannot be used: {0}")]
    Unusable(String),
}

/// One GPU. All work goes to one stream, in order.
#[derive(Clone, Debug)]
pub struct Gpu {
    pub(crate) stream: Arc<CudaStream>,
    pub(crate) name: String,
    /// Ten times its compute capability.
    pub(crate) arch: i32,
    pub(crate) multiprocessors: usize,
    /// The backends that have yet to be loaded onto it, the next included.
    pub(crate) tenants: usize,
}

impl Gpu {
    /// Opens the GPU with this index among the visible ones.
    pub fn open(ordinal: usize) -> std::result::Result<Self, Unavailable> {
        // SAFETY: this loads NVIDIA's library by its usual names, and runs its initializers.
        if !unsafe { cudarc::driver::sys::is_culib_present() } {
            return Err(Unavailable::NoGpu("libcuda is not installed".into()));
        }
        let missing = |error| Unavailable::NoGpu(format!("device {ordinal}: {error}"));
        let context = CudaContext::new(ordinal).map_err(missing)?;
        let gpu =
            Self::describe(&context).map_err(|error| Unavailable::Unusable(error.to_string()))?;
        // SAFETY: as above.
        let libraries = unsafe {
            [
                ("libnvrtc", cudarc::nvrtc::sys::is_culib_present()),
                ("libcublasLt", cudarc::cublaslt::sys::is_culib_present()),
            ]
        };
        if let Some((name, _)) = libraries.iter().find(|(_, present)| !present) {
            let cause = format!("{name} of CUDA 13 is not on the library path (LD_LIBRARY_PATH)");
            return Err(Unavailable::Unusable(cause));
        }
        if gpu.arch < 80 {
            return Err(Unavailable::Unusable(format!("{} is older than Ampere", gpu.name)));
        }
        Ok(gpu)
    }

    fn describe(
        context: &Arc<CudaContext>,
    ) -> std::result::Result<Self, cudarc::driver::DriverError> {
        // SAFETY: it tracks only cudarc's own buffers, of which there are none. With it, the first
        // stream would wait for the whole device, and so spoil a graph that is being recorded.
        unsafe { context.disable_event_tracking() };
        let (major, minor) = context.compute_capability()?;
        Ok(Self {
            stream: context.new_stream()?,
            name: context.name()?,
            arch: 10 * major + minor,
            multiprocessors: context.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            tenants: 1,
        })
    }

    /// The same GPU with a stream of its own, for a backend that is to leave room for `later` more.
    pub fn for_worker(&self, later: usize) -> Result<Self> {
        let stream = self.context().new_stream().during("creating a stream")?;
        Ok(Self { stream, tenants: later + 1, ..self.clone() })
    }

    /// Lets copies from `other` bypass the host, if the two are linked.
    pub fn link_to(&self, other: &Self) {
        if self.context().ordinal() != other.context().ordinal() && self.bind().is_ok() {
            // SAFETY: both contexts are live. Copies work without it, so a refusal is no error.
            let _ =
                unsafe { cudarc::driver::sys::cuCtxEnablePeerAccess(other.context().cu_ctx(), 0) };
        }
    }

    pub(crate) fn free_memory(&self) -> Result<u64> {
        Ok(self.context().mem_get_info().during("measuring free memory")?.0 as u64)
    }

    pub(crate) fn context(&self) -> &Arc<CudaContext> {
        self.stream.context()
    }

    /// Makes this the GPU of the calling thread. Every entry point starts with it.
    pub(crate) fn bind(&self) -> Result<()> {
        self.context().bind_to_thread().during("selecting the GPU")
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        self.stream.synchronize().during("waiting for the GPU")
    }
}

/// Adds to a CUDA error what was being done.
pub(crate) trait During<T> {
    fn during(self, action: &str) -> Result<T>;
}

impl<T, E: std::fmt::Display> During<T> for std::result::Result<T, E> {
    fn during(self, action: &str) -> Result<T> {
        self.map_err(|error| BackendError(format!("CUDA failed while {action}: {error}")))
    }
}
