//! The metrics of each tier of the cache, and of handoffs.

use metrics::{Counter, Gauge};
use terrace_kvcache::{Bytes, Cache, PerTier, Tier, Traffic};

use super::{described_counter as counter, described_gauge as gauge};

struct TrafficMetrics {
    bytes: Counter,
    time: Counter,
    failures: Counter,
}

impl TrafficMetrics {
    fn new(tier: &str, direction: &str) -> Self {
        let labels = [("tier", tier.into()), ("direction", direction.into())];
        Self {
            bytes: counter(
                "terrace_kv_moved_bytes_total",
                "Bytes of blocks that arrived.",
                &labels,
            ),
            time: counter("terrace_kv_transfer_microseconds_total", "Time spent copying.", &labels),
            failures: counter(
                "terrace_kv_transfer_failures_total",
                "Copies that lost blocks.",
                &labels,
            ),
        }
    }

    fn set(&self, traffic: Traffic, block_bytes: Bytes) {
        self.bytes.absolute(traffic.blocks * block_bytes.0);
        self.time.absolute(traffic.time.as_micros() as u64);
        self.failures.absolute(traffic.failures);
    }
}

/// What only the tiers below the device have.
struct LowerMetrics {
    loaded: TrafficMetrics,
    stored: TrafficMetrics,
    stalled: Counter,
    prefetch_used: Counter,
    prefetch_wasted: Counter,
}

pub(crate) struct CacheMetrics {
    block_bytes: Bytes,
    /// Free, held and cached.
    blocks: PerTier<[Gauge; 3]>,
    pub(crate) hit_tokens: PerTier<Counter>,
    lower: [LowerMetrics; 3],
    handoff: TrafficMetrics,
    handoff_blocks: Counter,
    pub(crate) nixl_bytes: Counter,
}

impl CacheMetrics {
    pub(super) fn new(block_bytes: Bytes) -> Self {
        let of = |tier: Tier| ("tier", tier.name().to_owned());
        let blocks = |tier, state: &str| {
            gauge("terrace_kv_blocks", "Blocks by state.", &[of(tier), ("state", state.into())])
        };
        let prefetched = |tier, outcome: &str| {
            let labels = [of(tier), ("outcome", outcome.into())];
            counter(
                "terrace_kv_prefetched_blocks_total",
                "Prefetched blocks, by their fate.",
                &labels,
            )
        };
        Self {
            block_bytes,
            blocks: PerTier::from_fn(|tier| {
                ["free", "held", "cached"].map(|state| blocks(tier, state))
            }),
            hit_tokens: PerTier::from_fn(|tier| {
                counter(
                    "terrace_kv_hit_tokens_total",
                    "Prompt tokens found in a tier.",
                    &[of(tier)],
                )
            }),
            lower: Tier::LOWER.map(|tier| LowerMetrics {
                loaded: TrafficMetrics::new(tier.name(), "load"),
                stored: TrafficMetrics::new(tier.name(), "store"),
                stalled: counter(
                    "terrace_kv_stall_microseconds_total",
                    "Time that requests waited for nothing but blocks.",
                    &[of(tier)],
                ),
                prefetch_used: prefetched(tier, "used"),
                prefetch_wasted: prefetched(tier, "wasted"),
            }),
            handoff: TrafficMetrics::new(Tier::Device.name(), "handoff"),
            nixl_bytes: counter(
                "terrace_kv_nixl_read_bytes_total",
                "Bytes of blocks that were read from peers with NIXL.",
                &[],
            ),
            handoff_blocks: counter(
                "terrace_kv_handoff_blocks_total",
                "Blocks that decode workers got.",
                &[],
            ),
        }
    }

    pub(crate) fn set(&self, cache: &Cache) {
        for tier in Tier::ALL {
            let (blocks, [free, held, cached]) = (cache.total_occupancy(tier), &self.blocks[tier]);
            free.set(blocks.free as f64);
            held.set(blocks.held as f64);
            cached.set(blocks.cached as f64);
        }
        let stats = cache.stats();
        for (metrics, stats) in self.lower.iter().zip(Tier::LOWER.map(|tier| stats.tiers[tier])) {
            metrics.loaded.set(stats.loaded, self.block_bytes);
            metrics.stored.set(stats.stored, self.block_bytes);
            metrics.stalled.absolute(stats.stalled.as_micros() as u64);
            metrics.prefetch_used.absolute(stats.prefetch_used);
            metrics.prefetch_wasted.absolute(stats.prefetch_wasted);
        }
        self.handoff.set(stats.handoff, self.block_bytes);
        self.handoff_blocks.absolute(stats.handoff.blocks);
    }
}
