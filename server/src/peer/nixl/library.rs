//! Finds NIXL's C API, and declares the calls that are used, as `wrapper.h` of NIXL 1.5 has them.

use std::error::Error;
use std::ffi::{c_char, c_int, c_uint, c_void};
use std::io;
use std::path::{Path, PathBuf};

const FILE: &str = "libnixl_capi.so";
/// Where pip puts that file, for each version of CUDA.
const WHEEL_FOLDERS: [&str; 2] = [".nixl_cu13.mesonpy.libs", ".nixl_cu12.mesonpy.libs"];

/// An object of NIXL's.
pub(super) type Handle = *mut c_void;

pub(super) const IN_PROGRESS: c_int = 1;
pub(super) const DRAM: c_int = 0;
pub(super) const VRAM: c_int = 1;
pub(super) const READ: c_int = 0;
/// The agent lets in one call at a time.
pub(super) const SYNC_STRICT: c_int = 1;

#[repr(C)]
#[derive(Default)]
pub(super) struct AgentConfig {
    pub(super) enable_prog_thread: bool,
    pub(super) enable_listen_thread: bool,
    pub(super) listen_port: c_int,
    pub(super) thread_sync: c_int,
    pub(super) num_workers: c_uint,
    pub(super) pthr_delay_us: u64,
    pub(super) lthr_delay_us: u64,
    pub(super) capture_telemetry: bool,
}

macro_rules! calls {
    ($($name:ident($($argument:ty),*);)*) => {
        /// Each returns a status, which is negative for an error.
        pub(in crate::peer) struct Library {
            $(pub(super) $name: unsafe extern "C" fn($($argument),*) -> c_int,)*
        }

        impl Library {
            /// # Safety
            /// It must be NIXL's library.
            unsafe fn bind(library: &'static libloading::Library) -> Result<Self, libloading::Error> {
                // SAFETY: the signatures are the header's, and the library is never unloaded.
                unsafe { Ok(Self { $($name: *library.get(concat!("nixl_capi_", stringify!($name)))?,)* }) }
            }
        }
    };
}

calls! {
    create_configured_agent(*const c_char, *const AgentConfig, *mut Handle);
    create_params(*mut Handle);
    params_add(Handle, *const c_char, *const c_char);
    destroy_params(Handle);
    create_backend(Handle, *const c_char, Handle, *mut Handle);
    create_reg_dlist(c_int, *mut Handle);
    reg_dlist_add_desc(Handle, usize, usize, u64, *const c_void, usize);
    destroy_reg_dlist(Handle);
    register_mem(Handle, Handle, Handle);
    get_local_md(Handle, *mut *mut c_void, *mut usize);
    load_remote_md(Handle, *const c_void, usize, *mut *mut c_char);
    invalidate_remote_md(Handle, *const c_char);
    create_xfer_dlist(c_int, *mut Handle);
    xfer_dlist_add_desc(Handle, usize, usize, u64);
    destroy_xfer_dlist(Handle);
    create_xfer_req(Handle, c_int, Handle, Handle, *const c_char, *mut Handle, Handle);
    post_xfer_req(Handle, Handle, Handle);
    get_xfer_status(Handle, Handle);
    release_xfer_req(Handle, Handle);
    destroy_xfer_req(Handle);
}

impl Library {
    /// Loads it from a folder that has it or its wheel, or else from the library path.
    pub(in crate::peer) fn load(folder: Option<&Path>) -> io::Result<Self> {
        let path = folder.map_or(PathBuf::from(FILE), |folder| {
            let mut in_wheels = WHEEL_FOLDERS.iter().map(|wheel| folder.join(wheel).join(FILE));
            in_wheels.find(|path| path.exists()).unwrap_or(folder.join(FILE))
        });
        // SAFETY: the user vouches for the library of this name, whose initializers this runs.
        let loaded = unsafe {
            libloading::Library::new(&path).and_then(|it| Self::bind(Box::leak(Box::new(it))))
        };
        loaded.map_err(|error| {
            let cause = error.source().map_or(error.to_string(), ToString::to_string);
            io::Error::other(format!(
                "--kv-connector nixl cannot load NIXL ({cause}); run `pip install --no-deps --target DIR nixl-cu13`, or nixl-cu12 for CUDA 12, and pass --nixl-dir DIR"
            ))
        })
    }
}
