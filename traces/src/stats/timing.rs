//! Rates and burstiness of arrivals.

/// How fast and how unevenly requests arrive.
#[derive(Debug, Clone, Copy, PartialEq, serde::Serialize)]
pub struct Timing {
    /// The mean rate of requests.
    pub requests_per_s: f64,
    /// The mean rate of prompt tokens.
    pub input_tokens_per_s: f64,
    /// The mean rate of answer tokens.
    pub output_tokens_per_s: f64,
    /// The standard deviation of the gaps over their mean: 1 for a Poisson process, more if burstier.
    pub gap_cv: f64,
    /// The most requests with the same time.
    pub most_at_once: usize,
    /// The most requests within any second.
    pub most_in_a_second: usize,
    /// The most requests within any minute.
    pub most_in_a_minute: usize,
    /// The longest time without an arrival.
    pub longest_gap_s: f64,
}

impl Timing {
    /// Measures sorted arrival times, unless they are all the same.
    pub(super) fn measure(micros: &[i64], input_tokens: u64, output_tokens: u64) -> Option<Self> {
        let seconds = Some(duration_s(micros)).filter(|&seconds| seconds > 0.0)?;
        let gaps = || micros.windows(2).map(duration_s);
        let mean = seconds / gaps().len() as f64;
        let variance = gaps().map(|gap| (gap - mean).powi(2)).sum::<f64>() / gaps().len() as f64;
        Some(Self {
            requests_per_s: micros.len() as f64 / seconds,
            input_tokens_per_s: input_tokens as f64 / seconds,
            output_tokens_per_s: output_tokens as f64 / seconds,
            gap_cv: variance.sqrt() / mean,
            most_at_once: most_within(micros, 1),
            most_in_a_second: most_within(micros, 1_000_000),
            most_in_a_minute: most_within(micros, 60_000_000),
            longest_gap_s: gaps().fold(0.0, f64::max),
        })
    }
}

/// The time from the first of sorted arrivals to the last.
pub(super) fn duration_s(micros: &[i64]) -> f64 {
    micros.first().zip(micros.last()).map_or(0.0, |(first, last)| (last - first) as f64 / 1e6)
}

/// The most arrivals in any half-open window of `width` microseconds.
fn most_within(micros: &[i64], width: i64) -> usize {
    let mut oldest = 0;
    let counts = micros.iter().enumerate().map(|(newest, time)| {
        while time - micros[oldest] >= width {
            oldest += 1;
        }
        newest - oldest + 1
    });
    counts.max().unwrap_or(0)
}
