//! Needs NVRTC but no GPU.

use cudarc::nvrtc::sys;
use serde_json::json;
use terrace_model::{Format, KvDtype};

use super::{hybrids, say_skipped, spec_with};
use crate::attention_shape::AttentionShape;
use crate::device::{LEAST_SHARED_BYTES, Target};
use crate::modules::{KernelConfig, checksum, fp4_operands};
use crate::packed_matmul::TileShape;
use crate::pool::PoolLayout;

#[test]
fn the_kernels_compile_from_ampere_to_blackwell() {
    let mut version = (0, 0);
    // SAFETY: this only tries to load the library, which then writes one number to each argument.
    unsafe {
        if !sys::is_culib_present() {
            assert!(std::env::var_os("TERRACE_REQUIRE_NVRTC").is_none(), "NVRTC is missing");
            return say_skipped("the_kernels_compile_from_ampere_to_blackwell", "no NVRTC");
        }
        sys::nvrtcVersion(&mut version.0, &mut version.1);
    }
    let shared = spec_with(json!({
        "model_type": "granitemoeshared", "hidden_size": 4096, "num_attention_heads": 32,
        "num_key_value_heads": 8, "shared_intermediate_size": 14336,
    }));
    let llama = spec_with(json!({}));
    let chained =
        spec_with(json!({"hidden_size": 1280, "intermediate_size": 2304, "head_dim": 256}));
    let [_, qwen_moe, _, gemma_moe, gpt_oss] = hybrids::families();
    let all = vec![Format::Fp8, Format::Fp8Blocks, Format::Int8, Format::Nvfp4, Format::Mxfp4];
    let hopper = Target { arch: 90, hopper: true, fp8: true, shared_bytes: 227 << 10 };
    let small =
        |arch| Target { arch, hopper: false, fp8: arch >= 89, shared_bytes: LEAST_SHARED_BYTES };
    let large = |arch| Target { arch, hopper: false, ..hopper };
    let [b200, rtx_5090] =
        if version >= (12, 8) { [large(100), small(120)] } else { [small(89); 2] };
    for (target, spec, dense, quantized, kv_dtype) in [
        (small(80), &qwen_moe, Format::F16, vec![], KvDtype::Fp8),
        (small(86), &gemma_moe, Format::Bf16, vec![], KvDtype::Auto),
        (small(89), &llama, Format::Bf16, vec![Format::Fp8], KvDtype::Fp8),
        (hopper, &shared, Format::Bf16, all, KvDtype::Auto),
        (b200, &chained, Format::Bf16, vec![Format::Nvfp4, Format::Int8], KvDtype::Fp8),
        (rtx_5090, &gpt_oss, Format::Bf16, vec![Format::Mxfp4], KvDtype::Auto),
    ] {
        let pool = &PoolLayout::new(spec, 16, kv_dtype);
        let config = KernelConfig { spec, pool, target, dense, quantized };
        assert_eq!(config.chains(), target.arch == 100);
        let attention = AttentionShape::all(spec).into_iter().map(|shape| config.attention(shape));
        let delta_net = spec.linear().map(|net| config.delta_net(net));
        let mut modules = vec![config.main(), checksum()];
        if target.hopper {
            modules.extend([48, 256].map(|tokens| config.fp8_matmul(tokens)));
            modules.push(config.packed_matmul(Format::Mxfp4, TileShape::LARGE));
            modules.extend(
                config.quantized.iter().map(|&it| config.packed_matmul(it, TileShape::SMALL)),
            );
        } else if target.arch >= 100 {
            modules.push(fp4_operands());
        }
        for module in attention.chain(delta_net).chain(modules) {
            let code = module.compile(target).unwrap_or_else(|error| panic!("{error}"));
            assert!(code.starts_with(b"\x7fELF"));
        }
    }
}
