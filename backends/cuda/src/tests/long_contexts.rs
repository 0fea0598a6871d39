//! What only long contexts use, against the CPU.

use std::sync::Arc;

use serde_json::json;
use terrace_cpu::{CpuBackend, CpuOptions};
use terrace_model::{Capacity, KvDtype, Model, Weights};
use terrace_scheduler::{Batch, BlockTables, Chunk};

use super::agreement::{TOLERANCE, capacity, mean_difference_of, prompts};
use super::{gpu, spec_with};
use crate::CudaBackend;
use crate::packet::Packet;
use crate::tiles::Decodes;

/// The first prompt takes several steps, and shares its last with the others.
#[test]
fn staged_keys_agree_with_the_cpu() {
    let Some(gpu) = gpu().filter(|gpu| gpu.target.hopper) else { return };
    for (head_dim, block_size, kv_dtype) in [
        (64, 16, KvDtype::Fp8),
        (128, 7, KvDtype::Fp8),
        (128, 16, KvDtype::Auto),
        (256, 16, KvDtype::Auto),
    ] {
        let spec = json!({"num_hidden_layers": 1, "num_attention_heads": 12, "head_dim": head_dim});
        let weights = Weights::dummy(spec_with(spec), None).unwrap();
        let capacity = Capacity { kv_dtype, max_tokens: 1000, ..capacity(block_size) };
        let mut cuda = CudaBackend::load(gpu.clone(), &weights, &capacity).unwrap();
        let difference =
            mean_difference_of(&mut cuda, &weights, capacity, &[2750, 131, 1, 64], false);
        println!("staged keys, heads of {head_dim}: mean logprob difference {difference:.4}");
        assert!(cuda.ops.has_launched("attend_prefill_staged"));
        assert!(difference <= TOLERANCE, "{head_dim}: {difference}");
    }
}

/// Its third chunk takes a split launch and a staged one, and its last is launched apart from the
/// short prompts. Though they are few, they then decode in shares, and without it in tiles, which is
/// another graph of the same size.
#[test]
fn a_long_context_among_short_ones_agrees_with_the_cpu() {
    let Some(gpu) = gpu() else { return };
    let spec = json!({"num_hidden_layers": 2, "num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 64});
    let weights = Weights::dummy(spec_with(spec), None).unwrap();
    let texts = prompts(&[4030, 510, 40, 40]);
    // A step's chunks, each as its text, its start and its length.
    let steps: [&[(usize, usize, usize)]; 7] = [
        &[(0, 0, 2000)],
        &[(0, 2000, 936)],
        &[(0, 2936, 1064)],
        &[(1, 0, 500), (0, 4000, 20), (2, 0, 30), (3, 0, 9)],
        &[(1, 500, 1), (0, 4020, 1), (2, 30, 1)],
        &[(1, 501, 1), (3, 9, 1), (2, 31, 1)],
        &[(3, 10, 1), (1, 502, 1), (0, 4021, 1)],
    ];
    // A slightly different key may round to another E4M3 value. That alone gives 0.055 on the CPU.
    for (kv_dtype, tolerance) in [(KvDtype::Fp8, 2.0 * TOLERANCE), (KvDtype::Auto, TOLERANCE)] {
        let capacity = Capacity { kv_dtype, max_tokens: 2000, ..capacity(16) };
        let mut cuda = CudaBackend::load(gpu.clone(), &weights, &capacity).unwrap();
        let mut cpu = CpuBackend::load(&weights, &capacity, CpuOptions::default()).unwrap();
        let (groups, mut ids) = (cuda.info().groups, 0..);
        let tables =
            [252, 32, 3, 3].map(|blocks| Arc::new(BlockTables::take(groups, blocks, &mut ids)));
        // For each step: its launches, whether it stages keys, and whether it has shares.
        let mut layouts = Vec::new();
        for step in steps {
            let chunk = |&(text, start, len): &(usize, usize, usize)| {
                Chunk::of_tokens(start, texts[text][start..][..len].into(), tables[text].clone())
            };
            let batch = Batch { chunks: step.iter().map(chunk).collect() };
            let tiles = cuda.ops.tilings().next().unwrap().pack(&mut Packet::default(), &batch, 4);
            layouts.push((
                tiles.launches.len(),
                tiles.staged.len > 0,
                matches!(tiles.decodes, Decodes::Shares(_)),
            ));

            let [found, expected] = [cuda.logits(&batch).unwrap(), cpu.logits(&batch).unwrap()];
            let mut errors = found.iter().zip(expected).map(|(a, b)| (a - b).abs());
            for chunk in step {
                let count = chunk.2 * weights.spec().vocab;
                let error = errors.by_ref().take(count).sum::<f32>() / count as f32;
                println!("{kv_dtype:?}, {chunk:?}: mean logit difference {error:.4}");
                assert!(error <= tolerance, "{kv_dtype:?}, {chunk:?}: {error}");
            }
        }
        if gpu.target.hopper {
            assert_eq!(
                layouts[2..],
                [
                    (2, true, false),
                    (2, false, false),
                    (0, false, true),
                    (0, false, false),
                    (0, false, true)
                ]
            );
        }
    }
}
