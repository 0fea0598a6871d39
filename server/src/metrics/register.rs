//! Registers a metric together with its help text.

use metrics::{Counter, Gauge, Histogram, counter, gauge, histogram};

/// Seconds, from a GPU's decode step to a long answer on a CPU.
pub(super) const BUCKETS: [f64; 22] = [
    0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1.0, 2.5,
    5.0, 10.0, 20.0, 40.0, 80.0, 160.0, 640.0,
];

pub(super) fn described_gauge(
    name: &'static str,
    help: &'static str,
    labels: &[(&'static str, String)],
) -> Gauge {
    metrics::describe_gauge!(name, help);
    gauge!(name, labels)
}

pub(super) fn described_counter(
    name: &'static str,
    help: &'static str,
    labels: &[(&'static str, String)],
) -> Counter {
    metrics::describe_counter!(name, help);
    counter!(name, labels)
}

pub(super) fn described_histogram(name: &'static str, help: &'static str) -> Histogram {
    metrics::describe_histogram!(name, help);
    histogram!(name)
}
