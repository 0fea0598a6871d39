//! The server's side of the peer protocol.

use std::io;
use std::sync::Arc;

use hyper::upgrade::{OnUpgrade, Upgraded};
use hyper_util::rt::TokioIo;
use terrace_kvcache::{BlockHash, Place, RankId};
use terrace_scheduler::RequestId;
use tokio::runtime::Handle;

use super::network::Network;
use super::nixl::{Buffer, Metadata, Nixl, Remote};
use super::wire::{
    Ask, Grant, Hello, MAX_FIND_ROWS, Nonce, PATIENCE, Welcome, Wire, invalid, within,
};
use crate::transfer::Stage;
use crate::worker::Core;

type Socket = Wire<TokioIo<Upgraded>>;

impl Network {
    /// Serves a connection once HTTP has handed it over. Says whether there is room for it.
    pub(crate) fn accept(self: Arc<Self>, upgrade: OnUpgrade, core: Core) -> bool {
        let Ok(permit) = self.connections.clone().try_acquire_owned() else { return false };
        tokio::spawn(async move {
            let wire = match within(PATIENCE, self.greet(upgrade)).await {
                Ok(wire) => wire,
                Err(error) => return tracing::debug!("a peer was turned away: {error}"),
            };
            let runtime = Handle::current();
            // Copies block, so they get a thread of their own.
            let work = move || {
                let mut guest = Guest {
                    network: self,
                    core,
                    wire,
                    stage: None,
                    grant: None,
                    metadata: None,
                    reserved: None,
                };
                let ended = runtime.block_on(guest.serve());
                tracing::debug!("a peer has left: {ended}");
                drop(permit);
            };
            drop(std::thread::Builder::new().name("terrace-peer".into()).spawn(work));
        });
        true
    }

    async fn greet(&self, upgrade: OnUpgrade) -> io::Result<Socket> {
        let mut wire = Wire(TokioIo::new(upgrade.await.map_err(io::Error::other)?));
        let (ours, nonce): (_, Nonce) = (&self.credentials, rand::random());
        wire.send(&nonce).await?;
        let hello: Hello = wire.receive().await?;
        let answer = if ours.proof("client", &nonce, &hello.nonce) != hello.proof {
            Err("the secrets differ".to_owned())
        } else if hello.identity != ours.identity {
            let (here, there) = (&ours.identity.description, &hello.identity.description);
            Err(format!("it has {here}, and this worker has {there}"))
        } else {
            let proof = ours.proof("server", &nonce, &hello.nonce).into();
            Ok(Welcome { proof, engine: ours.engine.clone(), nixl: self.nixl.is_some() })
        };
        wire.send(&answer).await?;
        answer.map(|_| wire).map_err(invalid)
    }
}

/// A peer that has proved itself.
struct Guest {
    network: Arc<Network>,
    core: Core,
    wire: Socket,
    stage: Option<Stage>,
    /// The answer to its latest request to borrow.
    grant: Option<Grant>,
    metadata: Option<Metadata>,
    reserved: Option<Reserved>,
}

/// What the next request moves its blocks over NIXL with.
struct Reserved {
    blocks: usize,
    buffer: Buffer,
    /// The peer's agent, if the blocks come from there.
    sender: Option<Arc<Remote>>,
}

impl Drop for Guest {
    fn drop(&mut self) {
        self.network.lending.take_back(self.grant.unwrap_or_default());
    }
}

impl Guest {
    /// Answers until something fails or the peer falls silent, and says which.
    async fn serve(&mut self) -> io::Error {
        loop {
            let answered = match within(3 * PATIENCE, self.wire.receive()).await {
                Ok(ask) => within(PATIENCE, self.answer(ask)).await,
                Err(error) => Err(error),
            };
            if let Err(error) = answered {
                return error;
            }
        }
    }

    async fn answer(&mut self, ask: Ask) -> io::Result<()> {
        let (lending, lent) = (&self.network.lending, Place::Lent(RankId(0)));
        let (reserved, block_bytes) = (self.reserved.take(), self.network.storage.block_bytes);
        let limit = reserved.as_ref().map_or(self.network.storage.stage_blocks(), |it| it.blocks);
        let memory = reserved.as_ref().map(|reserved| reserved.buffer.memory().clone());
        match ask {
            Ask::Nixl => {
                self.metadata = Some(self.wire.receive().await?);
                let ours = self.network.nixl.as_ref().map(|nixl| &nixl.metadata);
                self.wire.send(&ours.ok_or("it has no NIXL")).await
            }
            Ask::Reserve { blocks, put } => {
                self.reserved = self.reserve(blocks, put);
                self.wire.send(&Ok::<_, String>(self.reserved.is_some())).await
            }
            Ask::Borrow => {
                let grant =
                    self.grant.filter(|grant| grant.blocks > 0).unwrap_or_else(|| lending.grant());
                if let (None, 0, shares @ 1..) =
                    (self.grant.replace(grant), grant.blocks, lending.shares())
                {
                    tracing::warn!(
                        "a peer gets no memory, as all {shares} shares are lent; there is one for each --kv-peer"
                    );
                }
                self.wire.send(&Ok::<_, String>(grant)).await
            }
            Ask::EndLease(lease) => {
                self.core.tell(move |scheduler| scheduler.end_lease(RequestId(lease)));
                self.wire.send(&Ok::<_, String>(())).await
            }
            Ask::Find(count) if count > MAX_FIND_ROWS => Err(invalid("too many rows at once")),
            Ask::Find(count) => {
                let mut hashes = vec![[0; 32]; count];
                self.wire.receive_frame(hashes.as_flattened_mut()).await?;
                let rows: Vec<_> = hashes.into_iter().map(BlockHash::from_bytes).collect();
                let found = self.core.ask(move |scheduler| scheduler.rows_for_peer(&rows)).await;
                self.wire.send(&Ok::<_, String>(found.unwrap_or(0))).await
            }
            Ask::Pull(mut hashes) => {
                let stage = stage(&mut self.stage, &self.network, hashes.len(), limit)?;
                let wanted: Vec<_> = hashes.iter().copied().map(BlockHash::from_bytes).collect();
                let held = self.core.hold_for_peer(wanted.clone()).await;
                let held = held.ok_or(io::ErrorKind::BrokenPipe)?;
                // SAFETY: the blocks are complete, and held until `held` is dropped.
                let intact = unsafe {
                    stage.collect(held.found.rank, &held.found.blocks, &wanted, memory.as_ref())?
                };
                hashes.truncate(intact);
                drop(held);
                self.wire.send(&Ok::<_, String>(&hashes)).await?;
                send_blocks(&mut self.wire, stage, reserved, hashes.len(), block_bytes).await
            }
            Ask::Put(grant, ids) => {
                let stage = stage(&mut self.stage, &self.network, ids.len(), limit)?;
                let _filled = match (reserved, &self.network.nixl) {
                    (Some(Reserved { buffer, sender: Some(sender), .. }), Some(nixl)) => {
                        let len = ids.len() * block_bytes;
                        Some(nixl.receive(&mut self.wire, &sender, buffer, len).await?)
                    }
                    (Some(_), _) => return Err(invalid("a put was not announced")),
                    _ => self.wire.receive_frame(stage.buffer(ids.len())).await.map(|()| None)?,
                };
                // SAFETY: `with_blocks` gives exclusive use of them.
                let put = lending.with_blocks(grant, &ids, |ids| unsafe {
                    stage.scatter(lent, ids, memory.as_ref())
                });
                self.wire.send(&put).await
            }
            Ask::Get(grant, ids) => {
                let stage = stage(&mut self.stage, &self.network, ids.len(), limit)?;
                // SAFETY: `with_blocks` gives exclusive use of them.
                let got = lending.with_blocks(grant, &ids, |ids| unsafe {
                    stage.gather(lent, ids, memory.as_ref())
                });
                self.wire.send(&got).await?;
                got.map_err(invalid)?;
                send_blocks(&mut self.wire, stage, reserved, ids.len(), block_bytes).await
            }
        }
    }

    /// Only a put makes this process connect to the peer's agent.
    fn reserve(&self, blocks: usize, put: bool) -> Option<Reserved> {
        let nixl = self.network.nixl.as_ref().filter(|nixl| blocks <= nixl.buffer_blocks())?;
        let sender = match put {
            true => Some(nixl.connect(self.metadata.clone()?).ok().filter(|it| nixl.can_read(it))?),
            false => None,
        };
        Some(Reserved { blocks, buffer: nixl.buffer()?, sender })
    }
}

/// Sends the first blocks of the reserved buffer, or else of the stage.
async fn send_blocks(
    wire: &mut Socket,
    stage: &mut Stage,
    reserved: Option<Reserved>,
    blocks: usize,
    block_bytes: usize,
) -> io::Result<()> {
    match reserved {
        Some(reserved) => Nixl::send(wire, reserved.buffer, blocks * block_bytes).await,
        None => wire.send_frame(stage.buffer(blocks)).await,
    }
}

/// The connection's stage, if this many blocks are within the limit.
fn stage<'a>(
    slot: &'a mut Option<Stage>,
    network: &Network,
    blocks: usize,
    limit: usize,
) -> io::Result<&'a mut Stage> {
    if blocks > limit {
        return Err(invalid(format!("{blocks} blocks at once are over the limit")));
    }
    match slot {
        Some(stage) => Ok(stage),
        None => Ok(slot.insert(Stage::new(network.storage.clone(), RankId(0))?)),
    }
}
