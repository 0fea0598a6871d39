//! Counts the chips that a deployment needs, beyond those that compute.

use std::collections::BTreeSet;

use terrace_kvcache::Tier;
use terrace_timing::{Deployment, Pool};

/// The chips that hold what is lent beyond the workers' own memory, and do nothing else.
pub(super) fn lending(deployment: &Deployment) -> usize {
    let (profile, share) = (deployment.profile, deployment.memory_share());
    let is_beyond = |pool: &&Pool| {
        let blocks = f64::from(pool.blocks[Tier::Device]) + f64::from(pool.blocks[Tier::Remote]);
        let room = pool.footprint.room(profile, share, pool.max_num_batched_tokens);
        room.is_ok_and(|room| blocks * pool.block_bytes.0 as f64 > room * pool.layout.tp as f64)
    };
    let lent = |pool: &Pool| {
        let ranks = (pool.workers.len() * pool.layout.dp) as f64;
        ranks * f64::from(pool.blocks[Tier::Remote]) * pool.block_bytes.0 as f64
    };
    let bytes: f64 = deployment.pools.iter().filter(is_beyond).map(lent).sum();
    (bytes / (profile.chip.hbm_gb.giga() * share)).ceil() as usize
}

/// The racks, cubes or servers of `unit_chips` that have part of a worker in them. Pools that are
/// kept apart, and workers that do not fill a rack evenly, leave gaps.
pub(super) fn occupied_units(deployment: &Deployment, unit_chips: usize) -> usize {
    let size = unit_chips.saturating_mul(deployment.profile.devices_per_chip());
    let units = deployment.pools.iter().flat_map(|pool| {
        let devices = pool.layout.devices();
        pool.workers.iter().flat_map(move |first| first / size..=(first + devices - 1) / size)
    });
    units.collect::<BTreeSet<_>>().len()
}
