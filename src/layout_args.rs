//! The flags that put a model on a modelled machine, for `simulate` and `serve --backend timing`.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use terrace_hub::{Parts, at_revision, locate};
use terrace_kvcache::HostSize;
use terrace_spec::{ModelSpec, Purpose};
use terrace_timing::links::{NetworkKind, Transport, Wiring};
use terrace_timing::{Options, PoolOptions, Pools, Profile, Stack};

use crate::cluster_args::ClusterArgs;
use crate::engine_args::{ModelArgs, count};

const DEVICES: std::ops::RangeInclusive<u64> = 1..=1024;

#[derive(clap::Args, Default, PartialEq)]
#[command(next_help_heading = "Simulated hardware")]
pub(crate) struct LayoutArgs {
    /// The chip, such as h100, gb300 or tpuv7
    ///
    /// One of gb300, gb200, b300, b200, h200, h100, rubin and tpuv7, or a profile file. `plan`
    /// takes a list, as gb300,tpuv7
    #[arg(long, value_name = "NAME")]
    pub(crate) hardware: Option<String>,
    /// The serving software to simulate
    ///
    /// Add a month for an earlier version, as in sglang@2026-04 [default: trtllm on GPUs, vllm on
    /// TPUs]
    #[arg(long, value_name = "trtllm|sglang|vllm|terrace")]
    stack: Option<Stack>,
    /// Tensor-parallel size [default: 1]
    ///
    /// It counts devices, and a TPUv7 chip has two [range: 1 to 1024]
    #[arg(long, value_name = "N", value_parser = count(DEVICES))]
    pub(crate) tp: Option<usize>,
    /// Data-parallel attention ranks in a worker, each of --tp devices [default: what --ep needs]
    /// [range: 1 to 1024]
    #[arg(long, value_name = "N", value_parser = count(DEVICES))]
    dp: Option<usize>,
    /// Expert-parallel size [default: 1, or all of a worker's devices with --dp] [range: 1 to 1024]
    #[arg(long, value_name = "N", value_parser = count(DEVICES))]
    ep: Option<usize>,
    /// --tp for the prefill workers [range: 1 to 1024]
    #[arg(long, value_name = "N", value_parser = count(DEVICES), requires = "prefill_workers")]
    prefill_tp: Option<usize>,
    /// --dp for the prefill workers [range: 1 to 1024]
    #[arg(long, value_name = "N", value_parser = count(DEVICES), requires = "prefill_workers")]
    prefill_dp: Option<usize>,
    /// --ep for the prefill workers [range: 1 to 1024]
    #[arg(long, value_name = "N", value_parser = count(DEVICES), requires = "prefill_workers")]
    prefill_ep: Option<usize>,
    /// --tp for the decode workers [range: 1 to 1024]
    #[arg(long, value_name = "N", value_parser = count(DEVICES), requires = "decode_workers")]
    decode_tp: Option<usize>,
    /// --dp for the decode workers [range: 1 to 1024]
    #[arg(long, value_name = "N", value_parser = count(DEVICES), requires = "decode_workers")]
    decode_dp: Option<usize>,
    /// --ep for the decode workers [range: 1 to 1024]
    #[arg(long, value_name = "N", value_parser = count(DEVICES), requires = "decode_workers")]
    decode_ep: Option<usize>,
    /// Put the decode workers in another rack or pod, so that KV transfers cross the network
    #[arg(long, requires = "decode_workers")]
    pools_apart: bool,
    /// The network between racks [default: infiniband, where there is one]
    #[arg(long, value_name = "infiniband|ethernet")]
    network: Option<NetworkKind>,
    /// How workers transfer KV blocks: one-sided (NIXL, NVSHMEM) or two-sided (NCCL) [default:
    /// one-sided]
    #[arg(long, value_name = "one-sided|two-sided")]
    kv_transport: Option<Transport>,
    /// Whether a rack's NVLink switch does reductions (NVLink SHARP) [default: on]
    #[arg(long, value_name = "on|off", value_parser = clap::builder::BoolishValueParser::new())]
    sharp: Option<bool>,
    /// The share of a GPU's memory for weights and KV cache, above 0 and up to 1
    ///
    /// It applies to a real GPU too [default: 0.92 in a simulation, else see --kv-device]
    #[arg(long, value_name = "SHARE")]
    pub(crate) gpu_memory_utilization: Option<f64>,
    /// On a TPU, compile each batch size at its first use, instead of at startup
    #[arg(long)]
    cold_start: bool,
}

impl LayoutArgs {
    pub(crate) fn hardware(&self) -> Result<&str> {
        let names = Profile::built_in_names().join(", ");
        self.hardware
            .as_deref()
            .with_context(|| format!("pass --hardware: one of {names}, or a file"))
    }

    pub(crate) fn profile(&self) -> Result<Profile> {
        Ok(Profile::find(self.hardware()?)?)
    }

    /// Whether any flag is about split pools. In a plan, it need not say how many workers they have.
    pub(crate) fn splits(&self, cluster: &ClusterArgs) -> bool {
        let prefill = [cluster.prefill_workers, self.prefill_tp, self.prefill_dp, self.prefill_ep];
        let decode = [cluster.decode_workers, self.decode_tp, self.decode_dp, self.decode_ep];
        self.pools_apart || [prefill, decode] != [[None; 4]; 2]
    }

    pub(crate) fn options(&self, model: &ModelArgs, cluster: &ClusterArgs) -> Options {
        let pool = |workers, [tp, dp, ep]: [Option<usize>; 3]| PoolOptions {
            workers,
            tp: tp.or(self.tp),
            dp: dp.or(self.dp),
            ep: ep.or(self.ep),
            max_num_seqs: model.max_num_seqs,
            max_num_batched_tokens: model.max_num_batched_tokens,
        };
        let pools = match self.splits(cluster) {
            false => Pools::One(pool(cluster.workers, [None; 3])),
            true => Pools::Split {
                prefill: pool(
                    cluster.prefill_workers,
                    [self.prefill_tp, self.prefill_dp, self.prefill_ep],
                ),
                decode: pool(
                    cluster.decode_workers,
                    [self.decode_tp, self.decode_dp, self.decode_ep],
                ),
            },
        };
        Options {
            pools,
            quant: model.quant,
            kv: model.kv_format(),
            stack: self.stack.clone(),
            wiring: Wiring {
                sharp: self.sharp.unwrap_or(true),
                network: self.network,
                transport: self.kv_transport.unwrap_or_default(),
            },
            pools_apart: self.pools_apart,
            max_model_len: model.max_model_len,
            block_size: model.block_size,
            kv_device: model.kv_device,
            kv_host: cluster.kv_host.and_then(HostSize::fixed),
            auto_host: cluster.kv_host == Some(HostSize::Auto),
            kv_remote: Some(cluster.kv_remote).filter(|size| !size.is_zero()),
            kv_disk: Some(cluster.kv_disk).filter(|size| !size.is_zero()),
            memory_share: self.gpu_memory_utilization,
            cold_start: self.cold_start,
            strategy: cluster.strategy(),
            ..Options::default()
        }
    }
}

/// The layers of the model in a folder, of a well-known name, or on the hub.
pub(crate) async fn architecture(model: &str, flags: &ModelArgs) -> Result<ModelSpec> {
    // No built-in name has a revision in it, so one that is asked for comes from the hub.
    let model = &at_revision(model, flags.revision.as_ref())?;
    let is_folder = Path::new(model).is_dir();
    if let Some(known) = ModelSpec::built_in(model).filter(|_| !is_folder) {
        return Ok(known);
    }
    ensure!(
        Path::new(model).exists() || model.contains('/'),
        "model `{model}` is not a folder, a hub id, or one of {}",
        ModelSpec::built_in_names().join(", ")
    );
    let folder = locate(model, Parts { tokenizer: false, weights: false }).await?;
    Ok(ModelSpec::from_folder(&folder, Purpose::Simulate)?)
}
