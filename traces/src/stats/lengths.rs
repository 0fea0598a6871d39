//! Exact percentiles of token counts, in memory that does not grow with the number of rows.

use rustc_hash::FxHashMap;

/// The distribution of a length, in tokens. Percentiles are by nearest rank.
#[derive(Debug, Clone, Copy, PartialEq, serde::Serialize)]
pub struct Lengths {
    /// The mean.
    pub mean: f64,
    /// The shortest.
    pub min: u32,
    /// The median.
    pub p50: u32,
    /// The 90th percentile.
    pub p90: u32,
    /// The 99th percentile.
    pub p99: u32,
    /// The longest.
    pub max: u32,
}

/// How often each length occurs.
#[derive(Default)]
pub(super) struct LengthCounts(FxHashMap<u32, u64>);

impl LengthCounts {
    pub(super) fn add(&mut self, length: u32) {
        *self.0.entry(length).or_default() += 1;
    }

    pub(super) fn total(&self) -> u64 {
        self.0.iter().map(|(&length, &count)| u64::from(length) * count).sum()
    }

    pub(super) fn summarize(&self) -> Lengths {
        let mut counts: Vec<(u32, u64)> =
            self.0.iter().map(|(&key, &count)| (key, count)).collect();
        counts.sort_unstable();
        let rows: u64 = self.0.values().sum();
        let percentile = |percent: u64| {
            let mut seen = 0;
            let reached = counts.iter().find(|(_, count)| {
                seen += count;
                seen * 100 >= rows * percent
            });
            reached.map_or(0, |&(length, _)| length)
        };
        let [min, p50, p90, p99, max] = [0, 50, 90, 99, 100].map(percentile);
        Lengths { mean: self.total() as f64 / rows.max(1) as f64, min, p50, p90, p99, max }
    }
}
