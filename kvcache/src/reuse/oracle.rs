//! What a driver that knows the future can tell the cache.

use std::fmt::Debug;
use std::time::Duration;

use crate::BlockHash;

/// When a block is next needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NextUse {
    /// When that request arrives, or did if it is waiting.
    pub at: Duration,
    /// The block's row in the prompt.
    pub row: usize,
}

/// Knows which blocks are yet to be asked for.
pub trait Oracle: Debug + Send + Sync {
    /// The next use of a block, if it has one. It is never later than that of the blocks after it.
    fn next_use(&self, hash: &BlockHash) -> Option<NextUse>;
}
