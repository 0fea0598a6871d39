//! Latencies in an HDR histogram, and their summary.

use std::time::Duration;

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

/// The distribution of a latency, in milliseconds. Percentiles are good to three digits; the mean
/// and the maximum are exact.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Latency {
    /// The mean.
    pub mean: f64,
    /// The median.
    pub p50: f64,
    /// The 90th percentile.
    pub p90: f64,
    /// The 99th percentile.
    pub p99: f64,
    /// The longest.
    pub max: f64,
}

/// Latencies in nanoseconds.
#[derive(Debug, Clone)]
pub(super) struct Samples {
    histogram: Histogram<u64>,
    sum: u128,
    max: u64,
}

impl Default for Samples {
    fn default() -> Self {
        let histogram = Histogram::new_with_max(u64::MAX / 2, 3).expect("the bounds are valid");
        Self { histogram, sum: 0, max: 0 }
    }
}

impl Samples {
    pub(super) fn add(&mut self, time: Duration, count: u64) {
        let nanos = u64::try_from(time.as_nanos()).unwrap_or(u64::MAX);
        self.histogram.saturating_record_n(nanos, count);
        self.sum += u128::from(nanos) * u128::from(count);
        self.max = self.max.max(nanos);
    }

    /// `None` if there are no samples.
    pub(super) fn summary(&self) -> Option<Latency> {
        let at = |quantile| self.histogram.value_at_quantile(quantile).min(self.max) as f64 / 1e6;
        (!self.histogram.is_empty()).then(|| Latency {
            mean: self.sum as f64 / self.histogram.len() as f64 / 1e6,
            p50: at(0.5),
            p90: at(0.9),
            p99: at(0.99),
            max: self.max as f64 / 1e6,
        })
    }
}
