//! The gated delta net against the reference, over shuffled blocks that hold NaN.

use std::sync::Arc;

use candle_core::{Device, Tensor};
use proptest::prelude::*;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use terrace_model::{DeltaNetParams, KvDtype, reference};
use terrace_scheduler::{BlockTables, Chunk, StateCheckpoint};
use terrace_spec::{ModelSpec, Purpose};

use super::DeltaNet;
use crate::Isa;
use crate::cache::BlockLayout;
use crate::simd::dispatch;
use crate::tests::dirty_cache;
use crate::threads::Threads;

proptest! {
    #![proptest_config(ProptestConfig::with_cases(48))]

    #[test]
    fn chunks_checkpoints_and_resumed_states_agree_with_the_reference(
        seed: u64,
        (key_heads, group, kernel) in (1..3_usize, 1..4_usize, 1..6_usize),
        key_dim in 1..40_usize,
        value_dim in prop_oneof![Just(64), 1..70_usize],
        block_size in 1..20_usize,
        // The tokens of two steps, and where in the first a checkpoint is taken.
        sequences in prop::collection::vec((1..20_usize, 1..6_usize, 0..20_usize), 1..4),
    ) {
        let model = ModelSpec::from_json(&format!(
            r#"{{"model_type": "qwen3_5_text", "hidden_size": 8, "intermediate_size": 8, "vocab_size": 8,
                "num_hidden_layers": 4, "num_attention_heads": 4, "head_dim": 24,
                "linear_num_key_heads": {key_heads}, "linear_num_value_heads": {},
                "linear_key_head_dim": {key_dim}, "linear_value_head_dim": {value_dim},
                "linear_conv_kernel_dim": {kernel}}}"#,
            key_heads * group,
        ), Purpose::Serve).unwrap();
        let (spec, rng) = (model.linear().unwrap(), &mut StdRng::seed_from_u64(seed));
        let mut random = |len: usize| -> Vec<f32> { (0..len).map(|_| rng.random_range(-2.0..2.0)).collect() };
        let params = DeltaNetParams {
            spec,
            convolution: random(kernel * spec.channels()),
            decay_rates: random(spec.value_heads).into_iter().map(|x| (2.0 * x - 1.0).exp()).collect(),
            dt_bias: random(spec.value_heads),
            norm: random(value_dim),
            eps: 1e-2,
        };
        let (row, width) = (spec.row_width(), spec.value_width());
        let inputs: Vec<_> = sequences.iter().map(|(a, b, _)| random((a + b) * row)).collect();
        let expected = |inputs: &Vec<f32>| {
            let inputs = Tensor::new(&inputs[..], &Device::Cpu)?.reshape(((), row))?;
            reference::gated_delta_net(&inputs, &params)?.flatten_all()?.to_vec1::<f32>()
        };
        let expected: Vec<_> = inputs.iter().map(|inputs| expected(inputs).unwrap()).collect();

        for isa in Isa::supported() {
            let layout = BlockLayout::new(&model, block_size, KvDtype::Auto);
            let groups = layout.groups();
            let (cache, mut free) = dirty_cache(layout, 4 * sequences.len() * groups.state_blocks, rng);
            let mut tables = || Arc::new(BlockTables::take(groups, 0, &mut free));
            // Each chunk has the index of its sequence.
            let mut steps: [Vec<(usize, Chunk)>; 3] = Default::default();
            for (index, &(first, second, at)) in sequences.iter().enumerate() {
                let (own, position) = (tables(), 1 + at % first);
                let blocks: Arc<[_]> = tables().state[..].into();
                let checkpoint = Some(StateCheckpoint { position, blocks: blocks.clone() });
                steps[0].push((index, Chunk { checkpoint, ..Chunk::of_tokens(0, vec![0; first], own.clone()) }));
                steps[1].push((index, Chunk::of_tokens(first, vec![0; second], own)));
                // The second request to resume from it shows that the first has left it alone.
                for step in &mut steps[1..] {
                    let rest = Chunk::of_tokens(position, vec![0; first + second - position], tables());
                    step.push((index, Chunk { initial_state: Some(blocks.clone()), ..rest }));
                }
            }
            let mut seen = std::collections::HashMap::new();
            for step in steps {
                let (owners, chunks): (Vec<_>, Vec<_>) = step.into_iter().unzip();
                let tokens = owners.iter().zip(&chunks).flat_map(|(&owner, chunk)| {
                    (chunk.start..chunk.start + chunk.len).map(move |position| (owner, position))
                });
                let rows: Vec<f32> = tokens.clone().flat_map(|(owner, at)| &inputs[owner][at * row..][..row]).copied().collect();
                let mut out = vec![f32::NAN; rows.len() / row * width];
                let net = DeltaNet { cache: &cache, layer: 1, params: &params, chunks: &chunks, inputs: &rows };
                dispatch!(isa, simd => net.run(simd, &Threads::new(2).unwrap(), &mut out));
                for ((owner, at), found) in tokens.zip(out.chunks(width)) {
                    let wanted = &expected[owner][at * width..];
                    prop_assert!(found.iter().zip(wanted).all(|(a, b)| (a - b).abs() < 1e-3), "{isa:?}");
                    prop_assert_eq!(&seen.entry((owner, at)).or_insert(found.to_vec())[..], found);
                }
            }
        }
    }
}
