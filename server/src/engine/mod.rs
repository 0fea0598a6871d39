//! Puts together what a server runs on: its workers' backends, their tiers, and its peers.

mod disk;
mod draft_model;
mod gpus;
mod memory;
mod models;
mod options;
mod speculative_config;
mod summary;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use terrace_kvcache::store::DiskStore;
use terrace_kvcache::{Bytes, HostSize, Namespace, PerTier, RankTiers, Size};
use terrace_model::{BackendError, Model, Result};
use terrace_scheduler::{
    Backend, CPU_MAX_STEP, Config, Limits, Proposer, RankConfig, Role, Speculation, TokenId,
};
use terrace_timing::Deployment;
use terrace_timing::cluster::{Cluster, Shortcuts};

use self::draft_model::WithDraftModel;
pub use self::models::load_model;
pub(crate) use self::models::room_for;
use self::models::{Loaded, ModelUse};
use self::options::MAX_BLOCKS;
pub use self::options::{BackendKind, ClusterOptions, EngineOptions};
pub use self::speculative_config::{DraftModelOptions, SpeculativeConfig, SpeculativeMethod};
use crate::KvEventSockets;
use crate::peer::{Identity, Network};
use crate::transfer::{Lanes, RankStorage, Storage, Transfers};

/// Bytes a second that each tier is taken to deliver until it has been measured.
const ASSUMED_SPEED: PerTier<f64> = PerTier([f64::INFINITY, 10e9, 1e9, 0.5e9]);

/// Backends, and what their driver must know about them.
#[non_exhaustive]
pub struct Engine {
    /// Runs the batches of each rank.
    pub backends: Vec<Box<dyn Backend + Send>>,
    /// The ranks and policies to schedule for.
    pub config: Config,
    /// Copies blocks. Without it every transfer fails.
    pub transfers: Option<Box<dyn Transfers>>,
    /// The size of a block, for metrics.
    pub block_bytes: Bytes,
    /// The root of its block hashes.
    pub namespace: Namespace,
    /// Token ids are below this.
    pub vocab: usize,
    /// Tokens that end an answer.
    pub eos_tokens: Vec<TokenId>,
    /// Where its ranks publish KV events.
    pub kv_events: Option<KvEventSockets>,
    /// Stands in for the backends and the transfers.
    pub(crate) modelled: Option<Cluster>,
    pub(crate) network: Option<Arc<Network>>,
    /// The disk pool of each rank, if they have any.
    pub(crate) disks: Vec<Arc<DiskStore>>,
}

impl Engine {
    /// An engine over backends that hold no real blocks, one for each rank of `config`.
    pub fn new(
        backends: Vec<Box<dyn Backend + Send>>,
        config: Config,
        namespace: Namespace,
        vocab: usize,
    ) -> Self {
        assert_eq!(backends.len(), config.ranks.len(), "each rank has a backend");
        Self { backends, ..Self::bare(config, namespace, vocab) }
    }

    fn bare(config: Config, namespace: Namespace, vocab: usize) -> Self {
        Self {
            backends: Vec::new(),
            config,
            transfers: None,
            block_bytes: Bytes(0),
            namespace,
            vocab,
            eos_tokens: Vec::new(),
            kv_events: None,
            modelled: None,
            network: None,
            disks: Vec::new(),
        }
    }

    /// An engine that computes nothing, and takes as long over it as `deployment` would.
    pub fn modelled(deployment: &Deployment) -> Result<Self> {
        let (cluster, config) =
            Cluster::new(deployment, Shortcuts::default()).map_err(BackendError::new)?;
        let namespace = Namespace::new(b"timing", "none", "none", deployment.options.block_size);
        Ok(Self {
            modelled: Some(cluster),
            block_bytes: deployment.pools[0].block_bytes,
            ..Self::bare(config, namespace, deployment.model.vocab)
        })
    }

    /// Loads the model in `folder`, and opens the tiers. It must be called within a tokio runtime.
    pub fn load(folder: &Path, options: &EngineOptions, cluster: &ClusterOptions) -> Result<Self> {
        let speculative = cluster.speculative_config.as_ref();
        let drafts = match speculative.map(|config| &config.method) {
            Some(SpeculativeMethod::DraftModel(draft)) => {
                Some(draft_model::load(folder, draft, options, cluster)?)
            }
            _ => None,
        };
        let Loaded { models, gpu, memory_left, .. } =
            models::load_models(folder, options, cluster, ModelUse::Target(drafts.as_ref()))?;
        let info = models[0].0.info().clone();
        let none = HostSize::Fixed(Size::Tokens(0));
        let host = cluster.kv_host.unwrap_or(if gpu.is_some() { HostSize::Auto } else { none });
        let free = Bytes(memory_left.0 / models.len() as u64);
        let size = |((model, limits), &role): (&(Box<dyn Model>, _), _)| {
            size_rank(&**model, *limits, (role, host, free), cluster)
        };
        let mut ranks: Vec<_> =
            models.iter().zip(&cluster.workers).map(size).collect::<Result<_>>()?;
        let automatic = ranks.iter().filter(|_| host == HostSize::Auto);
        let blocks: u64 = automatic.map(|rank| u64::from(rank.tiers.host_blocks)).sum();
        let memory_left = Bytes(memory_left.0 - blocks * info.block_bytes.0);
        let (disks, mut stores) = (disk::open(&info, cluster, memory_left)?, Vec::new());
        for ((model, _), rank) in models.iter().zip(&mut ranks) {
            let disk = disks.get(stores.len());
            let store = open_tiers(&**model, rank, disk.cloned()).or_else(|error| {
                if cluster.kv_host.is_some() {
                    return Err(error);
                }
                tracing::warn!("{error}; going on without one");
                rank.tiers.host_blocks = 0;
                open_tiers(&**model, rank, disk.cloned())
            });
            stores.push(store?);
        }
        summary::log(&info, options.kv_dtype, &ranks);
        speculative.into_iter().for_each(summary::log_speculation);
        // Several workers lend to each other; one alone lends to other processes.
        let for_peers = match &mut ranks[..] {
            [only] => std::mem::take(&mut only.tiers.lent_blocks),
            _ => 0,
        };
        let mut strategy = cluster.strategy;
        if gpu.is_none() && options.max_num_batched_tokens.is_none() {
            strategy.max_step.get_or_insert(CPU_MAX_STEP);
        }
        strategy.speculation = speculative.map(|config| Speculation {
            proposer: match config.method {
                SpeculativeMethod::Ngram(min, max) => Proposer::Ngram { min, max },
                _ => draft_model::proposer(drafts.as_ref().expect("they were loaded"), &info),
            },
            max_draft: config.num_speculative_tokens,
            fixed_length: config.fixed_length,
        });
        let config = Config { ranks, layers: info.spec.layers.len(), strategy };
        let limits = config.limits();
        if limits.longest_request() < limits.max_model_len {
            tracing::warn!(
                "the KV cache holds {} tokens, fewer than the context of {}: longer requests will be refused (see --kv-device)",
                limits.longest_request(),
                limits.max_model_len
            );
        }

        let block_bytes = info.block_bytes.0 as usize;
        let storage =
            Arc::new(Storage { block_bytes, layers: info.spec.layers.len(), ranks: stores });
        let network = Network::new(
            &cluster.peers,
            Identity::of(&info),
            storage.clone(),
            for_peers,
            gpu.as_ref(),
        );
        let network = Arc::new(network.map_err(BackendError::new)?);
        let mut drafts = drafts.into_iter().flat_map(|drafts| drafts.models);
        let backends = models.into_iter().zip(&cluster.workers).map(|((model, _), &role)| {
            match (role != Role::Prefill).then(|| drafts.next()).flatten() {
                Some(draft) => Box::new(WithDraftModel::new(model, draft)),
                None => model as Box<dyn Backend + Send>,
            }
        });
        Ok(Self {
            transfers: Some(Box::new(Lanes::new(storage, network.clone()))),
            block_bytes: info.block_bytes,
            network: Some(network),
            disks,
            eos_tokens: info.spec.eos_tokens.clone(),
            ..Self::new(backends.collect(), config, info.namespace(), info.spec.vocab)
        })
    }
}

/// `free` is the rank's share of the main memory that is left.
fn size_rank(
    model: &dyn Model,
    mut limits: Limits,
    (role, host, free): (Role, HostSize, Bytes),
    cluster: &ClusterOptions,
) -> Result<RankConfig> {
    let (block_size, block_bytes) = (limits.block_size, model.info().block_bytes);
    let blocks = |flag: &str, size: Size| match size.blocks(block_size, block_bytes, limits.groups)
    {
        0 if !size.is_zero() => Err(BackendError(format!(
            "{flag} has no room for one block of {block_size} tokens, {block_bytes}"
        ))),
        // Each size is also checked against the room that there is, which is less than this.
        blocks => Ok(blocks.min(MAX_BLOCKS) as u32),
    };
    let automatic = HostSize::auto(free, Bytes(u64::from(limits.device_blocks) * block_bytes.0));
    let tiers = RankTiers {
        host_blocks: match host {
            HostSize::Auto => (automatic.0 / block_bytes.0).min(MAX_BLOCKS) as u32,
            HostSize::Fixed(size) => blocks("--kv-host", size)?,
        },
        disk_blocks: blocks("--kv-disk", cluster.kv_disk)?,
        lent_blocks: blocks("--kv-remote", cluster.kv_remote)?,
        takes_back: true,
        load_time: PerTier(
            ASSUMED_SPEED.0.map(|speed| Duration::from_secs_f64(block_bytes.0 as f64 / speed)),
        ),
    };
    let spare =
        u64::from(limits.device_blocks).saturating_sub(limits.groups.blocks_for(1)) as usize;
    if tiers.lent_blocks as usize > spare {
        if limits.groups.is_hybrid() {
            let bytes = |blocks: usize| blocks as u64 * block_bytes.0;
            return Err(BackendError(format!(
                "--kv-remote lends {} out of a device pool of {}, of which a request's window and states need {}; what fits is --kv-remote {}, or see --kv-device",
                Bytes(bytes(tiers.lent_blocks as usize)),
                Bytes(bytes(limits.device_blocks as usize)),
                Bytes(bytes(limits.groups.blocks_for(1) as usize)),
                memory::suggestion(bytes(spare))
            )));
        }
        let tokens = |blocks| blocks * block_size;
        return Err(BackendError(format!(
            "--kv-remote lends {} tokens out of the device pool, which has only {}; what fits is --kv-remote {}tok, or see --kv-device",
            tokens(tiers.lent_blocks as usize),
            limits.cache_tokens(),
            tokens(spare)
        )));
    }
    limits.device_blocks -= tiers.lent_blocks;
    Ok(RankConfig { role, limits, tiers })
}

fn open_tiers(
    model: &dyn Model,
    RankConfig { limits, tiers, .. }: &RankConfig,
    disk: Option<Arc<DiskStore>>,
) -> Result<RankStorage> {
    let (info, device) = (model.info(), model.device());
    let block_bytes = info.block_bytes.0 as usize;
    let host_bytes = block_bytes.saturating_mul(tiers.host_blocks as usize);
    if host_bytes >= 1 << 30 {
        tracing::info!("setting up a host pool of {} (see --kv-host)", Bytes(host_bytes as u64));
    }
    let host = device.host_memory(host_bytes).map_err(|error| {
        let size = Bytes(host_bytes as u64);
        BackendError(format!("no memory for a host pool (--kv-host) of {size}: {error}"))
    })?;
    let first_lent = limits.device_blocks as usize;
    Ok(RankStorage { pool: device.pool(), device, first_lent, host, disk })
}
