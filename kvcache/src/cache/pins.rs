//! Keeps a prefix cached for a time, within its tenant's quota.
//!
//! A pin is in the host pool, so that it takes no room from running requests. A rank without one
//! pins on its device, where a request that needs the room ends the pin as it would a hint's hold.

use rustc_hash::FxHashSet;

use super::holds::{Hold, HoldKind};
use super::{Cache, HoldId};
use crate::{BlockHash, BlockId, RankId, Tier};

/// The most pins that one tenant may have on a rank.
const MAX_PINS: usize = 1024;

/// Whose pin it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quota {
    /// As in [`Owner`](crate::Owner).
    pub tenant: u32,
    /// The tenants that share what may be pinned, in equal parts.
    pub tenants: usize,
}

/// A prefix that does not fit its quota.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OverQuota {
    /// The blocks that the tenant would have pinned with it.
    pub needed: usize,
    /// The most that it may.
    pub allowed: usize,
}

impl Cache {
    /// Starts to copy what the device has of a prefix to where it would be pinned.
    pub fn start_pinning(&mut self, rank: RankId, rows: &[BlockHash]) {
        if self.pin_tier(rank) == Tier::Host {
            let chain = self.on_device(rank, rows);
            self.force_store((rank, Tier::Host), &chain);
        }
    }

    /// Pins the longest prefix of `rows` that is in place, and says how many rows that is. It replaces
    /// the tenant's pin of the same prompt, and a pin that is refused changes nothing.
    pub fn pin_prefix(
        &mut self,
        rank: RankId,
        rows: &[BlockHash],
        Quota { tenant, tenants }: Quota,
    ) -> Result<Option<(HoldId, usize)>, OverQuota> {
        let tier = self.pin_tier(rank);
        let count = self.lookup(rank, &[tier], rows).total();
        let Some(&prompt) = rows.last().filter(|_| count > 0) else { return Ok(None) };
        let kind = HoldKind::Pin { tenant, prompt };
        let pool = self.pool((rank, tier));
        let blocks = pool.matching(&self.groups.resume_set(&rows[..count]).collect::<Vec<_>>());
        let is_own =
            |hold: &Hold| matches!(hold.kind, HoldKind::Pin { tenant: it, .. } if it == tenant);
        let own = self.holds.iter().filter(|(_, hold)| hold.rank == rank && is_own(hold));
        let (same, others): (Vec<_>, Vec<_>) = own.partition(|(_, hold)| hold.kind == kind);
        let pinned = others.iter().flat_map(|(_, hold)| &hold.blocks).chain(&blocks);
        let needed = pinned.collect::<FxHashSet<&BlockId>>().len();
        let allowed = (pool.occupancy().total() as f64 * self.policy.pin_budget) as usize / tenants;
        if needed > allowed || others.len() >= MAX_PINS {
            return Err(OverQuota { needed, allowed });
        }
        let earlier = same.first().map(|&(&id, _)| id);
        let id = self.insert_hold(Hold { rank, tier, blocks, kind });
        earlier.into_iter().for_each(|id| self.let_go(id));
        Ok(Some((id, count)))
    }

    /// Ends a tenant's pins of a prompt, on every rank.
    pub fn unpin(&mut self, rows: &[BlockHash], tenant: u32) {
        let kind = rows.last().map(|&prompt| HoldKind::Pin { tenant, prompt });
        self.revoke_holds(|hold| Some(hold.kind) == kind);
    }

    /// The tier that a rank pins in.
    pub fn pin_tier(&self, rank: RankId) -> Tier {
        if self.occupancy(rank, Tier::Host).total() > 0 { Tier::Host } else { Tier::Device }
    }
}
