//! Whole steps of one model, as they were timed on a machine that Terrace ran on.

use serde::{Deserialize, Serialize};

use super::{Basis, Chip, Fabric, Figure, Host, Network, Profile, Transfers, VERSION};

/// The model and formats that steps were timed for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Subject {
    pub layers: usize,
    pub hidden: usize,
    pub vocab: usize,
    pub million_parameters: u64,
    pub weights: String,
    pub kv_bytes_per_token: u64,
}

impl std::fmt::Display for Subject {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { layers, hidden, million_parameters, weights, kv_bytes_per_token, .. } = self;
        write!(
            f,
            "{million_parameters} million parameters in {weights}, {layers} layers of width {hidden} \
             and {kv_bytes_per_token} bytes of cache a token"
        )
    }
}

/// Steps of one size.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Series {
    /// The sequences that decode, or the tokens of a chunk of one prompt.
    pub size: usize,
    /// The tokens that each sequence had cached, in rising order, each with the step's milliseconds.
    pub ms_by_context: Vec<(usize, f64)>,
}

/// What `terrace calibrate --measure` found. A profile that has this describes nothing else.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Measured {
    /// The model, as it was named.
    pub model: String,
    /// What another model must have in common with it.
    pub subject: Subject,
    /// Whether a step is scheduled while the one before it runs.
    pub pipelined: bool,
    /// The default of `--kv-device`.
    pub kv_device_tokens: usize,
    /// The default of `--max-num-seqs`.
    pub max_num_seqs: usize,
    /// The default of `--max-num-batched-tokens`.
    pub max_num_batched_tokens: usize,
    /// The way of a request to the scheduler, and of its first token back.
    pub request_ms: f64,
    /// What each token of its prompt adds to that.
    pub prompt_token_us: f64,
    /// Steps that only decode, by rising size.
    pub decode: Vec<Series>,
    /// Steps with one chunk of a prompt, by rising size.
    pub prefill: Vec<Series>,
}

/// The rates of a measured machine in GB/s, and the rest that its profile needs.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "as in `Chip` and `Host`")]
pub struct Rates {
    pub tflops: f64,
    pub memory_gb: f64,
    /// Within the device's memory.
    pub copy_gb_s: f64,
    pub to_chip_gb_s: f64,
    pub from_chip_gb_s: f64,
    pub latency_us: f64,
}

impl Measured {
    pub(super) fn check(&self) -> Result<(), String> {
        let is_time = |time: f64| (0.0..=1e9).contains(&time);
        for (name, table) in [("decode", &self.decode), ("prefill", &self.prefill)] {
            let is_sound = |Series { size, ms_by_context: points }: &Series| {
                *size > 0
                    && !points.is_empty()
                    && points.is_sorted_by(|a, b| a.0 < b.0)
                    && points.iter().all(|&(_, ms)| is_time(ms))
            };
            if table.is_empty()
                || !table.is_sorted_by(|a, b| a.size < b.size)
                || !table.iter().all(is_sound)
            {
                return Err(format!(
                    "`measured.{name}` needs rising sizes, each with times for rising contexts"
                ));
            }
        }
        let counts = [self.kv_device_tokens, self.max_num_seqs, self.max_num_batched_tokens];
        match is_time(self.request_ms) && is_time(self.prompt_token_us) && !counts.contains(&0) {
            true => Ok(()),
            false => Err("`measured` has a negative time or a limit of 0".into()),
        }
    }
}

impl Profile {
    /// The profile of the machine that `title` describes. Each worker has a device like it.
    pub fn of_measured(name: &str, title: &str, rates: Rates, measured: Measured) -> Self {
        let figure = |basis, value: f64, source: &str| Figure {
            value: ((value * 1e3).round() / 1e3).clamp(1e-3, 1e7),
            basis,
            source: source.into(),
        };
        let timed = |value, source| figure(Basis::Measured, value, source);
        let assumed = |value, source| figure(Basis::Assumed, value, source);
        let tflops = timed(rates.tflops, "the fastest step; the times of steps do not follow it");
        let in_memory = timed(rates.copy_gb_s, "copies of blocks within the device");
        Self {
            version: VERSION,
            name: name.into(),
            title: title.into(),
            platform: "measured".into(),
            generation: "measured".into(),
            kernels_like: None,
            default_stack: "terrace".into(),
            caveats: Vec::new(),
            chip: Chip {
                devices: assumed(1.0, "one worker's device"),
                bf16_tflops: tflops.clone(),
                fp8_tflops: tflops,
                fp4_tflops: None,
                hbm_gb: timed(rates.memory_gb, "the weights and the device pool"),
                hbm_gb_s: timed(
                    2.0 * rates.copy_gb_s,
                    "copies within the device, read and written",
                ),
                usable_memory: assumed(1.0, "only what was used is counted"),
            },
            padding: None,
            host: Host {
                link: "host link".into(),
                chips: assumed(1.0, "each worker has a host to itself"),
                memory_gb: assumed(1000.0, "--kv-host fits"),
                memory_gb_s: assumed(
                    rates.to_chip_gb_s + rates.from_chip_gb_s,
                    "the two directions do not hinder each other",
                ),
                to_chip_gb_s: timed(rates.to_chip_gb_s, "copies of single blocks"),
                from_chip_gb_s: timed(rates.from_chip_gb_s, "copies of single blocks"),
                latency_us: timed(rates.latency_us, "a copy of a few bytes"),
                disk_gb_s: assumed(2.0, "one NVMe disk"),
                disk_latency_us: assumed(100.0, "an NVMe read"),
            },
            fabric: Fabric {
                link: "device link".into(),
                chips: assumed(8.0, "workers in one process"),
                peak_gb_s: in_memory.clone(),
                copy_gb_s: in_memory,
                hop_us: assumed(rates.latency_us, "as to the host"),
                sharp_gain: None,
            },
            torus: None,
            network: Network {
                infiniband_gb_s: None,
                infiniband_us: None,
                ethernet_gb_s: assumed(1.2, "10 Gb/s"),
                ethernet_us: assumed(100.0, "TCP through one switch"),
            },
            transfers: Transfers {
                copy_us: assumed(0.0, "it is part of the rates"),
                two_sided_us: assumed(0.0, "Terrace's transfers are one-sided"),
                two_sided_share: assumed(0.0, "Terrace's transfers are one-sided"),
            },
            expert_skew: assumed(1.0, "the model has no experts"),
            gather_prompts_ms: assumed(0.0, "a worker has one rank"),
            calibration: Default::default(),
            measured: Some(measured),
            coverage: Vec::new(),
            kernels: Vec::new(),
            software: Vec::new(),
        }
    }
}
