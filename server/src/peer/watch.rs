//! Keeps in touch with each peer: learns whether it is up and what it lends, and ends its leases.

use std::io;
use std::time::{Duration, Instant};

use crossbeam::channel::{Receiver, RecvTimeoutError, Sender, bounded};
use terrace_kvcache::PeerId;

use super::Session;
use super::network::Network;
use super::wire::Grant;

/// How often a peer is asked for its grant, which also shows each side that the other is there.
const INTERVAL: Duration = Duration::from_millis(250);
/// Leases that may wait to be ended. Any more run out by themselves.
const MAX_LEASES: usize = 4096;

/// One thread for each peer. They end when this is dropped.
#[derive(Default)]
pub(crate) struct Watcher(Vec<Sender<u64>>);

impl Watcher {
    /// `lends` hears each time that a peer's blocks are replaced by this many empty ones.
    pub(crate) fn spawn(
        network: &Network,
        lends: impl Fn(PeerId, u32) + Clone + Send + 'static,
    ) -> io::Result<Self> {
        let spawn = |peer| {
            let ((sender, leases), session) = (bounded(MAX_LEASES), network.session(peer));
            let lends = lends.clone();
            let work = move || watch(session, &leases, |blocks| lends(peer, blocks));
            std::thread::Builder::new().name("terrace-watch".into()).spawn(work)?;
            Ok(sender)
        };
        (0..network.peers.len() as u32).map(PeerId).map(spawn).collect::<io::Result<_>>().map(Self)
    }

    pub(crate) fn end_lease(&self, peer: PeerId, lease: u64) {
        let _ = self.0[peer.0 as usize].try_send(lease);
    }
}

fn watch(mut session: Session, leases: &Receiver<u64>, lends: impl Fn(u32)) {
    let (url, mut reported) = (session.peer.url.clone(), None);
    loop {
        let answer = session.exchange(|link| Ok((link.connector()?, link.borrow()?)));
        let grant = answer.as_ref().map_or(Grant::default(), |(_, grant)| *grant);
        if session.peer.set_grant(grant) {
            lends(grant.blocks);
        }
        let state = answer
            .map(|(connector, grant)| (connector, grant.blocks))
            .map_err(|error| error.to_string());
        match &state {
            _ if reported.as_ref() == Some(&state) => {}
            Ok((connector, blocks)) => {
                tracing::info!(
                    "peer {url} is up, and lends {blocks} blocks; blocks move over {connector}"
                )
            }
            Err(error) => {
                tracing::warn!("peer {url} cannot be used, and will be tried again: {error}")
            }
        }
        let next = Instant::now() + INTERVAL;
        while Instant::now() < next {
            match leases.recv_deadline(next) {
                Ok(lease) => drop(session.exchange(|link| link.end_lease(lease))),
                Err(RecvTimeoutError::Timeout) => break,
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
        reported = Some(state);
    }
}
