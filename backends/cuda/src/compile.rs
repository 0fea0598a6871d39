//! Compiles the kernels for one model and one GPU with NVRTC.

use std::ffi::{CStr, CString};

use cudarc::nvrtc::{result, sys};
use terrace_model::{BackendError, Format, KvDtype, Result};
use terrace_spec::ModelSpec;

use crate::attention::{attention_stages, prefill_rows};
use crate::code_cache;
use crate::device::{During, Gpu, Target};
use crate::linear::batched_budget;
use crate::sampler::MAX_TOP;
use crate::single::SINGLE_BLOCKS;

const SOURCES: [(&str, &str); 12] = [
    ("common.cu", include_str!("../kernels/common.cu")),
    ("formats.cu", include_str!("../kernels/formats.cu")),
    ("matmul.cu", include_str!("../kernels/matmul.cu")),
    ("batched.cu", include_str!("../kernels/batched.cu")),
    ("rows.cu", include_str!("../kernels/rows.cu")),
    ("single.cu", include_str!("../kernels/single.cu")),
    ("experts.cu", include_str!("../kernels/experts.cu")),
    ("fp8_inputs.cu", include_str!("../kernels/fp8_inputs.cu")),
    ("cache.cu", include_str!("../kernels/cache.cu")),
    ("tile_products.cu", include_str!("../kernels/tile_products.cu")),
    ("attention.cu", include_str!("../kernels/attention.cu")),
    ("sample.cu", include_str!("../kernels/sample.cu")),
];

/// What the kernels are specialized for.
pub(crate) struct KernelConfig<'a> {
    pub(crate) spec: &'a ModelSpec,
    pub(crate) block_size: usize,
    pub(crate) kv_dtype: KvDtype,
    /// The precision of a matmul's inputs and of unquantized weights: BF16 or F16.
    pub(crate) dense: Format,
    /// The quantized formats that the model has.
    pub(crate) quantized: Vec<Format>,
}

/// The threads that take one row of a norm.
pub(crate) fn norm_threads(spec: &ModelSpec) -> usize {
    (spec.hidden / 16).next_multiple_of(32).min(1024)
}

/// The threads that take one row of gates and round it to E4M3.
pub(crate) fn gate_threads(spec: &ModelSpec) -> usize {
    (spec.dense_width() / 32).next_multiple_of(32).min(1024)
}

impl KernelConfig<'_> {
    fn source(&self, target: Target) -> String {
        let (spec, heads, moe) = (self.spec, self.spec.heads(), self.spec.moe());
        let constants = [
            ("LAYERS", spec.layers.len()),
            ("HIDDEN", spec.hidden),
            ("INTERMEDIATE", spec.dense_width()),
            ("HEADS", heads.query),
            ("KV_HEADS", heads.kv),
            ("HEAD_DIM", heads.dim),
            ("VOCAB", spec.vocab),
            ("BLOCK_SIZE", self.block_size),
            ("KV_FP8", usize::from(self.kv_dtype == KvDtype::Fp8)),
            ("NORM_THREADS", norm_threads(spec)),
            ("GATE_THREADS", gate_threads(spec)),
            ("PREFILL_ROWS", prefill_rows(heads, target)),
            ("ATTENTION_STAGES", attention_stages(heads, target)),
            ("BATCHED_BYTES", batched_budget(target)),
            ("EXPERTS", moe.map_or(0, |moe| moe.experts)),
            ("TOP_K", moe.map_or(0, |moe| moe.top_k)),
            ("RENORMALIZE", moe.map_or(0, |moe| moe.renormalize.into())),
            ("SINGLE_BLOCKS", SINGLE_BLOCKS),
            ("MAX_TOP", MAX_TOP),
            ("ACT_F16", usize::from(self.dense == Format::F16)),
        ];
        let mut lines = constants.map(|(name, value)| format!("#define {name} {value}")).to_vec();
        lines.push(format!("#define RESIDUAL_SCALE {:e}f", spec.residual_scale));
        lines.extend(SOURCES.map(|(file, text)| format!("#line 1 \"{file}\"\n{text}")));
        lines.push(format!("FORMAT_KERNELS({}, Dense)", self.dense.name()));
        lines.extend(self.quantized.iter().map(|format| {
            format!(
                "FORMAT_KERNELS({0}, {format:?}) BATCHED_KERNELS({0}, {format:?})",
                format.name()
            )
        }));
        if moe.is_some() {
            lines.push(format!("EXPERT_KERNELS({}, Dense)", self.dense.name()));
            // Only a head is held in INT8.
            let formats = self.quantized.iter().filter(|format| **format != Format::Int8);
            lines.extend(
                formats.map(|format| format!("EXPERT_KERNELS({}, {format:?})", format.name())),
            );
        }
        lines.join("\n")
    }

    /// What [`compile`](Self::compile) gives, or gave at an earlier start.
    pub(crate) fn code(&self, gpu: &Gpu) -> Result<Vec<u8>> {
        let inputs =
            format!("{} {:?} {}", gpu.libraries.nvrtc, gpu.target, self.source(gpu.target));
        code_cache::cached(code_cache::folder().as_deref(), &inputs, || self.compile(gpu.target))
    }

    /// Machine code. Unlike PTX, it loads on a driver that is older than NVRTC.
    fn compile(&self, target: Target) -> Result<Vec<u8>> {
        let source = CString::new(self.source(target)).expect("the kernels are text");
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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::device::LEAST_SHARED_BYTES;
    use crate::tests::spec_with;

    /// Needs NVRTC but no GPU.
    #[test]
    fn the_kernels_compile_for_hopper_and_ampere() {
        // SAFETY: this only tries to load the library.
        if !unsafe { sys::is_culib_present() } {
            assert!(std::env::var_os("TERRACE_REQUIRE_NVRTC").is_none(), "NVRTC is missing");
            return crate::tests::say_skipped(
                "the_kernels_compile_for_hopper_and_ampere",
                "no NVRTC",
            );
        }
        let shared = spec_with(json!({
            "model_type": "granitemoeshared", "hidden_size": 4096, "num_attention_heads": 32,
            "num_key_value_heads": 8, "shared_intermediate_size": 14336,
        }));
        let wide = spec_with(json!({"head_dim": 256}));
        let quantized =
            vec![Format::Fp8, Format::Fp8Blocks, Format::Int8, Format::Nvfp4, Format::Mxfp4];
        let hopper = Target { arch: 90, hopper: true, shared_bytes: 227 << 10 };
        let ampere = Target { arch: 86, hopper: false, shared_bytes: LEAST_SHARED_BYTES };
        for (target, spec, dense, quantized, kv_dtype) in [
            (hopper, &shared, Format::Bf16, quantized, KvDtype::Auto),
            (ampere, &wide, Format::F16, vec![], KvDtype::Fp8),
        ] {
            let code =
                KernelConfig { spec, block_size: 16, kv_dtype, dense, quantized }.compile(target);
            assert!(code.unwrap_or_else(|error| panic!("{error}")).starts_with(b"\x7fELF"));
        }
    }
}
