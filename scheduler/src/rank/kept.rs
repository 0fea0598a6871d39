//! The blocks that finished prefill requests have left on a rank, and taking leased ones back.

use std::time::Duration;

use terrace_kvcache::{BlockId, Cache, HoldId};

use super::{Notice, Rank, Shared};
use crate::RequestId;

/// A lease is safe for this long after it began or a peer read from it. Without that, a busy prefill
/// worker would overwrite each prompt before its decode worker could ask for it.
pub(crate) const LEASE_GRACE: Duration = Duration::from_secs(1);

/// The hold of one prefill request, which may have ended.
#[derive(Debug)]
pub(super) struct Kept {
    pub(super) request: RequestId,
    pub(super) arrival: u64,
    pub(super) hold: HoldId,
    /// When it may be reclaimed, if it is a lease. A decode rank of this process always comes.
    pub(super) safe_until: Option<Duration>,
}

impl Kept {
    fn is_reclaimable(&self, now: Duration) -> bool {
        self.safe_until.is_some_and(|until| until <= now)
    }
}

impl Rank {
    pub(super) fn keep(&mut self, kept: Kept, cache: &Cache) {
        while self.kept.pop_front_if(|kept| cache.held(kept.hold).is_empty()).is_some() {}
        self.kept.push_back(kept);
    }

    /// The blocks of the leases that may be reclaimed. Those that they share count each time.
    pub(super) fn reclaimable_blocks(&self, shared: &Shared) -> usize {
        let leases = self.kept.iter().filter(|kept| kept.is_reclaimable(shared.now));
        leases.map(|kept| shared.cache.held(kept.hold).len()).sum()
    }

    /// The same for the other holds, of the requests that came before `arrival`.
    pub(super) fn kept_before(&self, arrival: u64, shared: &Shared) -> usize {
        let older = self.kept.iter().filter(|kept| kept.arrival < arrival);
        let firm = older.filter(|kept| !kept.is_reclaimable(shared.now));
        firm.map(|kept| shared.cache.held(kept.hold).len()).sum()
    }

    /// Ends the oldest lease that may be reclaimed, and says whether there was one. Its blocks stay
    /// cached, and a peer asks for blocks by hash, so a late pull gets those that are still there.
    pub(super) fn reclaim_lease(&mut self, shared: &mut Shared) -> bool {
        self.kept.retain(|kept| !shared.cache.held(kept.hold).is_empty());
        let oldest = self.kept.iter().find(|kept| kept.is_reclaimable(shared.now));
        let Some(&Kept { request, hold, .. }) = oldest else { return false };
        shared.cache.let_go(hold);
        shared.notices.push_back(Notice::Reclaimed(request));
        true
    }

    /// Keeps the leases on a block safe, since a peer is reading it. Says whether there are any.
    pub(crate) fn renew_leases(&mut self, block: BlockId, shared: &Shared) -> bool {
        let mut any = false;
        for kept in &mut self.kept {
            if kept.safe_until.is_some() && shared.cache.held(kept.hold).contains(&block) {
                kept.safe_until = Some(shared.now + LEASE_GRACE);
                any = true;
            }
        }
        any
    }
}
