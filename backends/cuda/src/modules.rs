//! The modules of kernels that a model needs, each specialized for its sizes and for a GPU.

use terrace_model::{Format, KvDtype};
use terrace_spec::{Activation, GatedDeltaNet, ModelSpec};

use crate::attention_shape::AttentionShape;
use crate::compile::Module;
use crate::device::Target;
use crate::linear::batched_budget;
use crate::pool::PoolLayout;
use crate::sampler::MAX_TOP;
use crate::single::SINGLE_BLOCKS;

/// The names and texts of files in the `kernels` folder, after `common.cu`.
macro_rules! files {
    ($($name:literal),*) => { files!(@all "common.cu", $($name),*) };
    (@all $($name:literal),*) => { &[$(($name, include_str!(concat!("../kernels/", $name)))),*] };
}

/// What the kernels are specialized for.
pub(crate) struct KernelConfig<'a> {
    pub(crate) spec: &'a ModelSpec,
    pub(crate) pool: &'a PoolLayout,
    pub(crate) target: Target,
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

/// The warps in a block of `delta_scan`, which take 16 values of one head each.
pub(crate) fn scan_warps(net: GatedDeltaNet) -> usize {
    [4, 2].into_iter().find(|warps| net.value_dim.is_multiple_of(16 * warps)).unwrap_or(1)
}

/// The checksum of KV blocks, which is the same for every model.
pub(crate) fn checksum() -> Module {
    let mut module = Module::new(files!("checksum.cu"));
    module.define("MAX_TOP", MAX_TOP);
    module.define("ACT_F16", 0);
    module
}

impl KernelConfig<'_> {
    fn module(&self, files: &'static [(&str, &str)], constants: &[(&str, usize)]) -> Module {
        let mut module = Module::new(files);
        let common = [("MAX_TOP", MAX_TOP), ("ACT_F16", usize::from(self.dense == Format::F16))];
        common.iter().chain(constants).for_each(|(name, value)| module.define(name, value));
        module
    }

    /// Everything but the mixers: matmuls, norms, experts and the sampler.
    pub(crate) fn main(&self) -> Module {
        let (spec, moe) = (self.spec, self.spec.moe());
        let has_biases = spec.attentions().any(|attention| attention.output_bias)
            || spec.layers.iter().any(|layer| layer.mlp.has_bias())
            || moe.is_some_and(|moe| moe.bias);
        let mut module = self.module(
            files!(
                "formats.cu",
                "matmul.cu",
                "batched.cu",
                "rows.cu",
                "gates.cu",
                "single.cu",
                "routing.cu",
                "experts.cu",
                "fp8_inputs.cu",
                "sample.cu"
            ),
            &[
                ("HIDDEN", spec.hidden),
                ("INTERMEDIATE", spec.dense_width()),
                ("VOCAB", spec.vocab),
                ("BIASES", has_biases.into()),
                ("NORM_THREADS", norm_threads(spec)),
                ("GATE_THREADS", gate_threads(spec)),
                ("BATCHED_BYTES", batched_budget(self.target)),
                ("SINGLE_BLOCKS", SINGLE_BLOCKS),
                ("EXPERTS", moe.map_or(0, |moe| moe.experts)),
                ("TOP_K", moe.map_or(0, |moe| moe.top_k)),
                ("RENORMALIZE", moe.map_or(0, |moe| moe.renormalize.into())),
                ("SHARED_GATE", moe.map_or(0, |moe| moe.shared_gate.into())),
            ],
        );
        let float = |value: f32| format!("{value:e}f");
        module.define("RESIDUAL_SCALE", float(spec.residual_scale));
        match spec.activation {
            Activation::Silu => {}
            Activation::GeluTanh => module.define("GELU", 1),
            Activation::ClampedSwiglu { alpha, limit } => {
                module.define("SWIGLU_ALPHA", float(alpha));
                module.define("SWIGLU_LIMIT", float(limit));
            }
        }
        let quantized = self.quantized.iter().map(|&format| (format, format!("{format:?}")));
        for (format, reader) in [(self.dense, "Dense".into())].into_iter().chain(quantized) {
            let mut instantiate =
                |kernels| module.append(format!("{kernels}({}, {reader})", format.name()));
            instantiate("FORMAT_KERNELS");
            if format != self.dense {
                instantiate("BATCHED_KERNELS");
            }
            // Only a head is held in INT8.
            if moe.is_some() && format != Format::Int8 {
                instantiate("EXPERT_KERNELS");
            }
        }
        module
    }

    /// The attention of the layers that have this shape.
    pub(crate) fn attention(&self, shape: AttentionShape) -> Module {
        self.module(
            files!("cache.cu", "tile_products.cu", "attention.cu"),
            &[
                ("HEADS", shape.heads.query),
                ("KV_HEADS", shape.heads.kv),
                ("HEAD_DIM", shape.heads.dim),
                ("ROTARY", shape.rotary),
                ("GATED", shape.gated.into()),
                ("KEY_TILE", shape.key_tile()),
                ("PREFILL_ROWS", shape.prefill_rows(self.target)),
                ("ATTENTION_STAGES", shape.stages(self.target)),
                ("BLOCK_SIZE", self.pool.block_size),
                ("BLOCK_BYTES", self.pool.block_bytes),
                ("WINDOW_WIDTH", self.pool.groups.window_width),
                ("KV_FP8", usize::from(self.pool.dtype == KvDtype::Fp8)),
            ],
        )
    }

    pub(crate) fn delta_net(&self, net: GatedDeltaNet) -> Module {
        self.module(
            files!("delta_state.cu", "delta_prefill.cu"),
            &[
                ("KEY_HEADS", net.key_heads),
                ("VALUE_HEADS", net.value_heads),
                ("KEY_DIM", net.key_dim),
                ("VALUE_DIM", net.value_dim),
                ("CONV_KERNEL", net.conv_kernel),
                ("SCAN_WARPS", scan_warps(net)),
                ("BLOCK_BYTES", self.pool.block_bytes),
                ("STATE_PER_BLOCK", self.pool.state_per_block),
            ],
        )
    }
}
