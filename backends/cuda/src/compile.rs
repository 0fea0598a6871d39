//! Compiles a module of kernels with NVRTC.

use std::ffi::{CStr, CString};
use std::fmt::Display;

use cudarc::nvrtc::{result, sys};
use terrace_model::{BackendError, Result};

use crate::code_cache;
use crate::device::{During, Gpu, Target};

/// Files that are compiled as one.
pub(crate) struct Module {
    /// The name and the text of each.
    files: &'static [(&'static str, &'static str)],
    before: Vec<String>,
    after: Vec<String>,
    /// Whether it is of a model that [`chains`](crate::chain::chains).
    pub(crate) chains: bool,
}

impl Module {
    pub(crate) fn new(files: &'static [(&str, &str)]) -> Self {
        Self { files, before: Vec::new(), after: Vec::new(), chains: false }
    }

    /// Defines a macro for all the files.
    pub(crate) fn define(&mut self, name: &str, value: impl Display) {
        self.before.push(format!("#define {name} {value}"));
    }

    /// Adds a line after them.
    pub(crate) fn append(&mut self, line: String) {
        self.after.push(line);
    }

    fn source(&self) -> String {
        let files = self.files.iter().map(|(file, text)| format!("#line 1 \"{file}\"\n{text}"));
        [self.before.clone(), files.collect(), self.after.clone()].concat().join("\n")
    }

    /// What [`compile`](Self::compile) gives, or gave at an earlier start.
    pub(crate) fn code(&self, gpu: &Gpu) -> Result<Vec<u8>> {
        let inputs = format!("{} {:?} {}", gpu.libraries.nvrtc, gpu.target, self.source());
        code_cache::cached(code_cache::folder().as_deref(), &inputs, || self.compile(gpu.target))
    }

    /// Machine code. Unlike PTX, it loads on a driver that is older than NVRTC.
    pub(crate) fn compile(&self, target: Target) -> Result<Vec<u8>> {
        let source = CString::new(self.source()).expect("the kernels are text");
        let program = Program(result::create_program(&source, None).during("starting NVRTC")?);
        // The suffix allows Hopper's warpgroup instructions.
        let (arch, suffix) = (target.arch, if target.hopper { "a" } else { "" });
        let options = [format!("--gpu-architecture=sm_{arch}{suffix}"), "--std=c++17".into()];
        // SAFETY: the program is live, and each buffer has the size that NVRTC reports for it.
        unsafe {
            if let Err(error) = result::compile_program(program.0, &options) {
                let log = result::get_program_log(program.0).during("reading NVRTC's log")?;
                let log = CStr::from_ptr(log.as_ptr()).to_string_lossy();
                return Err(BackendError(format!(
                    "the CUDA kernels did not compile: {error}: {log}"
                )));
            }
            let mut size = 0;
            sys::nvrtcGetCUBINSize(program.0, &mut size).result().during("compiling")?;
            let mut code = vec![0_u8; size];
            sys::nvrtcGetCUBIN(program.0, code.as_mut_ptr().cast()).result().during("compiling")?;
            Ok(code)
        }
    }
}

struct Program(sys::nvrtcProgram);

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once.
        let _ = unsafe { result::destroy_program(self.0) };
    }
}
