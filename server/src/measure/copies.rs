//! Times copies of blocks, with the copier that transfers use.

use std::io;
use std::time::Instant;

use terrace_kvcache::store::{Memory, Span};
use terrace_model::Model;

use super::timings::median;

/// What one timed transfer moves, if the pool is large enough.
const BYTES: usize = 256 << 20;
const ROUNDS: usize = 5;

/// Rates in GB/s.
pub(super) struct Copies {
    pub(super) to_device: f64,
    pub(super) from_device: f64,
    pub(super) within: f64,
    pub(super) latency_us: f64,
}

/// `len` bytes from each pair of places, which are counted in blocks.
fn spans(
    (from, to): (&Memory, &Memory),
    (block, len): (usize, usize),
    pairs: impl Iterator<Item = (usize, usize)>,
) -> Vec<Span> {
    let address =
        |memory: &Memory, index: usize| memory.address(index * block..index * block + len);
    pairs.map(|(a, b)| Span { from: address(from, a), to: address(to, b), len }).collect()
}

/// Fills the rest of an idle model's pool with copies of its first `filled` blocks.
pub(super) fn repeat_blocks(model: &dyn Model, filled: usize) -> io::Result<()> {
    let (info, device) = (model.info(), model.device());
    let (pool, block) = (device.pool(), info.block_bytes.0 as usize);
    let pairs = (filled..info.blocks as usize).map(|index| (index % filled, index));
    // SAFETY: the spans lie in the pool, no source is a target, and no step runs.
    unsafe { device.copier()?.copy(&spans((&pool, &pool), (block, block), pairs)) }
}

/// Times copies within an idle model's pool, and between that and the host.
pub(super) fn time(model: &dyn Model) -> io::Result<Copies> {
    let (info, device) = (model.info(), model.device());
    let (pool, block) = (device.pool(), info.block_bytes.0 as usize);
    let count = BYTES.div_ceil(block).min(info.blocks as usize / 2);
    if count == 0 {
        return Err(io::Error::other("measuring needs a device pool of at least two blocks"));
    }
    let (host, mut copier) = (device.host_memory(count * block)?, device.copier()?);
    let mut seconds = |spans: Vec<Span>| -> io::Result<f64> {
        let round = |_| {
            let start = Instant::now();
            // SAFETY: as in `repeat_blocks`, and the host's memory is this function's own.
            unsafe { copier.copy(&spans) }.map(|()| start.elapsed().as_secs_f64())
        };
        Ok(median((0..ROUNDS).map(round).collect::<io::Result<_>>()?))
    };
    let mut rate = |ends, offset: usize| {
        let pairs = (0..count).map(|index| (index, offset + index));
        Ok::<_, io::Error>(
            (count * block) as f64 / seconds(spans(ends, (block, block), pairs))? / 1e9,
        )
    };
    Ok(Copies {
        from_device: rate((&pool, &host), 0)?,
        to_device: rate((&host, &pool), 0)?,
        within: rate((&pool, &pool), count)?,
        latency_us: 1e6 * seconds(spans((&host, &pool), (block, 4), [(0, 0)].into_iter()))?,
    })
}
