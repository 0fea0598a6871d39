//! Fits the weights and the tiers that live in main memory to the memory that there is.
//!
//! Pools become resident only as they fill, so one that is too large would start well, and get the
//! process killed hours later.

use std::fmt::Write;

use sysinfo::{Process, ProcessRefreshKind, ProcessesToUpdate, System};
use terrace_kvcache::{Bytes, CacheGroups, Size};
use terrace_model::{BackendError, Result};

/// The device pool of a CPU worker, if that much is free.
const DEFAULT_DEVICE_POOL: u64 = 2 << 30;
/// The default pool takes at most this share of what is free. Requests need the rest.
const DEFAULT_SHARE: f64 = 0.8;
/// For the server itself: threads, connections and the books of the cache.
const SERVER_BYTES: u64 = 64 << 20;
/// Free space changes from one start to the next, so an error suggests a little less than there is.
const SUGGESTED_SHARE: f64 = 0.97;

/// The main memory that this process can still take, without swap.
pub(super) fn available() -> Bytes {
    let (mut system, pid) = (System::new(), sysinfo::Pid::from_u32(std::process::id()));
    system.refresh_memory();
    let nothing = ProcessRefreshKind::nothing();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, nothing);
    // A container's limit is on the root of the cgroups that it sees, and a service's on its own.
    let cgroups = [system.cgroup_limits(), system.process(pid).and_then(Process::cgroup_limits)];
    // Their `free_memory` leaves out the page cache, which the kernel gives back when it is needed.
    let left = cgroups.into_iter().flatten().map(|it| it.total_memory.saturating_sub(it.rss));
    Bytes(left.fold(system.available_memory(), u64::min))
}

/// A size a little below `bytes`, as a flag takes it.
pub(super) fn suggestion(bytes: u64) -> String {
    match (bytes as f64 * SUGGESTED_SHARE) as u64 {
        bytes if bytes >= 16 << 20 => format!("{}MiB", bytes >> 20),
        bytes if bytes >= 1 << 10 => format!("{}KiB", bytes >> 10),
        _ => "0".into(),
    }
}

/// The device pool of a worker.
#[derive(Clone, Copy, Debug)]
pub(super) enum DevicePool {
    /// Its backend checks it against the GPU's memory.
    OnGpu,
    /// In main memory, at the size that was asked for.
    Asked(Size),
    /// In main memory, and as large as fits. Other tiers must leave it this many blocks.
    Default { least_blocks: u64 },
}

/// What each worker wants of main memory.
#[derive(Clone, Copy, Debug)]
pub(super) struct Demand {
    pub(super) workers: u64,
    /// Its weights and the buffers of a step.
    pub(super) model: Bytes,
    pub(super) block_size: usize,
    pub(super) block_bytes: Bytes,
    pub(super) groups: CacheGroups,
    pub(super) device: DevicePool,
    pub(super) host: Size,
}

/// What a [`Demand`] gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Fit {
    /// The size of each device pool, if it is in main memory.
    pub(super) device: Option<Size>,
    /// Whether that is a default which had to shrink.
    pub(super) shrunk: bool,
    /// What all workers together leave.
    pub(super) left: Bytes,
}

impl Demand {
    /// Sizes the default pool, or says which sizes would fit in `available`.
    pub(super) fn fit(&self, available: Bytes) -> Result<Fit> {
        let (share, block) =
            (available.0.saturating_sub(SERVER_BYTES) / self.workers, self.block_bytes.0);
        let on_cpu = !matches!(self.device, DevicePool::OnGpu);
        let room = share.saturating_sub(self.model.0);
        let each = match self.workers {
            1 => String::new(),
            workers => format!(" for each of {workers} workers"),
        };
        if on_cpu && room < block {
            return Err(BackendError(format!(
                "the model needs {}{each} before any KV cache, but this process can have only \
                 {available} of memory; try --quant, fewer workers or a smaller model",
                Bytes(self.model.0.saturating_add(SERVER_BYTES / self.workers))
            )));
        }

        let bytes = |size: Size| {
            size.blocks(self.block_size, self.block_bytes, self.groups).saturating_mul(block)
        };
        let (host, mut asked) = (bytes(self.host), Vec::new());
        let least = match self.device {
            DevicePool::Default { least_blocks } => {
                least_blocks.saturating_mul(block).min(DEFAULT_DEVICE_POOL).max(block).min(room)
            }
            DevicePool::Asked(size) => {
                asked.push((bytes(size), "--kv-device"));
                0
            }
            DevicePool::OnGpu => 0,
        };
        asked.push((host, "--kv-host"));
        let total = asked.iter().fold(0_u64, |sum, (bytes, _)| sum.saturating_add(*bytes));
        if total > room - least {
            let beside = if on_cpu { " beside the model" } else { "" };
            return Err(BackendError(format!(
                "a KV cache of {}{each} does not fit{beside} in the {available} of memory that \
                 this process can have; what fits is{}",
                Bytes(total),
                smaller_sizes(asked, room - least)
            )));
        }

        let (mut left, mut shrunk) = (room - total, false);
        let device = match self.device {
            DevicePool::OnGpu => None,
            DevicePool::Asked(size) => Some(size),
            DevicePool::Default { .. } => {
                let pool =
                    ((left as f64 * DEFAULT_SHARE) as u64).min(DEFAULT_DEVICE_POOL).max(least);
                (left, shrunk) = (left - pool, pool < DEFAULT_DEVICE_POOL);
                Some(Size::Bytes(Bytes(pool)))
            }
        };
        Ok(Fit { device, shrunk, left: Bytes(left * self.workers) })
    }
}

/// The flags that must change for all of `asked` to fit in `room`. Small sizes stay as they are.
fn smaller_sizes(mut asked: Vec<(u64, &str)>, mut room: u64) -> String {
    asked.sort_unstable();
    let mut flags = String::new();
    for (index, &(bytes, flag)) in asked.iter().enumerate() {
        let share = room / (asked.len() - index) as u64;
        if bytes > share {
            let _ = write!(flags, " {flag} {}", suggestion(share));
        }
        room -= bytes.min(share);
    }
    flags
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    fn demand(workers: u64, device: DevicePool, host: &str) -> Demand {
        let (model, block_bytes, host) = (Bytes(GIB), Bytes(1 << 20), host.parse().unwrap());
        Demand {
            workers,
            model,
            block_size: 16,
            block_bytes,
            groups: CacheGroups::FULL,
            device,
            host,
        }
    }

    fn asked(size: &str) -> DevicePool {
        DevicePool::Asked(size.parse().unwrap())
    }

    const DEFAULT: DevicePool = DevicePool::Default { least_blocks: 128 };

    #[test]
    fn the_default_pool_shrinks_beside_the_weights_the_host_pool_and_other_workers() {
        let pool = |demand: Demand, gib: u64| {
            let fit = demand.fit(Bytes(gib * GIB + SERVER_BYTES)).unwrap();
            (fit.device.unwrap().blocks(16, Bytes(1 << 20), CacheGroups::FULL), fit.shrunk)
        };
        assert_eq!(pool(demand(1, DEFAULT, "0"), 64), (2048, false));
        assert_eq!(pool(demand(1, DEFAULT, "0"), 2), (819, true));
        assert_eq!(pool(demand(1, DEFAULT, "4GiB"), 6), (819, true));
        assert_eq!(pool(demand(4, DEFAULT, "0"), 8), (819, true));
        assert_eq!(pool(demand(1, DEFAULT, "896MiB"), 2), (128, true));
    }

    #[test]
    fn the_sizes_that_a_refusal_names_fit_and_are_nearly_all_that_does() {
        let available = Bytes(16 * GIB);
        for (workers, device, host, changed) in [
            (1, DEFAULT, "15GiB", &["--kv-host"][..]),
            (1, DevicePool::OnGpu, "18446744073709551615tok", &["--kv-host"]),
            (1, asked("250000tok"), "1GiB", &["--kv-device"]),
            (4, asked("1GiB"), "2GiB", &["--kv-host"]),
            (2, asked("1TB"), "2TB", &["--kv-device", "--kv-host"]),
        ] {
            let mut demand = demand(workers, device, host);
            let error = demand.fit(available).unwrap_err().0;
            let words: Vec<_> = error.split_once("what fits is ").unwrap().1.split(' ').collect();
            assert_eq!(words.iter().step_by(2).copied().collect::<Vec<_>>(), changed, "{error}");
            for pair in words.chunks(2) {
                match pair[0] {
                    "--kv-host" => demand.host = pair[1].parse().unwrap(),
                    _ => demand.device = asked(pair[1]),
                }
            }
            assert!(demand.fit(available).unwrap().left.0 < GIB / 2, "{error}");
        }
    }

    #[test]
    fn weights_that_do_not_fit_are_named_as_the_cause() {
        let error = demand(3, DEFAULT, "1TB").fit(Bytes(3 * GIB)).unwrap_err().0;
        assert!(error.starts_with("the model needs 1.0 GiB for each of 3 workers"), "{error}");
    }
}
