//! This process among its peers: how it finds them and connects to them.

use std::io;
use std::sync::Arc;

use metrics::Counter;
use reqwest::Url;
use terrace_cuda::Gpu;
use terrace_kvcache::PeerId;
use terrace_scheduler::Role;

use super::identity::{Credentials, Identity};
use super::lending::Lending;
use super::link::Dialer;
use super::nixl::{Library, Nixl};
use super::options::{Connector, PeerOptions};
use super::session::{Peer, Session};
use crate::transfer::Storage;

/// This process among the others.
pub(crate) struct Network {
    pub(crate) role: Role,
    pub(crate) has_secret: bool,
    pub(super) credentials: Credentials,
    pub(super) peers: Vec<Arc<Peer>>,
    pub(super) storage: Arc<Storage>,
    pub(super) lending: Lending,
    pub(super) nixl: Option<Arc<Nixl>>,
    pub(super) connections: Arc<tokio::sync::Semaphore>,
}

impl Network {
    /// `lent_blocks` of the first rank are for peers, and `gpu` is that rank's.
    pub(crate) fn new(
        options: &PeerOptions,
        identity: Identity,
        storage: Arc<Storage>,
        lent_blocks: u32,
        gpu: Option<&Gpu>,
    ) -> io::Result<Self> {
        options.check().map_err(io::Error::other)?;
        let secret = options.secret.as_deref().unwrap_or_default();
        let credentials = Credentials {
            engine: format!("{:032x}", rand::random::<u128>()),
            identity,
            key: blake3::derive_key("terrace peer secret, version 1", secret.as_bytes()),
        };
        let start_nixl = || {
            let library = Library::load(options.nixl_dir.as_deref())?;
            // UCX listens on ports of its own. Without a secret, all peers are on loopback.
            Nixl::start(library, &credentials.engine, options.secret.is_none(), &storage, gpu)
                .map_err(|error| io::Error::other(format!("--kv-connector nixl: {error}")))
        };
        let nixl =
            (options.connector == Connector::Nixl).then(start_nixl).transpose()?.map(Arc::new);
        let peer = |url: &Url| {
            let dialer = Dialer::new(credentials.clone(), options.api_key.clone(), nixl.clone())?;
            Ok(Arc::new(Peer::new(url.clone(), dialer, storage.block_bytes)))
        };
        Ok(Self {
            role: options.role,
            has_secret: options.secret.is_some(),
            peers: options.urls.iter().map(peer).collect::<io::Result<_>>()?,
            lending: Lending::new(lent_blocks, options.urls.len().max(1) as u32),
            connections: Arc::new(tokio::sync::Semaphore::new(MAX_CONNECTIONS)),
            credentials,
            storage,
            nixl,
        })
    }

    /// Has `counter` count the bytes that arrive over NIXL.
    pub(crate) fn count_nixl_bytes(&self, counter: Counter) {
        self.nixl.as_ref().inspect(|nixl| drop(nixl.read_bytes.set(counter)));
    }

    /// The id of this process.
    pub(crate) fn engine(&self) -> &str {
        &self.credentials.engine
    }

    /// The configured peer that has this id, or else this address.
    pub(crate) fn find(&self, engine: &str, host: &str, port: u16) -> Option<PeerId> {
        let at = |peer: &Arc<Peer>| {
            (peer.url.host_str(), peer.url.port_or_known_default()) == (Some(host), Some(port))
        };
        let known = self.peers.iter().position(|peer| peer.is_engine(engine));
        known.or_else(|| self.peers.iter().position(at)).map(|index| PeerId(index as u32))
    }

    pub(crate) fn url(&self, peer: PeerId) -> &Url {
        &self.peers[peer.0 as usize].url
    }

    /// A connection of one thread's own, which is made when it is first used.
    pub(crate) fn session(&self, peer: PeerId) -> Session {
        Session::new(self.peers[peer.0 as usize].clone())
    }
}

/// The most connections from peers. Each has a thread once it has proved the secret.
const MAX_CONNECTIONS: usize = 1024;
