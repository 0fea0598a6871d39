//! Loads compiled kernels and launches them.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUfunction_attribute, CUlaunchAttributeID};
use cudarc::driver::{CudaFunction, CudaModule};
use cudarc::nvrtc::Ptx;
use terrace_model::{BackendError, Result};

use crate::compile::Module;
use crate::device::{During, Gpu};

/// How the kernels of a step with one token all split a multiprocessor's cache into L1 and shared
/// memory. With different splits they could not overlap on it, and would crowd onto the idle ones.
/// A model that [`chains`](crate::chain::chains) gives all of it to shared memory.
const SINGLE_SHARED_PERCENT: i32 = 50;

/// Those kernels, beside the matmuls and attention.
const BETWEEN_SINGLES: [&str; 6] =
    ["merge_splits", "delta_decode", "router_logits", "add_experts", "add_normed", "gate_rows"];

/// The shape of a launch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Grid {
    pub(crate) blocks: [usize; 3],
    pub(crate) threads: usize,
    pub(crate) shared_bytes: usize,
}

impl Grid {
    pub(crate) fn new(x: usize, y: usize, threads: usize) -> Self {
        Self { blocks: [x, y, 1], threads, shared_bytes: 0 }
    }
}

pub(crate) struct Kernels {
    pub(crate) gpu: Gpu,
    chains: bool,
    module: Arc<CudaModule>,
    /// Each with the most shared memory that it has been allowed.
    functions: RefCell<HashMap<String, (CudaFunction, usize)>>,
}

impl Kernels {
    pub(crate) fn load(gpu: &Gpu, module: &Module) -> Result<Self> {
        let (code, chains) = (module.code(gpu)?, module.chains);
        let module = gpu.context().load_module(Ptx::from_binary(code)).during("loading kernels")?;
        Ok(Self { gpu: gpu.clone(), chains, module, functions: RefCell::default() })
    }

    /// Queues a kernel. From Hopper on, it may start before the one before it ends: see `begin` in
    /// `common.cu`.
    ///
    /// # Safety
    /// `arguments` must be the bytes of the kernel's parameters, and every address that it forms
    /// from them on this grid must lie in a live [`Buffer`](crate::memory::Buffer).
    pub(crate) unsafe fn launch(&self, name: &str, grid: Grid, arguments: &[&[u8]]) -> Result<()> {
        // SAFETY: by the contract above.
        unsafe { self.launch_as(name, grid, false, arguments) }
    }

    /// The same. The blocks of a `cooperative` launch all run at once, so they may wait for each other.
    ///
    /// # Safety
    /// As for [`launch`](Self::launch).
    pub(crate) unsafe fn launch_as(
        &self,
        name: &str,
        grid: Grid,
        cooperative: bool,
        arguments: &[&[u8]],
    ) -> Result<()> {
        let function = self.function(name, grid.shared_bytes)?;
        let attribute = |id, value| sys::CUlaunchAttribute { id, pad: [0; 4], value };
        let mut attributes = [
            attribute(
                CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_COOPERATIVE,
                sys::CUlaunchAttributeValue { cooperative: cooperative.into() },
            ),
            attribute(
                CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
            ),
        ];
        let config = sys::CUlaunchConfig {
            gridDimX: grid.blocks[0] as u32,
            gridDimY: grid.blocks[1] as u32,
            gridDimZ: grid.blocks[2] as u32,
            blockDimX: grid.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: grid.shared_bytes as u32,
            hStream: self.gpu.stream.cu_stream(),
            attrs: attributes.as_mut_ptr(),
            numAttrs: if self.gpu.target.arch >= 90 { 2 } else { 1 },
        };
        let mut pointers: Vec<_> =
            arguments.iter().map(|bytes| bytes.as_ptr().cast_mut().cast()).collect();
        // SAFETY: by the contract above; the driver copies the arguments before it returns.
        unsafe {
            sys::cuLaunchKernelEx(&config, function, pointers.as_mut_ptr(), std::ptr::null_mut())
        }
        .result()
        .during(name)
    }

    #[cfg(test)]
    pub(crate) fn has_launched(&self, name: &str) -> bool {
        self.functions.borrow().contains_key(name)
    }

    fn function(&self, name: &str, shared_bytes: usize) -> Result<sys::CUfunction> {
        if let Some((function, allowed)) = self.functions.borrow().get(name)
            && *allowed >= shared_bytes
        {
            return Ok(function.cu_function());
        }
        let function = self.module.load_function(name).during(name)?;
        let needed = shared_bytes + function.shared_size_bytes().during(name)? as usize;
        if needed > self.gpu.target.shared_bytes {
            return Err(BackendError(format!(
                "the kernel {name} needs {needed} bytes of shared memory, and {} has {}",
                self.gpu.name, self.gpu.target.shared_bytes
            )));
        }
        let attribute = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        function.set_attribute(attribute, shared_bytes as i32).during(name)?;
        let is_between = BETWEEN_SINGLES.contains(&name);
        let wants_all =
            name.starts_with("chain_") || self.chains && (is_between || name == "attend_decode");
        if wants_all || is_between || name.starts_with("single_") {
            let attribute =
                CUfunction_attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
            let percent = if wants_all { 100 } else { SINGLE_SHARED_PERCENT };
            function.set_attribute(attribute, percent).during(name)?;
        }
        let handle = function.cu_function();
        self.functions.borrow_mut().insert(name.into(), (function, shared_bytes));
        Ok(handle)
    }
}

/// The bytes of each of some plain values, for [`Kernels::launch`].
macro_rules! arguments {
    ($($value:expr),* $(,)?) => { &[$(bytemuck::bytes_of(&$value)),*] };
}
pub(crate) use arguments;
