//! The whole backend against the CPU, on the same dummy weights and under the real scheduler.

use std::ops::Range;
use std::sync::Arc;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::json;
use terrace_cpu::{CpuBackend, CpuOptions};
use terrace_kvcache::Size;
use terrace_model::{Capacity, KvDtype, Model, ModelInfo, Quant, Result, Weights, reference};
use terrace_scheduler::{
    Backend, Batch, BlockTables, Chunk, ChunkOutput, Content, Event, Limits, Request, RequestId,
    SampledToken, Sampling, Scheduler, Stopping, TokenId, turn,
};
use terrace_spec::ModelSpec;

use super::{deferred, gpu, spec_with};
use crate::device::{LEAST_SHARED_BYTES, Target};
use crate::{CudaBackend, Gpu};

pub(super) const TOLERANCE: f32 = 0.05;
const OUTPUT: usize = 24;

/// For each prompt, its scored tokens if any, then its output.
pub(super) fn run(
    backend: &mut dyn Backend,
    (info, capacity): (&ModelInfo, Capacity),
    prompts: &[Vec<TokenId>],
    sampling: impl Fn(usize) -> Sampling,
    output: usize,
) -> Vec<Vec<SampledToken>> {
    let mut scheduler = Scheduler::new(Limits {
        block_size: info.block_size,
        groups: info.groups,
        device_blocks: info.blocks,
        max_model_len: 4096,
        max_num_seqs: capacity.max_seqs,
        max_num_batched_tokens: capacity.max_tokens,
        max_queued: 100,
    });
    for (index, prompt) in prompts.iter().enumerate() {
        let content = Content::from_tokens(prompt.clone(), info.namespace().hasher(None));
        // Unequal lengths take the batch through the sizes of several graphs.
        let (id, stopping) =
            (RequestId(index as u64), Stopping::after(output + index * output / 8));
        scheduler
            .add(Request {
                id,
                parent: None,
                content,
                sampling: Arc::new(sampling(index)),
                stopping,
            })
            .unwrap();
    }
    let mut sampled_tokens = vec![Vec::new(); prompts.len()];
    let mut observe = |scheduler: &mut Scheduler| {
        for (id, event) in scheduler.events() {
            match event {
                Event::PromptLogprobs(prompt_logprobs) => {
                    sampled_tokens[id.0 as usize].extend(prompt_logprobs)
                }
                Event::Token(sampled) => sampled_tokens[id.0 as usize].push(sampled),
                _ => {}
            }
        }
    };
    while turn(&mut scheduler, backend, &mut observe).unwrap() {}
    sampled_tokens
}

pub(super) fn capacity(block_size: usize) -> Capacity {
    let (kv_device, kv_dtype) = (Some(Size::Tokens(8192)), KvDtype::Auto);
    Capacity { block_size, kv_device, kv_dtype, max_tokens: 300, max_seqs: 20 }
}

/// Long, short and single-token prompts; the last shares most of the first.
pub(super) fn prompts(lengths: &[usize]) -> Vec<Vec<TokenId>> {
    let mut rng = StdRng::seed_from_u64(0);
    let random = |&len: &usize| (0..len).map(|_| rng.random_range(0..5003)).collect();
    let mut prompts: Vec<Vec<TokenId>> = lengths.iter().map(random).collect();
    prompts.push([&prompts[0][..lengths[0] - 5], &[7, 8]].concat());
    prompts
}

/// Gives each of two decoding requests the other's first block.
///
/// The two blocks must be of different requests: keys are stored rotated, so attention does not
/// depend on the order of one request's full blocks.
struct SwapBlocks<'a>(&'a mut CudaBackend);

impl Backend for SwapBlocks<'_> {
    fn depth(&self) -> usize {
        self.0.depth()
    }

    fn submit(&mut self, batch: &Batch) -> Result<()> {
        let mut batch = batch.clone();
        if let [a, b, ..] = &mut batch.chunks[..]
            && (a.len, b.len) == (1, 1)
        {
            std::mem::swap(
                &mut Arc::make_mut(&mut a.block_tables).full[0],
                &mut Arc::make_mut(&mut b.block_tables).full[0],
            );
        }
        self.0.submit(&batch)
    }

    fn collect(&mut self) -> Result<Vec<ChunkOutput>> {
        self.0.collect()
    }
}

/// The GPU generates, with every other prompt scored; the CPU then scores all that it saw.
pub(super) fn mean_difference(
    gpu: &Gpu,
    weights: &Weights,
    capacity: Capacity,
    lengths: &[usize],
    swap: bool,
) -> f32 {
    let mut cuda = CudaBackend::load(gpu.clone(), weights, &capacity).unwrap();
    mean_difference_of(&mut cuda, weights, capacity, lengths, swap)
}

pub(super) fn mean_difference_of(
    cuda: &mut CudaBackend,
    weights: &Weights,
    capacity: Capacity,
    lengths: &[usize],
    swap: bool,
) -> f32 {
    let (info, prompts) = (cuda.info().clone(), prompts(lengths));
    let sampling = |index: usize| Sampling {
        temperature: 1.0,
        logprobs: Some(0),
        prompt_logprobs: (index.is_multiple_of(2) && index < lengths.len() && !swap).then_some(0),
        ..Sampling::default()
    };
    let found = match swap {
        true => run(&mut SwapBlocks(cuda), (&info, capacity), &prompts, sampling, OUTPUT),
        false => run(cuda, (&info, capacity), &prompts, sampling, OUTPUT),
    };

    let whole = |(index, sampled_tokens): (usize, &Vec<SampledToken>)| {
        let known = if sampling(index).prompt_logprobs.is_some() {
            &prompts[index][..1]
        } else {
            &prompts[index]
        };
        known.iter().copied().chain(sampled_tokens.iter().map(|sampled| sampled.token)).collect()
    };
    let texts: Vec<Vec<TokenId>> = found.iter().enumerate().map(whole).collect();
    let mut cpu =
        CpuBackend::load(weights, &Capacity { block_size: 16, ..capacity }, CpuOptions::default())
            .unwrap();
    let (info, scoring) =
        (cpu.info().clone(), |_| Sampling { prompt_logprobs: Some(0), ..Sampling::default() });
    let expected = run(&mut cpu, (&info, capacity), &texts, scoring, 1);

    // Each request counts alike, so that a long prompt cannot hide an error in decoding.
    let logprob = |sampled: &SampledToken| sampled.logprobs.as_ref().unwrap().logprob;
    let means = found.iter().zip(&expected).zip(&texts).map(|((found, expected), text)| {
        let expected = &expected[text.len() - 1 - found.len()..];
        found.iter().zip(expected).map(|(a, b)| (logprob(a) - logprob(b)).abs()).sum::<f32>()
            / found.len() as f32
    });
    means.sum::<f32>() / found.len() as f32
}

fn assert_agreement(spec: &ModelSpec, block_size: usize, lengths: &[usize]) {
    let Some(gpu) = gpu() else { return };
    // At a near tie in a router, the two backends pick different experts.
    let tolerance = if spec.moe().is_some() { 1.5 * TOLERANCE } else { TOLERANCE };
    for quant in [Quant::Bf16, Quant::Fp8, Quant::Nvfp4, Quant::Mxfp4] {
        let weights = Weights::dummy(spec.clone(), Some(quant)).unwrap();
        let difference = mean_difference(&gpu, &weights, capacity(block_size), lengths, false);
        println!("{quant:?}: mean logprob difference {difference:.4}");
        assert!(difference <= tolerance, "{quant:?}: {difference}");
    }
}

#[test]
fn every_format_agrees_with_the_cpu() {
    assert_agreement(
        &spec_with(json!({})),
        16,
        &[1100, 64, 1, 17, 333, 2, 5, 40, 9, 30, 3, 12, 7, 21, 4, 6, 8],
    );
}

#[test]
fn wide_heads_an_untied_head_and_odd_blocks_agree_with_the_cpu() {
    let spec = spec_with(json!({
        "num_attention_heads": 16, "num_key_value_heads": 1, "head_dim": 128, "num_hidden_layers": 3,
        "tie_word_embeddings": false,
    }));
    assert_agreement(&spec, 7, &[2200, 70, 1]);
}

#[test]
fn biases_head_norms_and_windows_agree_with_the_cpu() {
    let Some(gpu) = gpu() else { return };
    let families = [
        json!({"model_type": "qwen2", "head_dim": 80, "num_attention_heads": 6}),
        json!({"model_type": "qwen3", "head_dim": 256, "num_attention_heads": 3}),
        json!({"model_type": "mistral", "sliding_window": 150}),
        json!({"model_type": "smollm3", "no_rope_layers": [0, 1], "attention_bias": true, "mlp_bias": true}),
    ];
    for mut family in families {
        family["num_hidden_layers"] = 2.into();
        let weights = Weights::dummy(spec_with(family.clone()), None).unwrap();
        let difference = mean_difference(&gpu, &weights, capacity(16), &[500, 140, 1], false);
        println!("{family}: mean logprob difference {difference:.4}");
        assert!(difference <= TOLERANCE, "{family}: {difference}");
    }
}

fn mixtures() -> [ModelSpec; 3] {
    [
        json!({"model_type": "qwen3_moe", "num_experts": 70, "moe_intermediate_size": 160, "mlp_only_layers": [1]}),
        json!({"model_type": "mixtral", "intermediate_size": 416, "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}),
        json!({"model_type": "granitemoeshared", "intermediate_size": 96, "shared_intermediate_size": 256, "attention_multiplier": 0.125}),
    ]
    .map(|mut config| {
        config["num_hidden_layers"] = 3.into();
        spec_with(config)
    })
}

#[test]
fn experts_agree_with_the_cpu_in_every_format() {
    let lengths = &[700, 64, 1, 17, 2, 5, 40, 9, 30, 3, 12];
    std::thread::scope(|scope| {
        for spec in mixtures() {
            scope.spawn(move || assert_agreement(&spec, 16, lengths));
        }
    });
}

/// The sizes of steps lie on both sides of each change of kernel, and the last is padded for a graph.
#[test]
fn steps_of_every_size_agree_with_the_reference() {
    let Some(gpu) = gpu() else { return };
    let dense =
        spec_with(json!({"num_hidden_layers": 2, "attention_bias": true, "mlp_bias": true}));
    for spec in mixtures().into_iter().chain([dense]) {
        for quant in [None, Some(Quant::Fp8), Some(Quant::Nvfp4)] {
            let weights = Weights::dummy(spec.clone(), quant).unwrap();
            let mut cuda = CudaBackend::load(gpu.clone(), &weights, &capacity(16)).unwrap();
            let tokens = prompts(&[480]).remove(0);
            let expected = reference::logits(&weights, &tokens).unwrap().to_vec2::<f32>().unwrap();
            let mut run = |chunks: &[Range<usize>]| {
                let tables = Arc::new(BlockTables::take(cuda.info().groups, 30, &mut (0..)));
                let chunk = |range: &Range<usize>| {
                    Chunk::of_tokens(range.start, tokens[range.clone()].into(), tables.clone())
                };
                let found =
                    cuda.logits(&Batch { chunks: chunks.iter().map(chunk).collect() }).unwrap();
                let expected = chunks.iter().flat_map(|range| expected[range.clone()].concat());
                let errors = found.iter().zip(expected).map(|(a, b)| (a - b).abs());
                errors.sum::<f32>() / found.len() as f32
            };
            let steps = [0..300, 300..420, 420..450, 450..466, 466..469];
            let mut errors = steps.map(|step| run(&[step])).to_vec();
            errors.push(
                (469..480).map(|at| run(std::slice::from_ref(&(at..at + 1)))).sum::<f32>() / 11.0,
            );
            errors.push(run(&[100..101, 200..201, 300..301, 350..351, 400..401]));
            println!("{:?} {quant:?}: mean logit differences {errors:.4?}", spec.moe());
            assert!(errors.iter().all(|&error| error <= 2.0 * TOLERANCE), "{errors:?}");
        }
    }
}

/// As on an RTX 3090 or 4090: 99 KiB of shared memory, and none of Hopper's own instructions.
#[test]
fn the_kernels_for_the_smallest_gpus_agree_with_the_cpu() {
    let Some(mut gpu) = gpu() else { return };
    gpu.target = Target { hopper: false, shared_bytes: LEAST_SHARED_BYTES, ..gpu.target };
    for (head_dim, quant) in [(256, Quant::Bf16), (192, Quant::Fp8), (128, Quant::Nvfp4)] {
        let spec = spec_with(json!({
            "model_type": "mixtral", "head_dim": head_dim, "num_attention_heads": 16,
            "num_key_value_heads": 1, "num_hidden_layers": 2, "intermediate_size": 256,
        }));
        let weights = Weights::dummy(spec, Some(quant)).unwrap();
        let difference = mean_difference(&gpu, &weights, capacity(16), &[800, 140, 1], false);
        println!("small GPU, heads of {head_dim}: mean logprob difference {difference:.4}");
        assert!(difference <= TOLERANCE, "{head_dim}: {difference}");
    }
}

/// No matmul goes to cuBLASLt, whose kernels `compute-sanitizer --tool racecheck` does not pass.
#[test]
fn our_kernels_alone_agree_with_the_cpu() {
    let Some(gpu) = gpu() else { return };
    let spec = json!({"num_hidden_layers": 1, "num_key_value_heads": 9, "intermediate_size": 256});
    let weights = Weights::dummy(spec_with(spec), Some(Quant::Nvfp4)).unwrap();
    let capacity = Capacity { max_tokens: 250, ..capacity(16) };
    let difference = mean_difference(&gpu, &weights, capacity, &[600, 40, 3], false);
    println!("our kernels alone: mean logprob difference {difference:.4}");
    assert!(difference <= TOLERANCE, "{difference}");
}

/// So many sequences that no thread blocks split their keys, and FP8 weights get FP8 inputs.
#[test]
fn a_full_batch_agrees_with_the_cpu() {
    let Some(gpu) = gpu() else { return };
    let spec = spec_with(json!({"num_key_value_heads": 9, "num_hidden_layers": 2}));
    let weights = Weights::dummy(spec, Some(Quant::Fp8)).unwrap();
    let capacity = Capacity { max_seqs: 48, max_tokens: 1000, ..capacity(16) };
    let difference = mean_difference(&gpu, &weights, capacity, &[70; 40], false);
    println!("a full batch: mean logprob difference {difference:.4}");
    assert!(difference <= TOLERANCE, "{difference}");
}

/// With an FP8 cache, the inputs of all four projections are rounded. The CPU does so too if it is asked.
fn assert_fp8_inputs_agree(spec: ModelSpec, tokens: usize) {
    let Some(gpu) = gpu() else { return };
    let weights = Weights::dummy(spec, Some(Quant::Fp8)).unwrap();
    let capacity = Capacity { kv_dtype: KvDtype::Fp8, ..capacity(16) };
    let logits = |model: &mut dyn Model| {
        let tables = Arc::new(BlockTables::take(model.info().groups, 13, &mut (0..)));
        let chunks = vec![Chunk::of_tokens(0, prompts(&[tokens]).remove(0), tables)];
        model.logits(&Batch { chunks }).unwrap()
    };
    let found = logits(&mut CudaBackend::load(gpu, &weights, &capacity).unwrap());
    let [alike, exact] = [true, false].map(|round_like_cuda| {
        let options = CpuOptions { round_like_cuda, ..CpuOptions::default() };
        let expected = logits(&mut CpuBackend::load(&weights, &capacity, options).unwrap());
        found.iter().zip(expected).map(|(a, b)| (a - b).abs()).sum::<f32>() / found.len() as f32
    });
    println!("mean logit difference {alike:.4} when rounding alike, {exact:.4} otherwise");
    assert!(alike <= 2.0 * TOLERANCE && alike < 0.75 * exact, "{alike}, {exact}");
}

#[test]
fn fp8_inputs_agree_with_the_cpu_that_rounds_alike() {
    assert_fp8_inputs_agree(spec_with(json!({"num_hidden_layers": 1})), 200);
}

#[test]
fn fp8_inputs_agree_where_rope_adds_up_a_split_matmul() {
    assert_fp8_inputs_agree(deferred::llama(1, true), 64);
}

/// One layer, because a value that rounds the other way in FP8 moves the next layer's by a step.
#[test]
fn an_fp8_cache_agrees_with_the_cpu() {
    let Some(gpu) = gpu() else { return };
    for (head_dim, block_size) in [(64, 16), (128, 7), (16, 16)] {
        let spec = json!({"num_hidden_layers": 1, "num_attention_heads": 6, "head_dim": head_dim});
        let weights = Weights::dummy(spec_with(spec), None).unwrap();
        let capacity = Capacity { kv_dtype: KvDtype::Fp8, ..capacity(block_size) };
        let difference = mean_difference(&gpu, &weights, capacity, &[700, 64, 1, 17], false);
        println!("FP8 cache: mean logprob difference {difference:.4}");
        assert!(difference <= TOLERANCE, "{difference}");
    }
}

#[test]
fn swapping_two_kv_blocks_fails_the_comparison() {
    let Some(gpu) = gpu() else { return };
    let weights = Weights::dummy(spec_with(json!({})), None).unwrap();
    let [intact, swapped] =
        [false, true].map(|swap| mean_difference(&gpu, &weights, capacity(16), &[100, 100], swap));
    println!("mean logprob difference {intact:.4} intact, {swapped:.4} swapped");
    assert!(intact <= TOLERANCE && swapped > 2.0 * TOLERANCE);
}

#[test]
fn a_penalty_sees_the_token_that_is_still_being_sampled() {
    let Some(gpu) = gpu() else { return };
    let weights = Weights::dummy(spec_with(json!({})), None).unwrap();
    let mut cuda = CudaBackend::load(gpu, &weights, &capacity(16)).unwrap();
    // Each token leads until it has been sampled once.
    let logit_bias: Vec<_> = (0..4).map(|token| (token, 400.0 - 50.0 * token as f32)).collect();
    let sampling = |_| Sampling {
        logit_bias: logit_bias.clone(),
        presence_penalty: 1000.0,
        ..Sampling::default()
    };
    let info = cuda.info().clone();
    let sampled_tokens = run(&mut cuda, (&info, capacity(16)), &[vec![9; 3]], sampling, 4);
    assert_eq!(
        sampled_tokens[0].iter().map(|sampled| sampled.token).collect::<Vec<_>>(),
        [0, 1, 2, 3]
    );
}
