//! Paged attention against a plain one over contiguous keys and values.

use std::sync::Arc;

use proptest::prelude::*;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use terrace_kvcache::BlockId;
use terrace_model::minifloat::{decode_e4m3, encode_e4m3};
use terrace_model::{Heads, KvDtype};
use terrace_scheduler::{Chunk, Input, RequestId};
use terrace_shape::Shape;

use super::{Attention, Layer};
use crate::Isa;
use crate::cache::{KvCache, Layout};
use crate::simd::dispatch;
use crate::threads::Threads;

/// The output at each position of one sequence.
fn reference(shape: &Shape, qkv: &[f32], dtype: KvDtype, window: Option<usize>) -> Vec<f32> {
    let cached = |x: f32| if dtype == KvDtype::Fp8 { decode_e4m3(encode_e4m3(x)) } else { x };
    let (dim, frequencies) = (shape.head_dim, shape.rope.frequencies(shape.head_dim));
    let head =
        |position: usize, head: usize| &qkv[position * shape.qkv_width() + head * dim..][..dim];
    let rotated = |position: usize, index: usize| -> Vec<f32> {
        let (x, half) = (head(position, index), dim / 2);
        let turn = |d: usize| {
            let (sin, cos) = (position as f32 * frequencies[d % half]).sin_cos();
            x[d] * cos + if d < half { -x[d + half] * sin } else { x[d - half] * sin }
        };
        (0..dim).map(turn).collect()
    };
    let mut out = Vec::new();
    for position in 0..qkv.len() / shape.qkv_width() {
        for index in 0..shape.heads {
            let (query, key) =
                (rotated(position, index), shape.heads + index * shape.kv_heads / shape.heads);
            let score =
                |at| query.iter().zip(rotated(at, key)).map(|(q, k)| q * cached(k)).sum::<f32>();
            let seen = |at: usize| window.is_none_or(|window| position - at < window);
            let weight = |at| if seen(at) { (score(at) / (dim as f32).sqrt()).exp() } else { 0.0 };
            let weights: Vec<f32> = (0..=position).map(weight).collect();
            let total: f32 = weights.iter().sum();
            let value = |at: usize, d: usize| {
                weights[at] * cached(head(at, key + shape.kv_heads)[d]) / total
            };
            out.extend((0..dim).map(|d| (0..=position).map(|at| value(at, d)).sum::<f32>()));
        }
    }
    out
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(64))]

    #[test]
    fn scattered_blocks_and_mixed_chunks_agree_with_the_reference(
        seed: u64,
        dtype in prop_oneof![Just(KvDtype::Auto), Just(KvDtype::Fp8)],
        (kv_heads, group, half_dim) in (1..3_usize, 1..6_usize, 1..25_usize),
        block_size in prop_oneof![Just(16), 1..40_usize],
        window in prop::option::of(1..30_usize),
        sequences in prop::collection::vec((1..40_usize, 1..12_usize), 1..4),
    ) {
        let shape = Shape::from_json(&format!(
            r#"{{"model_type": "llama", "hidden_size": 8, "intermediate_size": 8, "vocab_size": 8,
                "num_hidden_layers": 2, "num_attention_heads": {}, "num_key_value_heads": {kv_heads},
                "head_dim": {}}}"#,
            kv_heads * group, 2 * half_dim,
        )).unwrap();
        let rng = &mut StdRng::seed_from_u64(seed);
        let mut blocks: Vec<_> = (0..150).map(BlockId).collect();
        blocks.shuffle(rng);
        let mut random = |len: usize| -> Vec<f32> { (0..len).map(|_| rng.random_range(-2.0..2.0)).collect() };
        let inputs: Vec<_> = sequences.iter().map(|(a, b)| random((a + b) * shape.qkv_width())).collect();
        let expected: Vec<_> = inputs.iter().map(|qkv| reference(&shape, qkv, dtype, window)).collect();

        for isa in Isa::supported() {
            let mut cache = KvCache::new(Layout::new(&shape, block_size, dtype), 150).unwrap();
            for second_step in [false, true] {
                let (mut chunks, mut qkv, mut wanted) = (Vec::new(), Vec::new(), Vec::<f32>::new());
                for (index, &(first, second)) in sequences.iter().enumerate() {
                    let (start, len) = if second_step { (first, second) } else { (0, first) };
                    let (request, blocks) = (RequestId(0), Arc::new(blocks[50 * index..][..50].to_vec()));
                    chunks.push(Chunk { request, start, len, input: Input::Opaque, blocks, score: None, draw: None });
                    qkv.extend(&inputs[index][start * shape.qkv_width()..][..len * shape.qkv_width()]);
                    wanted.extend(&expected[index][start * shape.q_width()..][..len * shape.q_width()]);
                }
                let (attention, threads) = (Attention::new(&shape, &chunks, false), Threads::new(2).unwrap());
                let mut out = vec![f32::NAN; wanted.len()];
                attention.store(&mut cache, 1, &Heads::default(), &mut qkv);
                let layer = Layer { cache: &cache, index: 1, window };
                dispatch!(isa, simd => attention.attend(simd, &threads, layer, &qkv, &mut out));
                // The cache rounds to f16.
                prop_assert!(out.iter().zip(&wanted).all(|(a, b)| (a - b).abs() < 5e-3), "{isa:?}");
            }
        }
    }
}
