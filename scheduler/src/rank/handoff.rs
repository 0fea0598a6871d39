//! What a rank does for the KV transfer of a sequence.

use terrace_kvcache::Origin;

use super::Shared;
use crate::kv_transfer::KvTransfer;
use crate::request_blocks::DevicePool;
use crate::sequence::Sequence;
use crate::{Command, Limits};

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
    /// Has a decode request get by with its rank's own tiers from now on.
    pub(crate) fn stop_awaiting_handoff(&mut self, shared: &mut Shared) {
        if self.kv_transfer.origin() != Origin::Tiers {
            std::mem::replace(&mut self.kv_transfer, KvTransfer::None).finish(shared);
        }
    }

    /// Sends on its complete blocks, if it feeds a job. The `ahead` positions that a step is computing
    /// count too, in the first `done` of all `layers`.
    pub(crate) fn feed(&self, ahead: usize, [done, layers]: [usize; 2], pool: &mut DevicePool) {
        if let (KvTransfer::Feed(job), false) = (self.kv_transfer, self.cancelled) {
            let blocks = self.handoff_blocks(ahead, pool);
            pool.cache.feed(job, pool.rank, &blocks, done, layers);
        }
    }

    /// Whether it has fed its job a whole resume set. That stays pinned until the request ends, and
    /// the last tokens of the prompt could need its room.
    pub(crate) fn is_done_feeding(&self, limits: &Limits) -> bool {
        limits.groups.is_hybrid()
            && matches!(self.kv_transfer, KvTransfer::Feed(_))
            && self.has_passed_prompt_end(limits)
    }
}
