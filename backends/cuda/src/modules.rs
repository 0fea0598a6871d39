//! The modules of kernels that a model needs, each specialized for its sizes and for a GPU.

use terrace_model::{Format, KvDtype};
use terrace_spec::{Activation, GatedDeltaNet, ModelSpec};

use crate::attention_shape::AttentionShape;
use crate::chain::{CHAIN_LINKS, CHAIN_RING_BYTES, chains};
use crate::compile::Module;
use crate::device::Target;
use crate::fp8_matmul::stages;
use crate::linear::batched_budget;
use crate::packed_matmul::TileShape;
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
    (spec.hidden / 8).next_multiple_of(32).min(1024)
}

/// The warps in a block of `delta_scan`, which take 16 values of one head each.
pub(crate) fn scan_warps(net: GatedDeltaNet) -> usize {
    [4, 2].into_iter().find(|warps| net.value_dim.is_multiple_of(16 * warps)).unwrap_or(1)
}

/// The checksum of KV blocks.
pub(crate) fn checksum() -> Module {
    for_any_model(files!("checksum.cu"))
}

/// What Blackwell's FP4 tensor cores multiply.
pub(crate) fn fp4_operands() -> Module {
    for_any_model(files!("formats.cu", "fp4_operands.cu"))
}

fn for_any_model(files: &'static [(&str, &str)]) -> Module {
    let mut module = Module::new(files);
    module.define("MAX_TOP", MAX_TOP);
    module.define("ACT_F16", 0);
    module
}

fn float(value: f32) -> String {
    format!("{value:e}f")
}

impl KernelConfig<'_> {
    fn module(&self, files: &'static [(&str, &str)], constants: &[(&str, usize)]) -> Module {
        let mut module = Module::new(files);
        module.chains = self.chains();
        let common = [("MAX_TOP", MAX_TOP), ("ACT_F16", usize::from(self.dense == Format::F16))];
        common.iter().chain(constants).for_each(|(name, value)| module.define(name, value));
        module
    }

    pub(crate) fn chains(&self) -> bool {
        chains(self.spec, self.target, &self.quantized)
    }

    fn define_activation(&self, module: &mut Module) {
        match self.spec.activation {
            Activation::Silu => {}
            Activation::GeluTanh => module.define("GELU", 1),
            Activation::ClampedSwiglu { alpha, limit } => {
                module.define("SWIGLU_ALPHA", float(alpha));
                module.define("SWIGLU_LIMIT", float(limit));
            }
        }
    }

    /// The most columns of a matrix, if the model has FP8 weights and the GPU has tensor cores for them.
    pub(crate) fn widest_fp8_input(&self) -> Option<usize> {
        let is_used = self.target.fp8 && self.quantized.contains(&Format::Fp8);
        self.spec.input_widths().into_iter().max().filter(|_| is_used)
    }

    /// Hopper's FP8 matmul, for tiles of this many tokens.
    pub(crate) fn fp8_matmul(&self, tile_tokens: usize) -> Module {
        let mut module = self.module(
            files!("barriers.cu", "hopper.cu", "activation.cu", "fp8_matmul.cu"),
            &[("TILE_TOKENS", tile_tokens), ("MATMUL_STAGES", stages(self.target, tile_tokens))],
        );
        self.define_activation(&mut module);
        module
    }

    /// Hopper's matmul for packed weights of one format.
    pub(crate) fn packed_matmul(&self, format: Format, shape: TileShape) -> Module {
        let mut module = self.module(
            files!("barriers.cu", "hopper.cu", "formats.cu", "packed_matmul.cu"),
            &[
                ("ROW_BLOCKS", shape.rows / 128),
                ("TILE_TOKENS", shape.tokens),
                ("MATMUL_STAGES", shape.stages(self.target, format)),
            ],
        );
        module.define("PACKED_FORMAT", format!("{format:?}"));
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
                "activation.cu",
                "gates.cu",
                "single.cu",
                "barriers.cu",
                "chain.cu",
                "routing.cu",
                "experts.cu",
                "fp8_inputs.cu",
                "finish.cu",
                "sample.cu"
            ),
            &[
                ("HIDDEN", spec.hidden),
                ("WIDEST_FP8_INPUT", self.widest_fp8_input().unwrap_or(0)),
                ("VOCAB", spec.vocab),
                ("BIASES", has_biases.into()),
                ("NORM_THREADS", norm_threads(spec)),
                ("BATCHED_BYTES", batched_budget(self.target)),
                ("SINGLE_BLOCKS", SINGLE_BLOCKS),
                ("CHAINS", self.chains().into()),
                ("CHAIN_LINKS", CHAIN_LINKS),
                ("CHAIN_RING_BYTES", CHAIN_RING_BYTES),
                ("EXPERTS", moe.map_or(0, |moe| moe.experts)),
                ("TOP_K", moe.map_or(0, |moe| moe.top_k)),
                ("RENORMALIZE", moe.map_or(0, |moe| moe.renormalize.into())),
                ("SHARED_GATE", moe.map_or(0, |moe| moe.shared_gate.into())),
            ],
        );
        module.define("RESIDUAL_SCALE", float(spec.residual_scale));
        self.define_activation(&mut module);
        let quantized = self.quantized.iter().map(|&format| (format, format!("{format:?}")));
        for (format, reader) in [(self.dense, "Dense".into())].into_iter().chain(quantized) {
            let mut instantiate =
                |kernels| module.append(format!("{kernels}({}, {reader})", format.name()));
            instantiate("FORMAT_KERNELS");
            if format != self.dense {
                instantiate("BATCHED_KERNELS");
            }
            if format != self.dense && self.chains() {
                instantiate("CHAIN_KERNEL");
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
        let warpgroup = shape.warpgroup_prefill(self.target).unwrap_or_default();
        let decode = shape.decode_batch(self.target, self.pool.dtype).unwrap_or_default();
        self.module(
            files!(
                "barriers.cu",
                "hopper.cu",
                "cache.cu",
                "tile_products.cu",
                "attention.cu",
                "prefill_hopper.cu",
                "staged_keys.cu",
                "decode_batch.cu"
            ),
            &[
                ("HEADS", shape.heads.query),
                ("KV_HEADS", shape.heads.kv),
                ("HEAD_DIM", shape.heads.dim),
                ("ROTARY", shape.rotary),
                ("GATED", shape.gated.into()),
                ("KEY_TILE", shape.key_tile()),
                ("PREFILL_ROWS", shape.prefill_rows()),
                ("ATTENTION_STAGES", shape.stages(self.target)),
                ("WARPGROUP_KEYS", warpgroup.keys),
                ("WARPGROUP_STAGES", warpgroup.stages),
                ("DECODE_WARPS", decode.warps),
                ("DECODE_STAGES", decode.stages),
                ("BLOCK_SIZE", self.pool.block_size),
                ("BLOCK_BYTES", self.pool.block_bytes),
                ("WINDOW_WIDTH", self.pool.groups.window_width),
                ("KV_FP8", usize::from(self.pool.dtype == KvDtype::Fp8)),
                ("CHAINS", self.chains().into()),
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
