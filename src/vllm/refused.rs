//! The flags of vLLM that Terrace cannot honour, each with what to do instead.

use anyhow::{Result, bail};

/// Flags, and the advice that they share.
const REFUSED: &[(&str, &str)] = &[
    (
        "speculative-config speculative-model num-speculative-tokens",
        "the server has no speculative decoding; leave it out",
    ),
    (
        "enable-lora lora-modules max-loras max-lora-rank",
        "merge the adapter into the checkpoint, and serve that",
    ),
    (
        "hf-overrides rope-scaling rope-theta hf-config-path",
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
    ("tokenizer-revision", "pass --tokenizer OWNER/NAME@REV"),
    ("download-dir", "set HF_HUB_CACHE"),
    ("hf-token", "set HF_TOKEN"),
    ("device", "pass --backend cpu or --backend cuda"),
    ("kv-cache-memory-bytes num-gpu-blocks-override", "size the cache with --kv-device"),
    (
        "swap-space kv-offloading-size kv-offloading-backend",
        "keep blocks in host memory with --kv-host, as in --kv-host 16GiB",
    ),
    ("cpu-offload-gb", "the weights must fit the device; try --quant fp8 or --quant nvfp4"),
    (
        "kv-transfer-config",
        "for NixlConnector, pass --role, --kv-peer and --kv-connector nixl; to offload, --kv-host and --kv-disk",
    ),
    ("calculate-kv-scales", "an FP8 cache always has scales; leave it out"),
    (
        "mamba-cache-mode mamba-block-size mamba-cache-dtype mamba-ssm-cache-dtype \
         disable-hybrid-kv-cache-manager no-disable-hybrid-kv-cache-manager",
        "windows and recurrent states are always cached, in a layout of their own; leave it out",
    ),
    (
        "enforce-eager compilation-config max-cudagraph-capture-size cuda-graph-sizes \
         cudagraph-capture-sizes attention-backend attention-config moe-backend",
        "Terrace chooses its own kernels and graphs; leave it out",
    ),
    (
        "no-enable-chunked-prefill no-async-scheduling scheduling-policy stream-interval",
        "leave it out; --max-num-batched-tokens and --max-step-ms size the steps",
    ),
    (
        "distributed-executor-backend data-parallel-size-local data-parallel-address \
         data-parallel-rpc-port decode-context-parallel-size all2all-backend enable-eplb \
         api-server-count nnodes node-rank headless",
        "each worker runs on one device; pass --workers, or put several servers behind a router",
    ),
    (
        "mm-encoder-tp-mode mm-processor-kwargs mm-processor-cache-type mm-processor-cache-gb \
         media-io-kwargs allowed-local-media-path",
        "only text is served; leave it out",
    ),
    ("task runner convert", "only generation is served; leave it out"),
    (
        "guided-decoding-backend structured-outputs-config",
        "structured output is always on, with llguidance; leave it out",
    ),
    (
        "tool-server tool-parser-plugin reasoning-parser-plugin middleware",
        "the server runs no tools or plug-ins; run them in the client or in a proxy",
    ),
    ("chat-template-content-format", "it is found from the template; leave it out"),
    (
        "ssl-keyfile ssl-certfile ssl-ca-certs root-path uds",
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
    ("uvicorn-log-level", "set RUST_LOG"),
];

/// Fails if `flag`, which has no leading dashes, is one of them.
pub(crate) fn check(flag: &str) -> Result<()> {
    match REFUSED.iter().find(|(flags, _)| flags.split(' ').any(|each| each == flag)) {
        Some((_, advice)) => bail!("vLLM's --{flag} is not supported: {advice}"),
        None => Ok(()),
    }
}
