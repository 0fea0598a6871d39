//! Records a sequence of launches once, to replay it with one call.

use std::sync::{Mutex, MutexGuard, PoisonError};

use cudarc::driver::result::{graph, stream};
use cudarc::driver::sys::{self, CUstreamCaptureMode};
use terrace_model::Result;

use crate::device::{During, Gpu};

/// Waiting for a whole device spoils the recording of any other thread, so the two take turns.
pub(crate) fn exclude_recording() -> MutexGuard<'static, ()> {
    static RECORDING: Mutex<()> = Mutex::new(());
    RECORDING.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) struct Graph {
    gpu: Gpu,
    executable: sys::CUgraphExec,
}

// SAFETY: a graph may be used from any thread, one at a time, and this type is not `Sync`.
unsafe impl Send for Graph {}

impl Graph {
    /// Records what `launch` queues, without running it.
    pub(crate) fn record(gpu: &Gpu, launch: impl FnOnce() -> Result<()>) -> Result<Self> {
        let (action, _turn) = ("recording a graph", exclude_recording());
        gpu.stream
            .begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)
            .during(action)?;
        let launched = launch();
        // SAFETY: the stream is capturing. The recording is destroyed once, after its last use.
        unsafe {
            let recording = stream::end_capture(gpu.stream.cu_stream());
            launched?;
            let (recording, mut executable) = (recording.during(action)?, std::ptr::null_mut());
            let instantiated =
                sys::cuGraphInstantiateWithFlags(&mut executable, recording, 0).result();
            graph::destroy(recording).and(instantiated).during(action)?;
            Ok(Self { gpu: gpu.clone(), executable })
        }
    }

    /// # Safety
    /// Each recorded launch must be as valid now as when it was recorded.
    pub(crate) unsafe fn replay(&self) -> Result<()> {
        // SAFETY: by the contract above.
        unsafe { graph::launch(self.executable, self.gpu.stream.cu_stream()) }
            .during("replaying a graph")
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let _ = self.gpu.synchronize();
        // SAFETY: it is destroyed once.
        let _ = unsafe { graph::exec_destroy(self.executable) };
    }
}
