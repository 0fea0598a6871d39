//! Measures this machine with one model, for the simulator: steps, copies and the front end.

mod copies;
mod front_end;
mod steps;
mod timings;

use std::path::Path;

use terrace_model::{BackendError, KvDtype, Result};
use terrace_spec::{ModelSpec, Purpose, WeightFormat};
use terrace_timing::profile::{Measured, Rates, Subject};
use terrace_timing::{KvFormat, Profile};

use self::timings::rounded;
use crate::{EngineOptions, load_model};

/// What to call the results.
#[derive(Clone, Copy, Debug)]
pub struct MeasureNames<'a> {
    /// The profile.
    pub profile: &'a str,
    /// The model.
    pub model: &'a str,
}

/// Loads the model in `folder` and times it. `progress` hears of each size of step that is done.
pub async fn measure(
    folder: &Path,
    options: &EngineOptions,
    names: MeasureNames<'_>,
    progress: &(dyn Fn() + Sync),
) -> Result<Profile> {
    let architecture =
        ModelSpec::from_folder(folder, Purpose::Simulate).map_err(BackendError::new)?;
    let (mut model, limits) = load_model(folder, options)?;
    let info = model.info().clone();
    let (decode, prefill) = steps::Timer::new(&mut *model, limits)?.tables(progress)?;
    let copies = copies::time(&*model).map_err(BackendError::new)?;
    let (request_ms, prompt_token_us) = front_end::time(&info, limits).await?;

    let tokens_per_ms = prefill.iter().map(|series| series.size as f64 / series.ms_by_context[0].1);
    let rates = Rates {
        tflops: 2.0 * architecture.parameters() * tokens_per_ms.fold(0.0, f64::max) / 1e9,
        memory_gb: (info.weights.bytes.0 + info.block_bytes.0 * u64::from(info.blocks)) as f64
            / 1e9,
        copy_gb_s: copies.within,
        to_chip_gb_s: copies.to_device,
        from_chip_gb_s: copies.from_device,
        latency_us: copies.latency_us,
    };
    let quant = options.quant.and_then(|_| WeightFormat::named(info.weights.format.name()));
    let kv = if options.kv_dtype == KvDtype::Fp8 { KvFormat::Fp8 } else { KvFormat::Bf16 };
    let measured = Measured {
        model: names.model.into(),
        subject: Subject::new(&architecture, architecture.formats(quant), kv),
        pipelined: model.depth() > 1,
        kv_device_tokens: limits.cache_tokens(),
        max_num_seqs: limits.max_num_seqs,
        max_num_batched_tokens: limits.max_num_batched_tokens,
        request_ms: rounded(request_ms),
        prompt_token_us: rounded(prompt_token_us),
        decode,
        prefill,
    };
    Ok(Profile::of_measured(names.profile, &info.device, rates, measured))
}
