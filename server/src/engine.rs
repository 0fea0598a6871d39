//! Chooses a backend, loads a model into it, and sizes the scheduler to match.

use std::path::Path;
use std::str::FromStr;

use terrace_cpu::{CpuBackend, CpuOptions};
use terrace_cuda::{CudaBackend, Gpu, Unavailable};
use terrace_kvcache::{Namespace, Size};
use terrace_model::{BackendError, Capacity, LoadFormat, Model, Quant, Result, Weights};
use terrace_scheduler::{Backend, Limits, TokenId};
use terrace_shape::Shape;

/// The default token budget and batch size on a CPU, where a long step stalls every stream.
const CPU_BATCH: (usize, usize) = (512, 64);
/// The same on a GPU.
const GPU_BATCH: (usize, usize) = (8192, 256);

/// What runs the model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BackendKind {
    /// A GPU if there is one that can run it, and the CPU otherwise.
    Auto,
    /// The CPU.
    Cpu,
    /// The first visible NVIDIA GPU.
    Cuda,
}

impl FromStr for BackendKind {
    type Err = String;

    fn from_str(name: &str) -> std::result::Result<Self, String> {
        match name {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda),
            _ => Err("expected auto, cpu or cuda".into()),
        }
    }
}

/// How to run a model. `None` leaves a choice to the model or the backend; counts are at least 1.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct EngineOptions {
    /// What runs it.
    pub backend: BackendKind,
    /// The format to give its weights.
    pub quant: Option<Quant>,
    /// Where the weights come from.
    pub load_format: LoadFormat,
    /// The longest sequence.
    pub max_model_len: Option<usize>,
    /// Requests that run at once.
    pub max_num_seqs: Option<usize>,
    /// Tokens computed in one step.
    pub max_num_batched_tokens: Option<usize>,
    /// Requests that may wait.
    pub max_queued: usize,
    /// Tokens in a KV block.
    pub block_size: usize,
    /// The size of the KV pool.
    pub kv_device: Option<Size>,
    /// Threads of the CPU backend.
    pub threads: Option<usize>,
    /// Has the CPU backend round wherever the CUDA backend does.
    pub round_like_cuda: bool,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self {
            backend: BackendKind::Auto,
            quant: None,
            load_format: LoadFormat::Auto,
            max_model_len: None,
            max_num_seqs: None,
            max_num_batched_tokens: None,
            max_queued: 2048,
            block_size: 16,
            kv_device: None,
            threads: None,
            round_like_cuda: false,
        }
    }
}

/// A backend, and what its driver must know about it.
pub struct Engine {
    /// Runs the batches.
    pub backend: Box<dyn Backend + Send>,
    /// The sizes to schedule for.
    pub limits: Limits,
    /// Names its blocks.
    pub namespace: Namespace,
    /// Token ids are below this.
    pub vocab: usize,
    /// Tokens that end an answer.
    pub eos_tokens: Vec<TokenId>,
}

impl Engine {
    /// Loads the model in `folder`.
    pub fn load(folder: &Path, options: &EngineOptions) -> Result<Self> {
        let (model, limits) = load_model(folder, options)?;
        if limits.cache_tokens() < limits.max_model_len {
            tracing::warn!(
                "the KV cache holds {} tokens, fewer than the context of {}: longer requests will be refused (see --kv-device)",
                limits.cache_tokens(),
                limits.max_model_len
            );
        }
        let info = model.info().clone();
        Ok(Self {
            backend: model,
            limits,
            namespace: info.namespace(),
            vocab: info.shape.vocab,
            eos_tokens: info.shape.eos_tokens,
        })
    }
}

/// Loads the model in `folder`, and returns it with the limits that it was sized for.
pub fn load_model(folder: &Path, options: &EngineOptions) -> Result<(Box<dyn Model>, Limits)> {
    let weights = Weights::open(folder, options.load_format, options.quant)?;
    let context = weights.shape().max_context;
    let max_model_len = options.max_model_len.unwrap_or(context);
    if max_model_len > context {
        return Err(BackendError(format!(
            "{max_model_len} tokens were asked for, but the model's context is {context}"
        )));
    }
    let gpu = choose_gpu(options.backend, weights.shape())?;
    let (max_tokens, max_seqs) = if gpu.is_some() { GPU_BATCH } else { CPU_BATCH };
    let capacity = Capacity {
        block_size: options.block_size,
        kv_device: options.kv_device,
        max_tokens: options.max_num_batched_tokens.unwrap_or(max_tokens),
        max_seqs: options.max_num_seqs.unwrap_or(max_seqs),
    };
    let model: Box<dyn Model> = match gpu {
        Some(gpu) => Box::new(CudaBackend::load(gpu, &weights, &capacity)?),
        None => {
            let default = CpuOptions::default();
            let threads = options.threads.unwrap_or(default.threads);
            let cpu = CpuOptions { threads, round_like_cuda: options.round_like_cuda, ..default };
            Box::new(CpuBackend::load(&weights, &capacity, cpu)?)
        }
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
        info.weights.format.name(),
        info.device,
        limits.cache_tokens()
    );
    Ok((model, limits))
}

fn choose_gpu(kind: BackendKind, shape: &Shape) -> Result<Option<Gpu>> {
    if kind == BackendKind::Cpu {
        return Ok(None);
    }
    let problem = match Gpu::open(0) {
        Err(Unavailable::NoGpu(_)) if kind == BackendKind::Auto => return Ok(None),
        Err(error) => BackendError::new(error),
        Ok(gpu) => match CudaBackend::supports(shape) {
            Ok(()) => return Ok(Some(gpu)),
            Err(error) => error,
        },
    };
    if kind == BackendKind::Cuda {
        return Err(problem);
    }
    tracing::warn!("{problem}; using the CPU");
    Ok(None)
}
