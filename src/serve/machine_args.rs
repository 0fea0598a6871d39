//! The flags that only a real server has: its GPUs, its disk and its peers.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use reqwest::Url;
use terrace_scheduler::{Handoff, Role, Strategy};
use terrace_server::{ClusterOptions, Connector};

use crate::cluster_args::ClusterArgs;
use crate::engine_args::count;

const SECRET_VARIABLE: &str = "TERRACE_KV_SECRET";
const MIN_SECRET_BYTES: usize = 16;

#[derive(clap::Args)]
#[command(next_help_heading = "Devices and peers")]
pub(super) struct MachineArgs {
    /// The GPUs to use, assigned to workers in turn [default: all]
    #[arg(long, value_name = "0,1", value_delimiter = ',')]
    devices: Vec<usize>,
    /// The folder of --kv-disk, which several servers may share [default: terrace/kv in the user's
    /// cache folder]
    #[arg(long, value_name = "DIR")]
    kv_disk_dir: Option<PathBuf>,
    /// This server's role in disaggregated serving behind a router
    #[arg(long, value_enum, default_value_t, conflicts_with = "prefill_workers")]
    role: Role,
    /// Another server to pull KV blocks from, and to borrow memory from; may be repeated
    #[arg(long, value_name = "URL", value_delimiter = ',')]
    kv_peer: Vec<Url>,
    /// How KV blocks are transferred between servers
    #[arg(long, default_value = "tcp", value_name = "tcp|nixl")]
    kv_connector: Connector,
    /// The folder where pip installed NIXL, or that of libnixl_capi.so [default: the library path]
    #[arg(long, value_name = "DIR")]
    nixl_dir: Option<PathBuf>,
    /// A file with the secret that all peers share; required unless on loopback [or:
    /// TERRACE_KV_SECRET]
    #[arg(long, value_name = "FILE")]
    kv_secret_file: Option<PathBuf>,
    /// How long prefilled blocks wait for a decode worker to pull them, unless other requests need
    /// the room [range: 1 to 3600]
    #[arg(long, value_name = "SECONDS", default_value_t = Strategy::default().lease.as_secs() as usize, value_parser = count(1..=3600))]
    kv_lease_s: usize,
}

impl MachineArgs {
    /// Keeps UCX from logging to stdout and from taking SIGHUP, unless the user asks for that. It has
    /// only its variables for these.
    ///
    /// # Safety
    /// No other thread may be reading the environment.
    pub(super) unsafe fn configure_ucx(&self) {
        for (name, value) in [("UCX_LOG_FILE", "stderr"), ("UCX_DEBUG_SIGNO", "0")] {
            if self.kv_connector == Connector::Nixl && std::env::var_os(name).is_none() {
                // SAFETY: by the contract above.
                unsafe { std::env::set_var(name, value) };
            }
        }
    }

    /// The options of a server that listens on `address`.
    pub(super) fn options(
        &self,
        cluster: &ClusterArgs,
        address: SocketAddr,
    ) -> Result<ClusterOptions> {
        let mut options = ClusterOptions::default();
        options.workers = cluster.roles();
        options.devices.clone_from(&self.devices);
        (options.kv_host, options.kv_remote) = (cluster.kv_host, cluster.kv_remote);
        options.strategy = cluster.strategy();
        options.strategy.lease = Duration::from_secs(self.kv_lease_s as u64);
        options.kv_disk = cluster.kv_disk;
        if !cluster.kv_disk.is_zero() {
            options.kv_disk_dir = crate::cache::disk_folder(self.kv_disk_dir.as_ref())?;
        } else if self.kv_disk_dir.is_some() {
            tracing::warn!("--kv-disk-dir has no effect without a size in --kv-disk");
        }
        let peers = &mut options.peers;
        (peers.role, peers.urls, peers.secret) = (self.role, self.kv_peer.clone(), self.secret()?);
        (peers.connector, peers.nixl_dir) = (self.kv_connector, self.nixl_dir.clone());
        peers.check().map_err(anyhow::Error::msg)?;

        let lends = !cluster.kv_remote.is_zero() && options.workers.len() == 1;
        if (lends || self.role == Role::Prefill)
            && !address.ip().is_loopback()
            && peers.secret.is_none()
        {
            bail!(
                "peers would connect to {address}, which is not loopback, so they need a shared secret (--kv-secret-file or {SECRET_VARIABLE})"
            );
        }
        if self.role != Role::Both && options.strategy.handoff != Handoff::Pull {
            bail!(
                "a router sends the decode request after the prefill request, so --role works only with --kv-transfer pull"
            );
        }
        if self.role == Role::Decode && self.kv_peer.is_empty() {
            tracing::warn!(
                "no --kv-peer names a prefill worker, so every prompt will be computed here"
            );
        }
        Ok(options)
    }

    fn secret(&self) -> Result<Option<String>> {
        let read = |path: &PathBuf| {
            std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
        };
        let text = self.kv_secret_file.as_ref().map(read).transpose()?;
        let Some(text) = text.or_else(|| std::env::var(SECRET_VARIABLE).ok()) else {
            return Ok(None);
        };
        let secret = text.trim_start_matches('\u{feff}').trim();
        ensure!(!secret.is_empty(), "the peers' secret is empty");
        if secret.len() < MIN_SECRET_BYTES {
            tracing::warn!(
                "the peers' secret is easy to guess; use {MIN_SECRET_BYTES} random bytes or more"
            );
        }
        Ok(Some(secret.to_owned()))
    }
}
