//! Other processes: which they are, how they are reached, and how they are served.
//!
//! A worker connects only to the peers that it was configured with, and never to an address from a
//! request. Anyone may connect to it, and must then prove the shared secret.

mod lending;
mod serve;
mod session;
mod tcp;
mod watch;
mod wire;

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use reqwest::Url;
use serde::{Deserialize, Serialize};
use terrace_kvcache::{BlockHash, BlockId, PeerId};
use terrace_model::ModelInfo;
use terrace_scheduler::Role;

use self::lending::Lending;
use self::session::Peer;
pub(crate) use self::session::Session;
pub(crate) use self::watch::Watcher;
pub(crate) use self::wire::{PROTOCOL, ROUTE};
use crate::transfer::Storage;

/// How long a peer may take over one exchange.
pub(crate) const PATIENCE: Duration = Duration::from_secs(5);

/// Reaches peers. TCP is the one that exists; an RDMA library would be another.
trait Transport: Send + Sync {
    /// Connects, and has both sides prove the secret and the same [`Identity`].
    fn connect(&self, url: &Url) -> io::Result<Box<dyn Link>>;
}

/// A connection to a peer. Each call ends within [`PATIENCE`], and moves whole blocks between the
/// peer and host memory that the device can copy at full speed.
trait Link: Send {
    /// The id of the peer's process.
    fn engine(&self) -> &str;
    /// Reads the leading blocks of these hashes that the peer's device has, and says how many.
    fn pull(&mut self, hashes: &[BlockHash], out: &mut [u8]) -> io::Result<usize>;
    fn end_lease(&mut self, lease: u64) -> io::Result<()>;
    /// Asks for a share of what the peer lends. It lasts while this link keeps asking.
    fn borrow(&mut self) -> io::Result<Grant>;
    fn put(&mut self, grant: Grant, ids: &[BlockId], blocks: &[u8]) -> io::Result<()>;
    fn get(&mut self, grant: Grant, ids: &[BlockId], out: &mut [u8]) -> io::Result<()>;
}

/// A share of a peer's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Grant {
    key: u64,
    blocks: u32,
}

/// What two processes must agree on to exchange blocks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Identity {
    namespace: [u8; 32],
    block_bytes: u64,
    /// The same in words.
    description: String,
}

impl Identity {
    pub(crate) fn of(info: &ModelInfo) -> Self {
        let digest = blake3::Hash::from(info.weights.digest).to_hex();
        let description = format!(
            "model {} in {}, with blocks of {} tokens in {}",
            &digest[..8],
            info.weights.format.name(),
            info.block_size,
            info.kv_format
        );
        Self { namespace: info.namespace().digest(), block_bytes: info.block_bytes.0, description }
    }
}

/// How a process works with others.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct PeerOptions {
    /// Whether it takes prefill requests, decode requests or both from a router.
    pub role: Role,
    /// The HTTP addresses of the servers that it may pull blocks from and borrow memory of.
    pub urls: Vec<Url>,
    /// Known to all of them. Without it, only loopback addresses can be used.
    pub secret: Option<String>,
    /// What to present to a peer that has API keys.
    pub api_key: Option<String>,
}

impl std::fmt::Debug for PeerOptions {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut fields = f.debug_struct("PeerOptions");
        fields.field("role", &self.role).field("urls", &self.urls).finish_non_exhaustive()
    }
}

impl PeerOptions {
    /// Checks that each peer is an HTTP server that may be trusted with prompts.
    pub fn check(&self) -> Result<(), String> {
        for url in &self.urls {
            let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
            let local = host.parse().map_or(host == "localhost", |ip: IpAddr| ip.is_loopback());
            if !matches!(url.scheme(), "http" | "https") || url.path() != "/" {
                return Err(format!("--kv-peer {url} is not of the form http://HOST:PORT"));
            } else if !local && self.secret.is_none() {
                return Err(format!(
                    "--kv-peer {url} is not on loopback, so it needs a shared secret (--kv-secret-file or TERRACE_KV_SECRET)"
                ));
            }
        }
        Ok(())
    }
}

/// What both ends of a connection know of their own process.
#[derive(Clone)]
struct Credentials {
    engine: String,
    identity: Identity,
    key: [u8; 32],
}

/// This process among the others.
pub(crate) struct Network {
    pub(crate) role: Role,
    pub(crate) has_secret: bool,
    credentials: Credentials,
    peers: Vec<Arc<Peer>>,
    storage: Arc<Storage>,
    lending: Lending,
    connections: Arc<tokio::sync::Semaphore>,
}

impl Network {
    /// `lent_blocks` of the first rank are for peers.
    pub(crate) fn new(
        options: &PeerOptions,
        identity: Identity,
        storage: Arc<Storage>,
        lent_blocks: u32,
    ) -> io::Result<Self> {
        options.check().map_err(io::Error::other)?;
        let secret = options.secret.as_deref().unwrap_or_default();
        let credentials = Credentials {
            engine: format!("{:032x}", rand::random::<u128>()),
            identity,
            key: blake3::derive_key("terrace peer secret, version 1", secret.as_bytes()),
        };
        let peer = |url: &Url| {
            let transport = Box::new(tcp::Tcp::new(credentials.clone(), options.api_key.clone())?);
            Ok(Arc::new(Peer::new(url.clone(), transport, storage.block_bytes)))
        };
        Ok(Self {
            role: options.role,
            has_secret: options.secret.is_some(),
            peers: options.urls.iter().map(peer).collect::<io::Result<_>>()?,
            lending: Lending::new(lent_blocks, options.urls.len().max(1) as u32),
            connections: Arc::new(tokio::sync::Semaphore::new(serve::MAX_CONNECTIONS)),
            credentials,
            storage,
        })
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

/// Takes a lock whose data stays sound even if its last holder panicked.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
