//! Chooses the GPUs for the workers, and says why one that is present is not used.

use terrace_cuda::{CudaBackend, Gpu, Unavailable};
use terrace_model::{BackendError, Result};
use terrace_spec::ModelSpec;

use super::options::BackendKind;

/// The GPUs for the workers, or none if they are to use the CPU.
pub(super) fn choose_gpus(
    kind: BackendKind,
    spec: &ModelSpec,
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
        (_, []) => Gpu::open(0)
            .map(|first| [first].into_iter().chain((1..workers).map_while(open_further)).collect()),
        _ => devices.iter().take(workers).map(|&device| Gpu::open(device)).collect(),
    };
    let problem = match (opened, CudaBackend::supports(spec)) {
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

fn open_further(device: usize) -> Option<Gpu> {
    let opened = Gpu::open(device);
    if let Err(problem @ Unavailable::Unusable(_)) = &opened {
        tracing::warn!("device {device}: {problem}; using the devices before it");
    }
    opened.ok()
}
