//! What a rank does for the KV transfer of a sequence.

use terrace_kvcache::RankId;

use super::Shared;
use crate::Command;
use crate::kv_transfer::KvTransfer;
use crate::sequence::Sequence;

impl KvTransfer {
    /// Frees the other part from waiting for this one.
    pub(crate) fn finish(self, shared: &mut Shared) {
        match self {
            Self::Feed(job) => shared.cache.seal(job),
            Self::Pull(hold) => shared.cache.let_go(hold),
            Self::PullFrom(peer, lease) => shared.commands.push(Command::EndLease { peer, lease }),
            Self::None | Self::Lease | Self::Keep | Self::Await => {}
        }
    }
}

impl Sequence {
    /// Sends on its full blocks, if it feeds a job. The `ahead` positions that a step is computing
    /// count too, in the first `done` layers.
    pub(crate) fn feed(
        &self,
        rank: RankId,
        ahead: usize,
        done: usize,
        block_size: usize,
        shared: &mut Shared,
    ) {
        if let (KvTransfer::Feed(job), false) = (self.kv_transfer, self.cancelled) {
            shared.cache.feed(job, rank, self.full_blocks(ahead, block_size), done, shared.layers);
        }
    }
}
