//! Stands between a worker and its peer, and spoils what the peer sends.

use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::client::Client;
use crate::process::signal;

/// What a relay does to the frames of blocks that a peer sends.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fault {
    None,
    /// A bit flips on the way.
    Flip,
    /// The peer itself has other bytes, so the frame's checksum is right.
    Forge,
    /// The frame claims 4 GB.
    Oversize,
    Cut,
    /// Nothing more comes, until the fault is lifted.
    Stall,
    /// A pull is answered with other hashes.
    Rename,
    /// NIXL is told to read this many bytes past the blocks.
    Misdirect(u64),
    /// The peer never confirms that it kept its buffer while NIXL read it.
    Unconfirmed,
    /// This process is stopped just before NIXL reads from it.
    Freeze(u32),
}

/// Stands between a worker and its peer.
pub(crate) struct Relay {
    pub(crate) url: String,
    fault: Arc<Mutex<Fault>>,
}

impl Relay {
    pub(crate) async fn to(peer: &Client) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let relay = Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            fault: Arc::new(Mutex::new(Fault::None)),
        };
        let (fault, address) = (relay.fault.clone(), peer.url["http://".len()..].to_owned());
        tokio::spawn(async move {
            while let Ok((worker, _)) = listener.accept().await {
                tokio::spawn(Self::pass(worker, address.clone(), fault.clone()));
            }
        });
        relay
    }

    pub(crate) fn set(&self, fault: Fault) {
        *self.fault.lock().unwrap() = fault;
    }

    async fn pass(
        mut worker: TcpStream,
        peer: String,
        fault: Arc<Mutex<Fault>>,
    ) -> std::io::Result<()> {
        let mut peer = TcpStream::connect(peer).await?;
        let ((mut from_worker, mut to_worker), (mut from_peer, mut to_peer)) =
            (worker.split(), peer.split());
        let current = || *fault.lock().unwrap();
        let back = async {
            let mut head = Vec::new();
            while !head.ends_with(b"\r\n\r\n") {
                head.push(from_peer.read_u8().await?);
            }
            to_worker.write_all(&head).await?;
            loop {
                let (mut len, mut checksum) =
                    (from_peer.read_u32_le().await?, from_peer.read_u32_le().await?);
                let mut frame = vec![0; len as usize];
                from_peer.read_exact(&mut frame).await?;
                let is_for_nixl = frame.starts_with(b"{\"address\":");
                match (current(), len >= 16_384) {
                    (Fault::Misdirect(bytes), _) if is_for_nixl => {
                        let mut ready: Value = serde_json::from_slice(&frame)?;
                        ready["address"] =
                            ready["address"].as_u64().unwrap().saturating_add(bytes).into();
                        frame = ready.to_string().into();
                        (len, checksum) = (frame.len() as u32, crc32fast::hash(&frame));
                    }
                    (Fault::Unconfirmed, _) if frame == b"null" => return Ok(()),
                    (Fault::Freeze(process), _) if is_for_nixl => {
                        signal(process, libc::SIGSTOP);
                        tokio::time::sleep(std::time::Duration::from_millis(500)).await;
                    }
                    (Fault::Rename, false) if frame.starts_with(b"{\"Ok\":[[") => {
                        frame = json!({"Ok": [vec![7; 32]]}).to_string().into();
                        (len, checksum) = (frame.len() as u32, crc32fast::hash(&frame));
                    }
                    (
                        Fault::None
                        | Fault::Rename
                        | Fault::Misdirect(_)
                        | Fault::Unconfirmed
                        | Fault::Freeze(_),
                        _,
                    )
                    | (_, false) => {}
                    (Fault::Flip, _) => frame[9] ^= 0x40,
                    (Fault::Forge, _) => {
                        frame[9] ^= 0x40;
                        checksum = crc32fast::hash(&frame);
                    }
                    (Fault::Oversize, _) => len = u32::MAX,
                    (Fault::Cut, _) => return Ok(()),
                    (Fault::Stall, _) => {
                        while current() == Fault::Stall {
                            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
                        }
                    }
                }
                to_worker
                    .write_all(&[&len.to_le_bytes()[..], &checksum.to_le_bytes(), &frame].concat())
                    .await?;
            }
        };
        tokio::select! {
            ended = tokio::io::copy(&mut from_worker, &mut to_peer) => ended.map(drop),
            ended = back => ended,
        }
    }
}
