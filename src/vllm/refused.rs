//! The flags of vLLM that Terrace cannot honour, each with what to do instead.

use anyhow::{Result, bail};
use clap::error::{ContextKind, ContextValue, ErrorKind};

/// Flags, and the advice that they share. A `*` stands for the rest of a name. The names are those
/// of vLLM 0.36, and some of earlier releases that launch commands still have.
const REFUSED: &[(&str, &str)] = &[
    (
        "speculative-model num-speculative-tokens",
        "put it in --speculative-config, as `model` or `num_speculative_tokens`",
    ),
    (
        "enable-lora* lora-* max-lora* max-cpu-loras fully-sharded-loras",
        "merge the adapter into the checkpoint, and serve that",
    ),
    (
        "hf-overrides rope-scaling rope-theta hf-config-path disable-sliding-window model-class-overrides",
        "make the change in config.json, in a copy of the model's folder",
    ),
    (
        "override-generation-config",
        "put the values in a generation_config.json, and pass its folder as --generation-config",
    ),
    (
        "tokenizer-mode config-format",
        "leave it out, and serve a checkpoint that has config.json and tokenizer.json",
    ),
    ("model-impl code-revision", "no code of a model is ever run; leave it out"),
    ("quantization-config", "pass --quant, or convert the model with `terrace quantize`"),
    ("tokenizer-revision", "pass --tokenizer OWNER/NAME@REV"),
    ("download-dir", "set HF_HUB_CACHE"),
    ("hf-token", "set HF_TOKEN"),
    ("device", "pass --backend cpu or --backend cuda"),
    ("device-ids", "pass --devices"),
    ("max-num-queued-reqs max-num-queued-tokens", "pass --max-queued-requests"),
    ("kv-cache-memory-bytes num-gpu-blocks-override", "size the cache with --kv-device"),
    (
        "swap-space kv-offloading-size kv-offloading-backend",
        "keep blocks in host memory with --kv-host, as in --kv-host 16GiB",
    ),
    (
        "cpu-offload-* offload-*",
        "the weights must fit the device; try --quant fp8 or --quant nvfp4",
    ),
    (
        "kv-transfer-config",
        "for NixlConnector, pass --role, --kv-peer and --kv-connector nixl; to offload, --kv-host and --kv-disk",
    ),
    ("calculate-kv-scales", "an FP8 cache always has scales; leave it out"),
    (
        "mamba-* enable-mamba-* disable-hybrid-kv-cache-manager kv-sharing-fast-prefill",
        "windows and recurrent states are always cached, in a layout of their own; leave it out",
    ),
    (
        "enforce-eager compilation-config max-cudagraph-capture-size cuda-graph-sizes \
         cudagraph-capture-sizes attention-backend attention-config moe-backend linear-backend \
         gdn-prefill-backend kernel-config optimization-level performance-mode \
         enable-flashinfer-autotune no-enable-flashinfer-autotune",
        "Terrace chooses its own kernels and graphs; leave it out",
    ),
    (
        "no-enable-chunked-prefill no-async-scheduling scheduling-policy stream-interval \
         long-prefill-token-threshold* max-num-scheduled-tokens scheduler-cls",
        "leave it out; --max-num-batched-tokens and --max-step-ms size the steps",
    ),
    (
        "distributed-executor-backend data-parallel-size-local data-parallel-address \
         data-parallel-rpc-port data-parallel-rank data-parallel-start-rank data-parallel-backend \
         data-parallel-hybrid-lb data-parallel-external-lb decode-context-parallel-size \
         prefill-context-parallel-size all2all-* enable-eplb eplb-config enable-dbo \
         enable-ep-weight-filter api-server-count nnodes node-rank master-addr master-port headless",
        "each worker runs on one device; pass --workers, or put several servers behind a router",
    ),
    (
        "mm-* video-pruning-* media-io-kwargs allowed-local-media-path allowed-media-domains",
        "only text is served; leave it out",
    ),
    ("task runner convert pooler-config", "only generation is served; leave it out"),
    (
        "guided-decoding-backend structured-outputs-config",
        "structured output is always on, with llguidance; leave it out",
    ),
    (
        "tool-server tool-parser-plugin reasoning-parser-plugin middleware logits-processors",
        "the server runs no tools or plug-ins; run them in the client or in a proxy",
    ),
    ("chat-template-content-format", "it is found from the template; leave it out"),
    (
        "ssl-* enable-ssl-refresh root-path uds grpc grpc-port",
        "the server speaks plain HTTP on a port; put a proxy in front of it",
    ),
    (
        "allow-credentials allowed-methods allowed-headers",
        "--allowed-origins allows all methods and headers, and no cookies; leave it out",
    ),
    (
        "enable-log-requests enable-log-outputs max-log-len",
        "prompts and answers are never logged; --record keeps their lengths and times",
    ),
    ("uvicorn-log-level log-level logging-config", "set RUST_LOG"),
    ("otlp-traces-endpoint collect-detailed-traces", "no traces are sent; read /metrics"),
    ("max-logprobs logprobs-mode", "a request may ask for up to 20 logprobs; leave it out"),
    ("return-tokens-as-token-ids", "leave it out; /tokenize gives the ids of a text"),
    ("enable-sleep-mode", "stop the server to free the GPU; --kv-disk keeps its cache"),
];

/// Fails if `flag`, which has no leading dashes, is one of them.
pub(crate) fn check(flag: &str) -> Result<()> {
    let is_meant =
        |name: &str| name.strip_suffix('*').map_or(name == flag, |start| flag.starts_with(start));
    match REFUSED.iter().find(|(names, _)| names.split(' ').any(is_meant)) {
        Some((_, advice)) => bail!("vLLM's --{flag} is not supported: {advice}"),
        None => Ok(()),
    }
}

/// Adds advice to the error for a flag of `serve` that is not listed here.
pub(crate) fn advise(mut error: clap::Error) -> clap::Error {
    let is_flag =
        error.get(ContextKind::InvalidArg).is_some_and(|flag| flag.to_string().starts_with('-'));
    if error.kind() == ErrorKind::UnknownArgument && is_flag {
        let tip = "if it is a flag of vLLM, leave it out: Terrace has no such setting";
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
    }
    error
}
