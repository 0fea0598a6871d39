//! The peer protocol: frames, messages and the proof of the secret.
//!
//! A connection starts as an HTTP upgrade on the server's own port. From then on a *frame* is a
//! length and a CRC-32, both 32-bit little-endian, and that many bytes. A message is a frame of
//! JSON; blocks follow their message in one more frame, unless NIXL moves them.

use std::io;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::identity::{Credentials, Identity};

pub(crate) const ROUTE: &str = "/v1/kv/peer";
/// The name and version of the protocol, as the `Upgrade` header gives them.
pub(crate) const PROTOCOL: &str = "terrace-kv/1";
/// How long a peer may take over one exchange.
pub(crate) const PATIENCE: Duration = Duration::from_secs(5);
/// The longest frame of JSON. A frame of blocks has exactly the length that its message implies.
const MAX_MESSAGE_BYTES: usize = 128 << 10;

/// The most rows of a prompt that a peer is asked about.
pub(super) const MAX_FIND_ROWS: usize = 1 << 17;

pub(super) type Nonce = [u8; 32];

/// The server speaks first, with a [`Nonce`]; this is the client's answer.
#[derive(Serialize, Deserialize)]
pub(super) struct Hello {
    pub(super) nonce: Nonce,
    pub(super) proof: [u8; 32],
    pub(super) identity: Identity,
}

/// The server's answer to that. Like every answer, it is sent as a `Result` with a text for an error.
#[derive(Serialize, Deserialize)]
pub(super) struct Welcome {
    pub(super) proof: [u8; 32],
    pub(super) engine: String,
    /// Whether it takes [`Ask::Nixl`].
    #[serde(default)]
    pub(super) nixl: bool,
}

/// A share of a peer's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Grant {
    pub(super) key: u64,
    pub(super) blocks: u32,
}

/// What a client asks. See [`Link`](super::link::Link).
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Ask {
    /// Followed by the hashes of this many rows, and answered with how many of them the server has.
    Find(usize),
    /// Answered with the leading hashes that the server has, and their blocks.
    Pull(Vec<[u8; 32]>),
    EndLease(u64),
    /// Answered with a grant.
    Borrow,
    /// Followed by the blocks.
    Put(Grant, Vec<u32>),
    /// Answered with the blocks.
    Get(Grant, Vec<u32>),
    /// Followed by the client's NIXL metadata, and answered with the server's.
    Nixl,
    /// Answered with whether the blocks of the next request, which may be a put, will move over NIXL.
    Reserve {
        blocks: usize,
        put: bool,
    },
}

impl Credentials {
    /// What `side` sends to show that it has the secret. Comparing such hashes takes constant time.
    pub(super) fn proof(&self, side: &str, server: &Nonce, client: &Nonce) -> blake3::Hash {
        blake3::keyed_hash(&self.key, &[side.as_bytes(), server, client].concat())
    }
}

/// Fails `exchange` if it takes longer than `limit`.
pub(super) async fn within<T>(
    limit: Duration,
    exchange: impl Future<Output = io::Result<T>>,
) -> io::Result<T> {
    let late = |_| io::Error::new(io::ErrorKind::TimedOut, format!("no answer in {limit:?}"));
    tokio::time::timeout(limit, exchange).await.map_err(late)?
}

pub(super) struct Wire<S>(pub(super) S);

impl<S: AsyncRead + AsyncWrite + Unpin> Wire<S> {
    pub(super) async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.send_frame(&serde_json::to_vec(message)?).await
    }

    pub(super) async fn send_frame(&mut self, bytes: &[u8]) -> io::Result<()> {
        let len = u32::try_from(bytes.len()).map_err(io::Error::other)?;
        let header = [len.to_le_bytes(), crc32fast::hash(bytes).to_le_bytes()];
        self.0.write_all(header.as_flattened()).await?;
        self.0.write_all(bytes).await?;
        self.0.flush().await
    }

    pub(super) async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let len = self.0.read_u32_le().await? as usize;
        if len > MAX_MESSAGE_BYTES {
            return Err(invalid(format!("a message of {len} bytes is over the limit")));
        }
        let mut bytes = vec![0; len];
        self.receive_rest(&mut bytes).await?;
        serde_json::from_slice(&bytes).map_err(|error| invalid(format!("a bad message: {error}")))
    }

    /// An answer, which may be the other side's refusal.
    pub(super) async fn answer<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let answer: Result<T, String> = self.receive().await?;
        // The text goes into our log.
        answer
            .map_err(|why| invalid(format!("it refused: {:.300}", why.escape_debug().to_string())))
    }

    /// Receives a frame that must fill `out` exactly.
    pub(super) async fn receive_frame(&mut self, out: &mut [u8]) -> io::Result<()> {
        match self.0.read_u32_le().await? as usize {
            len if len == out.len() => self.receive_rest(out).await,
            len => Err(invalid(format!("a frame has {len} bytes instead of {}", out.len()))),
        }
    }

    async fn receive_rest(&mut self, out: &mut [u8]) -> io::Result<()> {
        let checksum = self.0.read_u32_le().await?;
        self.0.read_exact(out).await?;
        let intact = crc32fast::hash(out) == checksum;
        intact.then_some(()).ok_or_else(|| invalid("a frame fails its checksum"))
    }
}

pub(super) fn invalid(problem: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, problem.into())
}
