//! What a connection to a peer must do, whatever carries it.

use std::io;
use std::time::Duration;

use reqwest::Url;
use serde::{Deserialize, Serialize};
use terrace_kvcache::{BlockHash, BlockId};

/// How long a peer may take over one exchange.
pub(crate) const PATIENCE: Duration = Duration::from_secs(5);

/// Reaches peers. TCP is the one that exists; an RDMA library would be another.
pub(super) trait Transport: Send + Sync {
    /// Connects, and has both sides prove the secret and the same [identity](super::Identity).
    fn connect(&self, url: &Url) -> io::Result<Box<dyn Link>>;
}

/// A connection to a peer. Each call ends within [`PATIENCE`], and moves whole blocks between the
/// peer and host memory that the device can copy at full speed.
pub(super) trait Link: Send {
    /// The id of the peer's process.
    fn engine(&self) -> &str;
    /// Says after how many of a prompt's rows the peer's cache could resume.
    fn find(&mut self, rows: &[BlockHash]) -> io::Result<usize>;
    /// Reads the leading blocks of these hashes that the peer's cache has, and says how many.
    fn pull(&mut self, hashes: &[BlockHash], out: &mut [u8]) -> io::Result<usize>;
    fn end_lease(&mut self, lease: u64) -> io::Result<()>;
    /// Asks for a share of what the peer lends. It lasts while this link keeps asking.
    fn borrow(&mut self) -> io::Result<Grant>;
    fn put(&mut self, grant: Grant, ids: &[BlockId], blocks: &[u8]) -> io::Result<()>;
    fn get(&mut self, grant: Grant, ids: &[BlockId], out: &mut [u8]) -> io::Result<()>;
}

/// A share of a peer's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Grant {
    pub(super) key: u64,
    pub(super) blocks: u32,
}
