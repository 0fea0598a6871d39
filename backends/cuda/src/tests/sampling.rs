//! The device's sampler against the host's, on the same logits and random numbers.

use std::sync::Arc;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::json;
use terrace_model::{Capacity, Format, KvDtype, Want, Wanted, sampler};
use terrace_scheduler::{Sampling, SamplingMetadata, TokenMask};

use super::{gpu, spec_with};
use crate::memory::Buffer;
use crate::ops::CudaOps;
use crate::packet::Packet;
use crate::sampler::{SamplerOutput, SamplerSections};

const ROWS: usize = 240;

fn settings(row: usize) -> Sampling {
    let warm = Sampling {
        temperature: 0.8,
        seed: row as u64,
        logprobs: Some(row % 21),
        ..Sampling::default()
    };
    match row % 8 {
        0 => Sampling { temperature: 0.0, ..warm },
        1 => Sampling { top_k: Some(5), ..warm },
        2 => Sampling { top_p: 0.6, ..warm },
        3 => Sampling { min_p: 0.2, top_k: Some(40), top_p: 0.9, ..warm },
        4 => Sampling { temperature: 1e-4, ..warm },
        5 => Sampling { top_p: 1e-4, ..warm },
        6 => Sampling {
            repetition_penalty: 1.5,
            frequency_penalty: 1.0,
            logit_bias: vec![(3, 12.0)],
            ..warm
        },
        _ => warm,
    }
}

#[test]
fn the_device_samples_the_tokens_that_the_host_samples() {
    // The second is read four logits at a time.
    [5003, 9004].into_iter().for_each(check);
}

fn check(vocab: usize) {
    let Some(gpu) = gpu() else { return };
    let spec = spec_with(json!({"vocab_size": vocab}));
    let capacity = Capacity {
        block_size: 16,
        kv_device: None,
        kv_dtype: KvDtype::Auto,
        max_tokens: ROWS,
        max_seqs: 1,
    };
    let ops = CudaOps::new(&gpu, &spec, &[Format::Bf16], &capacity).unwrap();
    let mut rng = StdRng::seed_from_u64(0);
    let logits: Vec<f32> = (0..ROWS * spec.vocab)
        .map(|_| 1.5 * rng.random_range(1e-9..1_f32).ln().abs() - 3.0)
        .collect();
    let want = |row: usize| match row % 11 {
        0 => Want::PromptLogprob { target: row as u32, top: 2 },
        _ => Want::Sample(SamplingMetadata {
            sampling: Arc::new(settings(row)),
            prompt_len: 1000,
            history: settings(row)
                .has_penalty()
                .then(|| Arc::new((0..3000).map(|at| at % 2500).collect())),
            mask: row
                .is_multiple_of(3)
                .then(|| Arc::new(TokenMask::banning(&Vec::from_iter(2000..4000)))),
        }),
    };
    let wanted: Vec<_> = (0..ROWS)
        .map(|row| Wanted { chunk: 0, row, position: row, want: want(row), guess: None })
        .collect();

    let mut packet = Packet::default();
    let sampler_sections =
        SamplerSections::pack(&mut packet, &wanted, spec.vocab, |_| Ok(None)).unwrap();
    let packet = Buffer::holding(&gpu, &[&packet.words]).unwrap();
    let on_device = Buffer::holding(&gpu, &[&logits]).unwrap();
    // SAFETY: the packet is uploaded, and both buffers have a row for each choice.
    unsafe {
        sampler_sections.sample(&ops.kernels, packet.address, 0..ROWS, &on_device, &ops.results)
    }
    .unwrap();

    let results = ops.results.read::<SamplerOutput>(ROWS).unwrap();
    for ((wanted, result), logits) in wanted.iter().zip(results).zip(logits.chunks(spec.vocab)) {
        let (found, expected) =
            (result.sampled_token(wanted, spec.vocab), sampler::sample(logits, wanted, None));
        assert_eq!(found.token, expected.token, "row {}", wanted.row);
        let (found, expected) = (found.logprobs.unwrap(), expected.logprobs.unwrap());
        assert!((found.logprob - expected.logprob).abs() < 1e-4);
        assert_eq!(found.top.len(), expected.top.len());
        assert!(
            found
                .top
                .iter()
                .zip(&expected.top)
                .all(|(a, b)| a.0 == b.0 && (a.1 - b.1).abs() < 1e-4)
        );
    }
}
