//! The client's side of the peer protocol, over TCP.

use std::io;

use reqwest::header::{CONNECTION, UPGRADE};
use reqwest::{StatusCode, Upgraded, Url};
use terrace_kvcache::{BlockHash, BlockId};
use tokio::runtime::Handle;

use super::identity::Credentials;
use super::transport::{Grant, Link, PATIENCE, Transport};
use super::wire::{Ask, Hello, Nonce, PROTOCOL, ROUTE, Welcome, Wire, invalid, within};

pub(super) struct Tcp {
    credentials: Credentials,
    api_key: Option<String>,
    client: reqwest::Client,
    /// Its calls block a thread of the caller's own, on sockets that this runtime watches.
    runtime: Handle,
}

impl Tcp {
    pub(super) fn new(credentials: Credentials, api_key: Option<String>) -> io::Result<Self> {
        let client = reqwest::Client::builder().http1_only().tcp_nodelay(true);
        // Only the configured address is ever dialled.
        let client = client.no_proxy().redirect(reqwest::redirect::Policy::none());
        Ok(Self {
            credentials,
            api_key,
            client: client.build().map_err(io::Error::other)?,
            runtime: Handle::try_current().map_err(io::Error::other)?,
        })
    }

    async fn handshake(&self, url: &Url) -> io::Result<TcpLink> {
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
        let Welcome { proof, engine } = wire.answer().await?;
        if self.credentials.proof("server", &theirs, &nonce) != proof {
            return Err(invalid("it does not know the secret"));
        } else if engine == self.credentials.engine {
            return Err(invalid("it is this very process"));
        }
        let block_bytes = self.credentials.identity.block_bytes as usize;
        Ok(TcpLink { wire, engine, block_bytes, runtime: self.runtime.clone() })
    }
}

impl Transport for Tcp {
    fn connect(&self, url: &Url) -> io::Result<Box<dyn Link>> {
        Ok(Box::new(self.runtime.block_on(within(PATIENCE, self.handshake(url)))?))
    }
}

fn root_cause(error: reqwest::Error) -> io::Error {
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |e| e.source());
    io::Error::other(causes.last().map(ToString::to_string).unwrap_or_default())
}

struct TcpLink {
    wire: Wire<Upgraded>,
    engine: String,
    block_bytes: usize,
    runtime: Handle,
}

impl TcpLink {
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
}

impl Link for TcpLink {
    fn engine(&self) -> &str {
        &self.engine
    }

    fn find(&mut self, rows: &[BlockHash]) -> io::Result<usize> {
        let hashes: Vec<_> = rows.iter().map(|row| row.to_bytes()).collect();
        self.exchange(Ask::Find(rows.len()), async |wire| {
            wire.send_frame(hashes.as_flattened()).await?;
            wire.answer().await
        })
    }

    fn pull(&mut self, hashes: &[BlockHash], out: &mut [u8]) -> io::Result<usize> {
        let (hashes, block_bytes): (Vec<_>, _) =
            (hashes.iter().map(|n| n.to_bytes()).collect(), self.block_bytes);
        self.exchange(Ask::Pull(hashes.clone()), async |wire| {
            let offered: Vec<[u8; 32]> = wire.answer().await?;
            if !hashes.starts_with(&offered) {
                return Err(invalid("it offered blocks of another prompt"));
            }
            wire.receive_frame(&mut out[..offered.len() * block_bytes]).await?;
            Ok(offered.len())
        })
    }

    fn end_lease(&mut self, lease: u64) -> io::Result<()> {
        self.exchange(Ask::EndLease(lease), async |wire| wire.answer().await)
    }

    fn borrow(&mut self) -> io::Result<Grant> {
        self.exchange(Ask::Borrow, async |wire| wire.answer().await)
    }

    fn put(&mut self, grant: Grant, ids: &[BlockId], blocks: &[u8]) -> io::Result<()> {
        self.exchange(Ask::Put(grant, ids.iter().map(|id| id.0).collect()), async |wire| {
            wire.send_frame(blocks).await?;
            wire.answer().await
        })
    }

    fn get(&mut self, grant: Grant, ids: &[BlockId], out: &mut [u8]) -> io::Result<()> {
        self.exchange(Ask::Get(grant, ids.iter().map(|id| id.0).collect()), async |wire| {
            wire.answer::<()>().await?;
            wire.receive_frame(out).await
        })
    }
}
