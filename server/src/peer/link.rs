//! The client's side of the peer protocol.

use std::io;
use std::sync::Arc;

use reqwest::header::{CONNECTION, UPGRADE};
use reqwest::{StatusCode, Upgraded, Url};
use terrace_kvcache::{BlockHash, BlockId};
use tokio::runtime::Handle;

use super::identity::Credentials;
use super::nixl::{Buffer, Nixl, Remote};
use super::wire::{
    Ask, Grant, Hello, Nonce, PATIENCE, PROTOCOL, ROUTE, Welcome, Wire, invalid, within,
};

pub(super) struct Dialer {
    credentials: Credentials,
    api_key: Option<String>,
    client: reqwest::Client,
    nixl: Option<Arc<Nixl>>,
    /// Its calls block a thread of the caller's own, on sockets that this runtime watches.
    runtime: Handle,
}

impl Dialer {
    pub(super) fn new(
        credentials: Credentials,
        api_key: Option<String>,
        nixl: Option<Arc<Nixl>>,
    ) -> io::Result<Self> {
        let client = reqwest::Client::builder().http1_only().tcp_nodelay(true);
        // Only the configured address is ever dialled.
        let client = client.no_proxy().redirect(reqwest::redirect::Policy::none());
        Ok(Self {
            credentials,
            api_key,
            nixl,
            client: client.build().map_err(io::Error::other)?,
            runtime: Handle::try_current().map_err(io::Error::other)?,
        })
    }

    /// Connects, and has both sides prove the secret and the same [identity](super::Identity).
    pub(super) fn connect(&self, url: &Url) -> io::Result<Link> {
        self.runtime.block_on(within(PATIENCE, self.handshake(url)))
    }

    async fn handshake(&self, url: &Url) -> io::Result<Link> {
        let request = self.client.get(url.join(ROUTE).map_err(io::Error::other)?);
        let request = request.header(CONNECTION, "upgrade").header(UPGRADE, PROTOCOL);
        let request = self.api_key.iter().fold(request, reqwest::RequestBuilder::bearer_auth);
        let response = request.send().await.map_err(root_cause)?;
        match response.status() {
            StatusCode::SWITCHING_PROTOCOLS => {}
            StatusCode::FORBIDDEN => {
                return Err(invalid("it is not on loopback and has no secret"));
            }
            StatusCode::UNAUTHORIZED => {
                return Err(invalid("it does not accept this server's first --api-key"));
            }
            other => return Err(invalid(format!("it does not speak {PROTOCOL} (HTTP {other})"))),
        }
        let mut wire = Wire(response.upgrade().await.map_err(root_cause)?);
        let (theirs, nonce): (Nonce, Nonce) = (wire.receive().await?, rand::random());
        let proof = self.credentials.proof("client", &theirs, &nonce).into();
        wire.send(&Hello { nonce, proof, identity: self.credentials.identity.clone() }).await?;
        let Welcome { proof, engine, nixl } = wire.answer().await?;
        if self.credentials.proof("server", &theirs, &nonce) != proof {
            return Err(invalid("it does not know the secret"));
        } else if engine == self.credentials.engine {
            return Err(invalid("it is this very process"));
        }
        let block_bytes = self.credentials.identity.block_bytes as usize;
        let route = match (&self.nixl, nixl) {
            (Some(ours), true) => Route::Untried(ours.clone()),
            (Some(_), false) => Route::Tcp("TCP, as it has no --kv-connector nixl"),
            (None, true) => Route::Tcp("TCP, as this server has no --kv-connector nixl"),
            (None, false) => Route::Tcp("TCP"),
        };
        Ok(Link { wire, engine, route, block_bytes, runtime: self.runtime.clone() })
    }
}

fn root_cause(error: reqwest::Error) -> io::Error {
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |e| e.source());
    io::Error::other(causes.last().map(ToString::to_string).unwrap_or_default())
}

/// The way that a link's blocks take.
enum Route {
    /// With the reason.
    Tcp(&'static str),
    /// Both sides have NIXL, and have yet to exchange their metadata.
    Untried(Arc<Nixl>),
    Nixl(Arc<Nixl>, Arc<Remote>),
}

/// What an exchange over NIXL needs. The peer has set a buffer aside for it too.
struct Reserved(Arc<Nixl>, Arc<Remote>, Buffer);

/// Blocks that have arrived on the device.
pub(crate) struct Pulled {
    pub(crate) buffer: Buffer,
    pub(crate) asked: usize,
    /// The leading ones that the peer had.
    pub(crate) found: usize,
}

/// A connection to a peer. Each exchange ends within [`PATIENCE`], and moves whole blocks.
pub(super) struct Link {
    wire: Wire<Upgraded>,
    /// The id of the peer's process.
    pub(super) engine: String,
    route: Route,
    block_bytes: usize,
    runtime: Handle,
}

impl Link {
    fn exchange<T>(
        &mut self,
        ask: Ask,
        rest: impl AsyncFnOnce(&mut Wire<Upgraded>) -> io::Result<T>,
    ) -> io::Result<T> {
        self.runtime.block_on(within(PATIENCE, async {
            self.wire.send(&ask).await?;
            rest(&mut self.wire).await
        }))
    }

    /// Exchanges NIXL's metadata, if that is still to do.
    fn introduce(&mut self) -> io::Result<()> {
        let Route::Untried(nixl) = &self.route else { return Ok(()) };
        let nixl = nixl.clone();
        let theirs = self.exchange(Ask::Nixl, async |wire| {
            wire.send(&nixl.metadata).await?;
            wire.answer().await
        })?;
        self.route = match nixl.connect(theirs) {
            Ok(remote) => Route::Nixl(nixl, remote),
            Err(_) => Route::Tcp("TCP, as NIXL cannot connect to it"),
        };
        Ok(())
    }

    /// Says what carries blocks now. The first call tries NIXL out.
    pub(super) fn connector(&mut self) -> io::Result<&'static str> {
        let is_first = matches!(self.route, Route::Untried(_));
        self.introduce()?;
        Ok(match &self.route {
            Route::Tcp(reason) => reason,
            Route::Untried(_) => unreachable!("it has been introduced"),
            Route::Nixl(nixl, remote) => {
                if is_first && nixl.can_read(remote) {
                    // The remote remembers a failure.
                    let probe = nixl.probe(remote, nixl.buffer_blocks() * self.block_bytes);
                    drop(self.runtime.block_on(within(PATIENCE, probe)));
                }
                if nixl.can_read(remote) { "NIXL" } else { "TCP, as a read over NIXL has failed" }
            }
        })
    }

    /// Has the next exchange move up to this many blocks over NIXL, if both sides can do that now.
    fn reserve(&mut self, blocks: usize, put: bool) -> io::Result<Option<Reserved>> {
        self.introduce()?;
        let Route::Nixl(nixl, remote) = &self.route else { return Ok(None) };
        let Some(buffer) = nixl.can_read(remote).then(|| nixl.buffer()).flatten() else {
            return Ok(None);
        };
        let ask = Ask::Reserve { blocks: blocks.min(nixl.buffer_blocks()), put };
        let reserved = Reserved(nixl.clone(), remote.clone(), buffer);
        Ok(self.exchange(ask, async |wire| wire.answer::<bool>().await)?.then_some(reserved))
    }

    /// Says after how many of a prompt's rows the peer's cache could resume.
    pub(super) fn find(&mut self, rows: &[BlockHash]) -> io::Result<usize> {
        let hashes: Vec<_> = rows.iter().map(|row| row.to_bytes()).collect();
        self.exchange(Ask::Find(rows.len()), async |wire| {
            wire.send_frame(hashes.as_flattened()).await?;
            wire.answer().await
        })
    }

    /// Reads the leading blocks of these hashes that the peer's cache has, and says how many.
    pub(super) fn pull(&mut self, hashes: &[BlockHash], out: &mut [u8]) -> io::Result<usize> {
        let (hashes, block_bytes): (Vec<_>, _) =
            (hashes.iter().map(|n| n.to_bytes()).collect(), self.block_bytes);
        self.exchange(Ask::Pull(hashes.clone()), async |wire| {
            let found = offered(wire, &hashes).await?;
            wire.receive_frame(&mut out[..found * block_bytes]).await?;
            Ok(found)
        })
    }

    /// The same for as many as fit in a buffer on the device, if NIXL can move them now.
    pub(super) fn pull_over_nixl(
        &mut self,
        hashes: impl ExactSizeIterator<Item = BlockHash>,
    ) -> io::Result<Option<Pulled>> {
        let Some(Reserved(nixl, remote, buffer)) = self.reserve(hashes.len(), false)? else {
            return Ok(None);
        };
        let hashes: Vec<_> = hashes.take(nixl.buffer_blocks()).map(|n| n.to_bytes()).collect();
        let block_bytes = self.block_bytes;
        self.exchange(Ask::Pull(hashes.clone()), async |wire| {
            let found = offered(wire, &hashes).await?;
            let buffer = nixl.receive(wire, &remote, buffer, found * block_bytes).await?;
            Ok(Some(Pulled { buffer, asked: hashes.len(), found }))
        })
    }

    pub(super) fn end_lease(&mut self, lease: u64) -> io::Result<()> {
        self.exchange(Ask::EndLease(lease), async |wire| wire.answer().await)
    }

    /// Asks for a share of what the peer lends. It lasts while this link keeps asking.
    pub(super) fn borrow(&mut self) -> io::Result<Grant> {
        self.exchange(Ask::Borrow, async |wire| wire.answer().await)
    }

    pub(super) fn put(&mut self, grant: Grant, ids: &[BlockId], blocks: &[u8]) -> io::Result<()> {
        let reserved = self.reserve(ids.len(), true)?;
        self.exchange(Ask::Put(grant, ids.iter().map(|id| id.0).collect()), async |wire| {
            match reserved {
                Some(Reserved(.., mut buffer)) => {
                    buffer.copy_from(blocks)?;
                    Nixl::send(wire, buffer, blocks.len()).await?;
                }
                None => wire.send_frame(blocks).await?,
            }
            wire.answer().await
        })
    }

    pub(super) fn get(&mut self, grant: Grant, ids: &[BlockId], out: &mut [u8]) -> io::Result<()> {
        let reserved = self.reserve(ids.len(), false)?;
        self.exchange(Ask::Get(grant, ids.iter().map(|id| id.0).collect()), async |wire| {
            wire.answer::<()>().await?;
            match reserved {
                Some(Reserved(nixl, remote, buffer)) => {
                    nixl.receive(wire, &remote, buffer, out.len()).await?.copy_to(out)
                }
                None => wire.receive_frame(out).await,
            }
        })
    }
}

/// How many of the blocks that were asked for the peer will send.
async fn offered(wire: &mut Wire<Upgraded>, hashes: &[[u8; 32]]) -> io::Result<usize> {
    let offered: Vec<[u8; 32]> = wire.answer().await?;
    let are_ours = hashes.starts_with(&offered);
    are_ours.then_some(offered.len()).ok_or_else(|| invalid("it offered blocks of another prompt"))
}
