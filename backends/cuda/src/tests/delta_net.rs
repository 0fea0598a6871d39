//! The gated delta net alone against the reference, on inputs that are hard for its chunked form.

use std::sync::Arc;

use candle_core::{Device, Tensor};
use half::bf16;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::json;
use terrace_model::{Capacity, DeltaNetParams, Format, Ops, reference};
use terrace_scheduler::{Batch, BlockTables, Chunk};

use super::{gpu, hybrids, spec_with};
use crate::memory::Buffer;
use crate::ops::CudaOps;
use crate::packet::Packet;
use crate::step::{BatchSections, DeviceBatch};

const STEPS: [usize; 6] = [1000, 1, 1, 2, 35, 1];

fn check([key_heads, value_heads, key_dim, value_dim, conv_kernel]: [usize; 5]) {
    let Some(gpu) = gpu() else { return };
    let spec = spec_with(json!({
        "model_type": "qwen3_5_text", "num_hidden_layers": 2, "head_dim": 64,
        "full_attention_interval": 2, "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads, "linear_key_head_dim": key_dim,
        "linear_value_head_dim": value_dim, "linear_conv_kernel_dim": conv_kernel,
    }));
    let (net, tokens, rng) =
        (spec.linear().unwrap(), STEPS.iter().sum::<usize>(), &mut StdRng::seed_from_u64(0));
    let mut random =
        |len, peak: f32| -> Vec<_> { (0..len).map(|_| rng.random_range(-peak..peak)).collect() };
    let params = DeltaNetParams {
        spec: net,
        convolution: random(conv_kernel * net.channels(), 1.0),
        // From a state that lasts for all tokens, to one that is gone after each.
        decay_rates: [1e-4, 30.0, 0.02].into_iter().cycle().take(value_heads).collect(),
        dt_bias: random(value_heads, 1.0),
        norm: random(value_dim, 2.0),
        eps: spec.norm_eps,
    };
    // Tokens have much in common, so that their keys are far from orthogonal.
    let (common, own) = (random(net.row_width(), 3.0), random(tokens * net.row_width(), 1.0));
    let inputs: Vec<f32> = own.iter().zip(common.iter().cycle()).map(|(a, b)| a + b).collect();
    let whole = Tensor::from_slice(&inputs, (tokens, net.row_width()), &Device::Cpu).unwrap();
    let expected = reference::gated_delta_net(&whole, &params).unwrap().to_vec2::<f32>().unwrap();

    let capacity = Capacity { max_tokens: STEPS[0], ..hybrids::roomy(16) };
    let ops = CudaOps::new(&gpu, &spec, &[Format::Bf16], &capacity).unwrap();
    let (params, groups) = (ops.load_delta_net(params).unwrap(), ops.pool.groups);
    let tables = Arc::new(BlockTables::take(groups, 0, &mut (0..)));
    let cache =
        &mut Arc::new(Buffer::zeroed(&gpu, groups.state_blocks * ops.pool.block_bytes).unwrap());
    let mut start = 0;
    for len in STEPS {
        let batch = Batch { chunks: vec![Chunk::of_tokens(start, vec![0; len], tables.clone())] };
        let mut packet = Packet::default();
        let layout = BatchSections::pack(&mut packet, &batch, groups, ops.tilings(), |_| 0);
        let packet = Buffer::holding(&gpu, &[&packet.words]).unwrap();
        let rows = &inputs[start * net.row_width()..][..len * net.row_width()];
        let rows = Buffer::holding(&gpu, &[rows]).unwrap();
        let out = ops.new_linear_input(len, net.value_width()).unwrap();
        let step = DeviceBatch { layout, base: packet.address };
        ops.delta_net(&step, cache, 0, &params, &rows, &out).unwrap();

        let (mut error, mut norm) = (0.0, 0.0);
        let found = out.read::<u16>(len * net.value_width()).unwrap();
        for (found, expected) in found.into_iter().zip(expected[start..].iter().flatten()) {
            error += (bf16::from_bits(found).to_f32() - expected).powi(2);
            norm += expected.powi(2);
        }
        // Rounding the outputs to BF16 alone gives 0.0017.
        let error = (error / norm).sqrt();
        println!("{net:?}, {len} tokens from {start}: relative error {error:.4}");
        assert!(error < 0.004);
        start += len;
    }
}

#[test]
fn the_published_heads_agree_with_the_reference() {
    check([2, 6, 128, 128, 4]);
}

#[test]
fn other_sizes_agree_with_the_reference() {
    for sizes in [[1, 10, 16, 48, 2], [3, 3, 80, 32, 1]] {
        check(sizes);
    }
}
