//! Paged attention against the reference.

use std::sync::Arc;

use candle_core::{Device, Tensor};
use proptest::prelude::*;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use terrace_kvcache::BlockId;
use terrace_model::minifloat::{decode_e4m3, encode_e4m3};
use terrace_model::{AttentionParams, KvDtype, reference};
use terrace_scheduler::{BlockTables, Chunk};
use terrace_spec::{Attention, ModelSpec, Purpose};

use super::{AttentionBatch, CachedLayer};
use crate::Isa;
use crate::cache::{KvCache, PageLayout};
use crate::simd::dispatch;
use crate::threads::Threads;

/// The output at each position of one sequence.
fn reference(spec: &Attention, qkv: &[f32], dtype: KvDtype) -> candle_core::Result<Vec<f32>> {
    let round = |x: f32| if dtype == KvDtype::Fp8 { decode_e4m3(encode_e4m3(x)) } else { x };
    let cached = |x: Tensor| {
        Tensor::from_iter(x.flatten_all()?.to_vec1()?.into_iter().map(round), x.device())?
            .reshape(x.shape())
    };
    let qkv = Tensor::new(qkv, &Device::Cpu)?.reshape(((), spec.heads.qkv_width()))?;
    reference::attention(&qkv, spec, None, cached)?.flatten_all()?.to_vec1()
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
        let spec = ModelSpec::from_json(&format!(
            r#"{{"model_type": "llama", "hidden_size": 8, "intermediate_size": 8, "vocab_size": 8,
                "num_hidden_layers": 2, "num_attention_heads": {}, "num_key_value_heads": {kv_heads},
                "head_dim": {}}}"#,
            kv_heads * group, 2 * half_dim,
        ), Purpose::Serve).unwrap();
        let heads = spec.heads();
        let params = AttentionParams {
            spec: Attention { window, ..*spec.attention(1) },
            bias: None,
            norms: None,
            kv_scales: vec![1.0; 2 * kv_heads],
        };
        let rng = &mut StdRng::seed_from_u64(seed);
        let mut blocks: Vec<_> = (0..150).map(BlockId).collect();
        blocks.shuffle(rng);
        let mut random = |len: usize| -> Vec<f32> { (0..len).map(|_| rng.random_range(-2.0..2.0)).collect() };
        let inputs: Vec<_> = sequences.iter().map(|(a, b)| random((a + b) * heads.qkv_width())).collect();
        let expected: Vec<_> = inputs.iter().map(|qkv| reference(&params.spec, qkv, dtype).unwrap()).collect();

        for isa in Isa::supported() {
            let mut cache = KvCache::new(PageLayout::new(&spec, block_size, dtype), 150).unwrap();
            for second_step in [false, true] {
                let (mut chunks, mut qkv, mut wanted) = (Vec::new(), Vec::new(), Vec::<f32>::new());
                for (index, &(first, second)) in sequences.iter().enumerate() {
                    let (start, len) = if second_step { (first, second) } else { (0, first) };
                    let tables = BlockTables { full: blocks[50 * index..][..50].to_vec(), ..BlockTables::default() };
                    chunks.push(Chunk::of_tokens(start, vec![0; len], Arc::new(tables)));
                    qkv.extend(&inputs[index][start * heads.qkv_width()..][..len * heads.qkv_width()]);
                    wanted.extend(&expected[index][start * heads.q_width()..][..len * heads.q_width()]);
                }
                let (attention, threads) = (AttentionBatch::new(&spec, &chunks, false), Threads::new(2).unwrap());
                let mut out = vec![f32::NAN; wanted.len()];
                attention.store(&mut cache, 1, &params, &mut qkv);
                let layer = CachedLayer { cache: &cache, index: 1, params: &params };
                dispatch!(isa, simd => attention.attend(simd, &threads, layer, &qkv, &mut out));
                // The cache rounds to f16.
                prop_assert!(out.iter().zip(&wanted).all(|(a, b)| (a - b).abs() < 5e-3), "{isa:?}");
            }
        }
    }
}
