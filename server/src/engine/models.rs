//! Chooses a backend, and loads a model into it once for each worker.

use std::path::Path;

use terrace_cpu::{CpuBackend, CpuOptions};
use terrace_cuda::{CudaBackend, Gpu, Unavailable};
use terrace_model::{BackendError, Capacity, Model, Result, Weights};
use terrace_scheduler::Limits;
use terrace_shape::Shape;

use super::{BackendKind, EngineOptions};

/// The default token budget and batch size on a CPU, where a long step stalls every stream.
const CPU_BATCH: (usize, usize) = (512, 64);
/// The same on a GPU.
const GPU_BATCH: (usize, usize) = (8192, 256);

/// A model in a backend, and the limits that it was sized for.
pub(super) type Loaded = (Box<dyn Model>, Limits);

/// Loads the model in `folder`, and returns it with the limits that it was sized for.
pub fn load_model(folder: &Path, options: &EngineOptions) -> Result<(Box<dyn Model>, Limits)> {
    Ok(load_models(folder, options, 1, &[])?.remove(0))
}

pub(super) fn load_models(
    folder: &Path,
    options: &EngineOptions,
    workers: usize,
    devices: &[usize],
) -> Result<Vec<Loaded>> {
    let weights = Weights::open(folder, options.load_format, options.quant)?;
    let context = weights.shape().max_context;
    let max_model_len = options.max_model_len.unwrap_or(context);
    if max_model_len > context {
        return Err(BackendError(format!(
            "--max-model-len is {max_model_len}, but the model's context is {context} tokens"
        )));
    }
    let gpus = choose_gpus(options.backend, weights.shape(), workers, devices)?;
    let (max_tokens, max_seqs) = if gpus.is_empty() { CPU_BATCH } else { GPU_BATCH };
    let capacity = Capacity {
        block_size: options.block_size,
        kv_device: options.kv_device,
        kv_dtype: options.kv_dtype,
        max_tokens: options.max_num_batched_tokens.unwrap_or(max_tokens),
        max_seqs: options.max_num_seqs.unwrap_or(max_seqs),
    };
    let load = |worker: usize| {
        let model: Box<dyn Model> = if gpus.is_empty() {
            let default = CpuOptions::default();
            let threads = options.threads.unwrap_or((default.threads / workers).max(1));
            let cpu = CpuOptions { threads, round_like_cuda: options.round_like_cuda, ..default };
            Box::new(CpuBackend::load(&weights, &capacity, cpu)?)
        } else {
            let gpu = gpus[worker % gpus.len()].for_worker((workers - 1 - worker) / gpus.len())?;
            Box::new(CudaBackend::load(gpu, &weights, &capacity)?)
        };
        let info = model.info();
        let limits = Limits {
            block_size: capacity.block_size,
            device_blocks: info.blocks,
            max_model_len,
            max_num_seqs: capacity.max_seqs,
            max_num_batched_tokens: capacity.max_tokens,
            max_queued: options.max_queued,
        };
        tracing::info!(
            "loaded {} of {} weights on {}, with a KV cache of {} tokens",
            info.weights.bytes,
            info.weights.name(),
            info.device,
            limits.cache_tokens()
        );
        Ok((model, limits))
    };
    (0..workers).map(load).collect()
}

/// The GPUs for the workers, or none if they are to use the CPU.
fn choose_gpus(
    kind: BackendKind,
    shape: &Shape,
    workers: usize,
    devices: &[usize],
) -> Result<Vec<Gpu>> {
    let required = kind == BackendKind::Cuda || !devices.is_empty();
    let opened: std::result::Result<Vec<_>, _> = match (kind, devices) {
        (BackendKind::Timing, _) => {
            return Err(BackendError::new(
                "the timing backend computes nothing; use it with serve, or use simulate",
            ));
        }
        (BackendKind::Cpu, []) => return Ok(Vec::new()),
        (BackendKind::Cpu, _) => {
            return Err(BackendError::new("--devices names GPUs, but the backend is the CPU"));
        }
        (_, []) => Gpu::open(0).map(|first| {
            [first].into_iter().chain((1..workers).map_while(|next| Gpu::open(next).ok())).collect()
        }),
        _ => devices.iter().take(workers).map(|&device| Gpu::open(device)).collect(),
    };
    let problem = match (opened, CudaBackend::supports(shape)) {
        (Err(Unavailable::NoGpu(_)), _) if !required => return Ok(Vec::new()),
        (Err(error), _) => BackendError::new(error),
        (Ok(_), Err(error)) => error,
        (Ok(gpus), Ok(())) => {
            gpus.iter().for_each(|gpu| gpus.iter().for_each(|other| gpu.link_to(other)));
            return Ok(gpus);
        }
    };
    if required {
        return Err(problem);
    }
    tracing::warn!("{problem}; using the CPU");
    Ok(Vec::new())
}
