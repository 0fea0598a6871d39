//! Measures prefill and decode speed with the scheduler, kernels and sampler that serve requests.

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde::Serialize;
use terrace_model::{BackendError, Model, Result};
use terrace_scheduler::{Content, Event, Refusal, Request, RequestId, Scheduler, Stopping, turn};

use crate::engine::room_for;
use crate::{EngineOptions, load_model};

/// What to measure.
#[derive(Clone, Copy, Debug)]
pub struct BenchPlan {
    /// Random prompt tokens in each stream. With 0, decoding starts from a single token.
    pub prompt: usize,
    /// Decode steps after the prompt.
    pub generate: usize,
    /// Streams, at least 1.
    pub batch: usize,
    /// Measured rounds, at least 1, after one that warms up.
    pub repeat: usize,
}

/// The medians over the rounds.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct BenchReport {
    /// The version of this format.
    pub version: u32,
    /// The hardware.
    pub device: String,
    /// The format of the layers' weights.
    pub quant: &'static str,
    /// Prompt tokens a second, until every stream has its first token.
    pub prefill_tokens_per_s: Option<f64>,
    /// Tokens a second from then on, summed over the streams.
    pub decode_tokens_per_s: Option<f64>,
    /// The memory that the weights take.
    pub weight_bytes: u64,
}

/// Loads the model in `folder` and measures it.
pub fn bench(folder: &Path, mut options: EngineOptions, plan: BenchPlan) -> Result<BenchReport> {
    let prompt = plan.prompt.max(1);
    let room = room_for(folder, &options, plan.batch, prompt + plan.generate)?;
    options.kv_device.get_or_insert(room);
    options.max_num_seqs.get_or_insert(plan.batch);
    let (mut model, limits) = load_model(folder, &options)?;
    limits.check(prompt, plan.generate + 1).map_err(|refusal| match refusal {
        Refusal::PromptTooLong { .. } => BackendError::new(refusal),
        _ => BackendError(format!("{refusal}; the output is the prefill's token and --gen more")),
    })?;
    let at_once = limits.max_num_seqs.min(limits.max_num_batched_tokens);
    if at_once < plan.batch {
        return Err(BackendError(format!(
            "--batch {} must run at once, but --max-num-seqs and --max-num-batched-tokens allow {at_once} requests",
            plan.batch
        )));
    }
    let (groups, rows) = (limits.groups, (prompt + plan.generate).div_ceil(limits.block_size));
    let each = usize::from(groups.full) * rows + groups.fixed_blocks(rows) + groups.state_blocks;
    let needed = plan.batch * each * limits.block_size;
    let room = limits.device_blocks as usize * limits.block_size;
    if room < needed {
        return Err(BackendError(format!(
            "--batch {} needs a KV cache of {needed} tokens, but it holds {room} (see --kv-device)",
            plan.batch
        )));
    }

    let (info, mut rng) = (model.info().clone(), StdRng::seed_from_u64(0));
    let (mut prefills, mut decodes) = (Vec::new(), Vec::new());
    for _ in 0..=plan.repeat {
        // A salt for each stream keeps even a tiny vocabulary from giving cache hits.
        let stream = |index: usize| {
            let tokens = (0..prompt).map(|_| rng.random_range(0..info.spec.vocab as u32)).collect();
            Content::from_tokens(tokens, info.namespace().hasher(Some(&index.to_string())))
        };
        let streams: Vec<_> = (0..plan.batch).map(stream).collect();
        let mut scheduler = Scheduler::new(limits);
        // Prefill runs alone. Decoding then starts from the cached prompts, so the two never mix.
        let (seconds, _) = run(&mut scheduler, &mut *model, &streams, 1)?;
        prefills.push((plan.batch * prompt) as f64 / seconds);
        if plan.generate > 0 {
            decodes.push(run(&mut scheduler, &mut *model, &streams, plan.generate + 1)?.1);
        }
    }
    Ok(BenchReport {
        version: 1,
        device: info.device,
        quant: info.weights.name(),
        prefill_tokens_per_s: median_after_warm_up(prefills).filter(|_| plan.prompt > 0),
        decode_tokens_per_s: median_after_warm_up(decodes),
        weight_bytes: info.weights.bytes.0,
    })
}

/// The seconds until every stream has a token, and the tokens a second from then on.
fn run(
    scheduler: &mut Scheduler,
    model: &mut dyn Model,
    streams: &[Content],
    max_tokens: usize,
) -> Result<(f64, f64)> {
    let start = Instant::now();
    for (content, id) in streams.iter().cloned().zip((0..).map(RequestId)) {
        let request = Request {
            id,
            parent: None,
            content,
            sampling: Arc::default(),
            stopping: Stopping::after(max_tokens),
        };
        scheduler.add(request).map_err(BackendError::new)?;
    }
    let mut counts = vec![0_usize; streams.len()];
    let mut all_started = None;
    let mut observe = |scheduler: &mut Scheduler| {
        for (id, event) in scheduler.events() {
            counts[id.0 as usize] += usize::from(matches!(event, Event::Token(_)));
        }
        if all_started.is_none() && !counts.contains(&0) {
            all_started = Some((Instant::now(), counts.iter().sum::<usize>()));
        }
    };
    while turn(scheduler, model, &mut observe)? {}
    let (then, tokens_then) = all_started.expect("every request ends with a token");
    let later = counts.iter().sum::<usize>() - tokens_then;
    Ok(((then - start).as_secs_f64(), later as f64 / then.elapsed().as_secs_f64()))
}

fn median_after_warm_up(mut rates: Vec<f64>) -> Option<f64> {
    let rates = rates.get_mut(1..)?;
    rates.sort_by(f64::total_cmp);
    Some(rates.get(rates.len() / 2)?.midpoint(rates[(rates.len() - 1) / 2]))
}
