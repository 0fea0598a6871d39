//! A request's part in a handoff between processes: the `kv_transfer_params` that a router relays.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Value, json};
use terrace_kvcache::PeerId;
use terrace_scheduler::{RequestId, RequestPart, Role};

use super::error::{ErrorKind, RequestError, RequestResult};
use super::state::{Frontend, MAX_CHOICES};
use crate::peer::Network;
use crate::worker::Core;

pub(crate) const TRANSFER_FIELD: &str = "kv_transfer_params";
/// The most leases that a refused request ends. Any more run out by themselves.
const MAX_LEASES: usize = 128;

/// Whether a request is a prefill or a decode request, by what the router put in it.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct TransferParams {
    do_remote_decode: Option<bool>,
    do_remote_prefill: Option<bool>,
    remote_engine_id: Option<String>,
    /// The lease of each choice. Blocks themselves are asked for by hash.
    remote_block_ids: Option<Vec<u64>>,
    remote_host: Option<String>,
    remote_port: Option<u16>,
    /// The prompt tokens that the prefill worker found in its cache.
    remote_cached_tokens: Option<usize>,
    /// Whether the prefill worker gives each API key its own cache namespace.
    remote_keys_isolated: Option<bool>,
}

/// A request's part in a handoff. If the request is refused, dropping this ends its leases.
pub(crate) struct Handover {
    params: TransferParams,
    /// The configured peer that had the prefill request. Any other is not contacted.
    source: Option<(PeerId, Core)>,
}

impl Drop for Handover {
    fn drop(&mut self) {
        if let Some((peer, core)) = &self.source {
            let leases = self.params.remote_block_ids.iter().flatten().take(MAX_LEASES);
            leases.for_each(|&lease| core.end_lease(*peer, lease));
        }
    }
}

impl Handover {
    pub(crate) fn new(frontend: &Frontend, mut params: TransferParams) -> RequestResult<Self> {
        // A request may wait long, and must not keep more of its body than it needs.
        let [engine, host] = [&mut params.remote_engine_id, &mut params.remote_host]
            .map(|text| text.take().unwrap_or_default());
        if let Some(leases) = &mut params.remote_block_ids {
            leases.truncate(MAX_CHOICES);
            leases.shrink_to_fit();
        }
        let mut handover = Self { params, source: None };
        if handover.is_prefill() {
            return match frontend.open_network()?.role {
                Role::Decode => Err(RequestError::invalid(
                    TRANSFER_FIELD,
                    "this server runs with --role decode",
                )),
                _ => Ok(handover),
            };
        }
        if let (Some(network), Some(true)) = (&frontend.network, handover.params.do_remote_prefill)
        {
            let peer =
                network.find(&engine, &host, handover.params.remote_port.unwrap_or_default());
            let isolated = handover.params.remote_keys_isolated.unwrap_or(false);
            if peer.is_none() {
                tracing::warn!(
                    "a request was prefilled by a worker that is no --kv-peer; computing it again"
                );
            } else if isolated != frontend.options.isolates_keys {
                tracing::warn!(
                    "a request was prefilled in another cache namespace; computing it again (give all workers the same API keys)"
                );
            }
            handover.source = peer.map(|peer| (peer, frontend.worker.core.clone()));
        }
        Ok(handover)
    }

    /// The id for a choice. That of a prefill request names its lease, which any client could end
    /// if it could guess it. It stays below 2^53, as a router may read numbers as floats.
    pub(crate) fn new_id(&self, frontend: &Frontend) -> RequestId {
        match self.is_prefill() {
            true => RequestId(rand::random_range(1 << 52..1 << 53)),
            false => frontend.worker.new_id(),
        }
    }

    pub(crate) fn is_prefill(&self) -> bool {
        self.params.do_remote_decode == Some(true)
    }

    /// The part of a choice that this process has.
    pub(crate) fn part(&self, index: usize) -> RequestPart {
        match self.source {
            Some((peer, _)) => {
                let lease =
                    self.params.remote_block_ids.as_ref().and_then(|leases| leases.get(index));
                RequestPart::Decode { peer, lease: lease.copied().unwrap_or(u64::MAX) }
            }
            None if self.is_prefill() => RequestPart::Prefill,
            None => RequestPart::Whole,
        }
    }

    /// Leaves the leases to the scheduler, which has the request now.
    pub(crate) fn submitted(&mut self) {
        self.source = None;
    }

    /// The prompt tokens that neither worker computed, of a request that found `cached` here and
    /// pulled `pulled` more.
    pub(crate) fn reused(&self, cached: usize, pulled: usize) -> usize {
        self.params.remote_cached_tokens.unwrap_or(0).clamp(cached, cached + pulled)
    }

    /// What a prefill request answers with. `host` is the address that the router reached it by.
    pub(crate) fn reply(
        &self,
        frontend: &Frontend,
        host: Option<(&str, u16)>,
        leases: &[RequestId],
        cached_tokens: usize,
    ) -> Option<Value> {
        let network = frontend.network.as_ref().filter(|_| self.is_prefill())?;
        Some(json!({
            "do_remote_decode": false,
            "do_remote_prefill": true,
            "remote_engine_id": network.engine(),
            "remote_block_ids": leases.iter().map(|id| id.0).collect::<Vec<_>>(),
            "remote_host": host.map(|(name, _)| name),
            "remote_port": host.map(|(_, port)| port),
            "remote_cached_tokens": cached_tokens,
            "remote_keys_isolated": frontend.options.isolates_keys,
        }))
    }
}

impl Frontend {
    /// The network, if peers may connect.
    pub(crate) fn open_network(&self) -> RequestResult<&Arc<Network>> {
        let closed = |why| Err(RequestError::new(ErrorKind::Forbidden, why));
        match &self.network {
            Some(network) if network.has_secret || self.on_loopback.get() == Some(&true) => {
                Ok(network)
            }
            Some(_) => closed(
                "this server is not on loopback, so it hands over blocks only with --kv-secret-file",
            ),
            None => closed("this backend has no blocks to hand over"),
        }
    }
}
