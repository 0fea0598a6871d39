//! The Prometheus metrics. Those that vLLM also has keep its names, for gateways and dashboards.

mod activity;
mod cache;
mod drafts;
mod register;

use metrics::{Counter, Gauge, Histogram};
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};
use terrace_kvcache::Bytes;
use terrace_scheduler::Config;

use self::activity::Activity;
use self::cache::CacheMetrics;
use self::drafts::DraftMetrics;
use self::register::{BUCKETS, described_counter, described_gauge, described_histogram};

/// Handles into a registry of this server's own.
pub(crate) struct Metrics {
    pub(crate) registry: PrometheusHandle,
    pub(crate) activity: Activity,
    pub(crate) waiting: Gauge,
    pub(crate) running: Gauge,
    pub(crate) cache_usage: Gauge,
    pub(crate) cache: CacheMetrics,
    pub(crate) drafts: Option<DraftMetrics>,
    pub(crate) prompt_tokens: Counter,
    pub(crate) generation_tokens: Counter,
    pub(crate) cache_queries: Counter,
    pub(crate) cache_hits: Counter,
    pub(crate) preemptions: Counter,
    pub(crate) stopped: Counter,
    pub(crate) reached_length: Counter,
    pub(crate) cancelled: Counter,
    pub(crate) rejected: Counter,
    pub(crate) failed: Counter,
    pub(crate) unauthorized: Counter,
    pub(crate) timed_out: Counter,
    pub(crate) connections: Gauge,
    pub(crate) queue_time: Histogram,
    pub(crate) first_token: Histogram,
    pub(crate) inter_token: Histogram,
    pub(crate) end_to_end: Histogram,
}

impl Metrics {
    pub(crate) fn new(model: &str, config: &Config, block_bytes: Bytes) -> Self {
        let (limits, speculation) = (config.limits(), config.strategy.speculation);
        let builder = PrometheusBuilder::new()
            .set_buckets_for_metric(Matcher::Suffix("_seconds".into()), &BUCKETS);
        let recorder = builder
            .expect("there are buckets")
            // The exporter takes a backslash before a quote or another backslash to be an escape.
            .add_global_label("model_name", model.replace('\\', r"\\"))
            .build_recorder();
        metrics::with_local_recorder(&recorder, || {
            let config = [
                ("block_size", limits.block_size.to_string()),
                ("num_gpu_blocks", limits.device_blocks.to_string()),
            ];
            described_gauge("vllm:cache_config_info", "The size of the device pool.", &config)
                .set(1);
            let finished = |reason: &'static str| {
                let labels = [("finished_reason", reason.into())];
                described_counter(
                    "vllm:request_success_total",
                    "Requests that ran to their end.",
                    &labels,
                )
            };
            Self {
                registry: recorder.handle(),
                activity: Activity::default(),
                waiting: described_gauge(
                    "vllm:num_requests_waiting",
                    "Requests in the queue.",
                    &[],
                ),
                running: described_gauge(
                    "vllm:num_requests_running",
                    "Requests that hold blocks.",
                    &[],
                ),
                cache_usage: described_gauge(
                    "vllm:kv_cache_usage_perc",
                    "The share of blocks held, from 0 to 1.",
                    &[],
                ),
                cache: CacheMetrics::new(block_bytes),
                drafts: speculation.map(|it| DraftMetrics::new(it.max_draft)),
                prompt_tokens: described_counter(
                    "vllm:prompt_tokens_total",
                    "Prompt tokens, cached or not.",
                    &[],
                ),
                generation_tokens: described_counter(
                    "vllm:generation_tokens_total",
                    "Tokens sampled.",
                    &[],
                ),
                cache_queries: described_counter(
                    "vllm:prefix_cache_queries_total",
                    "Prompt tokens looked up.",
                    &[],
                ),
                cache_hits: described_counter(
                    "vllm:prefix_cache_hits_total",
                    "Prompt tokens found.",
                    &[],
                ),
                preemptions: described_counter(
                    "vllm:num_preemptions_total",
                    "Requests sent back to the queue.",
                    &[],
                ),
                stopped: finished("stop"),
                reached_length: finished("length"),
                cancelled: described_counter(
                    "terrace_requests_cancelled_total",
                    "Requests whose client left.",
                    &[],
                ),
                rejected: described_counter(
                    "terrace_requests_rejected_total",
                    "Requests that found the queue full.",
                    &[],
                ),
                failed: described_counter(
                    "terrace_requests_failed_total",
                    "Requests cut off by their grammar, or for falling behind.",
                    &[],
                ),
                unauthorized: described_counter(
                    "terrace_requests_unauthorized_total",
                    "Requests without a valid API key.",
                    &[],
                ),
                timed_out: described_counter(
                    "terrace_clients_timed_out_total",
                    "Clients that stalled in a body or in an answer.",
                    &[],
                ),
                connections: described_gauge("terrace_connections", "Open HTTP connections.", &[]),
                queue_time: described_histogram(
                    "vllm:request_queue_time_seconds",
                    "From queueing to the first step.",
                ),
                first_token: described_histogram(
                    "vllm:time_to_first_token_seconds",
                    "From arrival to the first token.",
                ),
                inter_token: described_histogram(
                    "vllm:inter_token_latency_seconds",
                    "Between tokens.",
                ),
                end_to_end: described_histogram(
                    "vllm:e2e_request_latency_seconds",
                    "From arrival to the last token.",
                ),
            }
        })
    }
}
