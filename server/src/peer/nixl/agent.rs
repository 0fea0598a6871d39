//! NIXL's agent, with UCX as its backend and one range of registered memory.

use std::ffi::{CStr, CString, c_int, c_void};
use std::io;
use std::ptr::{null, null_mut};

use serde::{Deserialize, Serialize};
use terrace_kvcache::store::Memory;

use super::library::{AgentConfig, DRAM, Handle, IN_PROGRESS, Library, READ, SYNC_STRICT, VRAM};

/// UCX's thread looks for work this often even if nothing wakes it. With 0 it would fill a core.
const PROGRESS_INTERVAL_US: u64 = 10_000;

unsafe extern "C" {
    fn free(allocation: *mut c_void);
}

/// Where some memory starts, in this process or in another.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Location {
    pub(super) gpu: Option<u64>,
    pub(super) address: usize,
}

impl Location {
    fn kind(self) -> c_int {
        if self.gpu.is_some() { VRAM } else { DRAM }
    }
}

/// It lasts as long as the process, and so does its memory, which a peer may read at any time.
pub(super) struct Agent {
    library: Library,
    handle: Handle,
    _memory: Memory,
}

// SAFETY: an agent with `SYNC_STRICT` takes a lock in each call.
unsafe impl Sync for Agent {}

/// Calls NIXL, which logs the cause of an error itself.
macro_rules! call {
    ($library:expr, $name:ident($($argument:expr),*)) => {
        match ($library.$name)($($argument),*) {
            status @ 0.. => Ok(status),
            status => Err(io::Error::other(format!("NIXL's {} failed ({status})", stringify!($name)))),
        }
    };
}

/// A list that NIXL made, with the call that destroys it.
struct Owned(Handle, unsafe extern "C" fn(Handle) -> c_int);

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once, and the call refuses a null handle.
        unsafe { self.1(self.0) };
    }
}

/// UCX's own variables override these.
fn ucx_settings(loopback_only: bool, on_gpu: bool) -> String {
    let settings = [
        // A connect that blocks would hold the agent's lock.
        Some("TCP_CONN_NB=y"),
        loopback_only.then_some("NET_DEVICES=lo"),
        // Without NVLink, UCX would read a GPU of the same host over TCP.
        on_gpu.then_some("CUDA_IPC_ENABLE_GET_ZCOPY=on"),
    ];
    settings.into_iter().flatten().collect::<Vec<_>>().join(",")
}

impl Agent {
    /// Registers the first `len` bytes of `memory`.
    pub(super) fn start(
        library: Library,
        name: &str,
        loopback_only: bool,
        (memory, len, gpu): (Memory, usize, Option<u64>),
    ) -> io::Result<&'static Self> {
        let config = AgentConfig {
            enable_prog_thread: true,
            thread_sync: SYNC_STRICT,
            pthr_delay_us: PROGRESS_INTERVAL_US,
            ..AgentConfig::default()
        };
        let ucx = CString::new(ucx_settings(loopback_only, gpu.is_some()))?;
        let (name, start) =
            (CString::new(name)?, Location { gpu, address: memory.address(0..len) });
        let (mut handle, mut backend) = (null_mut(), null_mut());
        let mut params = Owned(null_mut(), library.destroy_params);
        let mut list = Owned(null_mut(), library.destroy_reg_dlist);
        // SAFETY: each handle is made before it is used, and the memory is never freed once it is
        // registered.
        unsafe {
            call!(library, create_configured_agent(name.as_ptr(), &config, &mut handle))?;
            call!(library, create_params(&mut params.0))?;
            call!(library, params_add(params.0, c"engine_config".as_ptr(), ucx.as_ptr()))?;
            call!(library, create_backend(handle, c"UCX".as_ptr(), params.0, &mut backend))?;
            call!(library, create_reg_dlist(start.kind(), &mut list.0))?;
            let device = gpu.unwrap_or(0);
            call!(library, reg_dlist_add_desc(list.0, start.address, len, device, null(), 0))?;
            call!(library, register_mem(handle, list.0, null_mut()))?;
        }
        Ok(Box::leak(Box::new(Self { library, handle, _memory: memory })))
    }

    /// All that another agent needs to reach this one's memory.
    pub(super) fn metadata(&self) -> io::Result<Vec<u8>> {
        let (mut bytes, mut len) = (null_mut(), 0);
        // SAFETY: on success these are `len` bytes from `malloc`, which are ours to free.
        unsafe {
            call!(self.library, get_local_md(self.handle, &mut bytes, &mut len))?;
            let metadata = std::slice::from_raw_parts(bytes.cast::<u8>(), len).to_vec();
            free(bytes);
            Ok(metadata)
        }
    }

    /// Connects to another agent unless it is known already, and returns its name.
    pub(super) fn load(&self, metadata: &[u8]) -> io::Result<CString> {
        let (bytes, mut text) = (metadata.as_ptr().cast(), null_mut());
        // SAFETY: on success the name is a string from `malloc`, which is ours to free.
        unsafe {
            call!(self.library, load_remote_md(self.handle, bytes, metadata.len(), &mut text))?;
            let name = CStr::from_ptr(text).to_owned();
            free(text.cast());
            Ok(name)
        }
    }

    /// A read from that agent would afterwards seem to have ended, so there must be none.
    pub(super) fn forget(&self, name: &CStr) {
        // SAFETY: both are live. It fails only if NIXL has forgotten the agent by itself.
        unsafe { (self.library.invalidate_remote_md)(self.handle, name.as_ptr()) };
    }

    /// Starts to read from another agent. NIXL refuses a range that is not registered.
    ///
    /// # Safety
    /// Nothing may touch the bytes at `to` until [`Read::has_ended`] says so or fails.
    pub(super) unsafe fn read(
        &'static self,
        (name, from): (&CStr, Location),
        to: Location,
        len: usize,
    ) -> io::Result<Read> {
        let (library, agent) = (&self.library, self.handle);
        let list = |at: Location| {
            let mut list = Owned(null_mut(), library.destroy_xfer_dlist);
            // SAFETY: the list is made before it is used.
            unsafe {
                call!(library, create_xfer_dlist(at.kind(), &mut list.0))?;
                call!(library, xfer_dlist_add_desc(list.0, at.address, len, at.gpu.unwrap_or(0)))?;
            }
            io::Result::Ok(list)
        };
        let (to, from, name, mut handle) = (list(to)?, list(from)?, name.as_ptr(), null_mut());
        // SAFETY: the request copies the lists, and the caller vouches for its target.
        unsafe {
            call!(
                library,
                create_xfer_req(agent, READ, to.0, from.0, name, &mut handle, null_mut())
            )?;
            let read = Read { agent: self, handle };
            call!(library, post_xfer_req(agent, handle, null_mut())).map(|_| read)
        }
    }
}

/// A read that has begun. UCX cannot cancel it, so dropping this does not stop its writes.
pub(super) struct Read {
    agent: &'static Agent,
    handle: Handle,
}

// SAFETY: a request belongs to no thread.
unsafe impl Send for Read {}

impl Read {
    /// An error means that the connection has closed, which also ends the read.
    pub(super) fn has_ended(&mut self) -> io::Result<bool> {
        // SAFETY: both handles are live.
        let status =
            unsafe { call!(self.agent.library, get_xfer_status(self.agent.handle, self.handle)) };
        Ok(status? != IN_PROGRESS)
    }
}

impl Drop for Read {
    fn drop(&mut self) {
        // SAFETY: it is released once, and the second call refuses one that the first has kept.
        unsafe {
            (self.agent.library.release_xfer_req)(self.agent.handle, self.handle);
            (self.agent.library.destroy_xfer_req)(self.handle);
        }
    }
}
