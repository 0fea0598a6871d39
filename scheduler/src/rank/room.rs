//! Finds blocks for the running requests to grow into, and preempts if there are none.
//!
//! Room can take a step or two to come: a victim must land, and its blocks may be copied to a lower
//! tier first. Only the requests that lack a block wait for that. The others go on.

use super::{Rank, Shared};
use crate::kv_transfer::KvTransfer;

/// What the requests of one step have lacked so far.
#[derive(Debug, Default)]
pub(super) struct Shortage {
    /// The blocks that they wait for.
    lacking: usize,
    /// The running requests from this one on sit the step out, so that the next can preempt them.
    first_victim: Option<usize>,
    /// The blocks that those hold. If others share some, the next step finds further victims.
    victims_hold: usize,
    has_preempted: bool,
}

impl Shortage {
    /// Whether a newcomer would only be the next victim.
    pub(super) fn bars_admission(&self) -> bool {
        self.lacking > 0 || self.first_victim.is_some() || self.has_preempted
    }

    pub(super) fn sits_out(&self, index: usize) -> bool {
        self.first_victim.is_some_and(|first| first <= index)
    }
}

impl Rank {
    /// Finds blocks for up to `len` more positions of `running[index]`, and says how many. For the
    /// first it takes them from what it has lent, from leases that no one has collected, from the
    /// holds of hints, and then by preempting younger requests.
    ///
    /// It finds none if enough will come free anyway, the request is itself the youngest, or the victim
    /// is in flight.
    pub(super) fn make_room(
        &mut self,
        index: usize,
        len: usize,
        shortage: &mut Shortage,
        shared: &mut Shared,
    ) -> usize {
        let lacking = shortage.lacking + self.limits.groups.row_blocks();
        loop {
            let seq = &mut self.running[index];
            let granted = seq.reserve(len, &mut shared.pool(self.id, &self.limits));
            if granted > 0 || len == 0 {
                return granted;
            }
            let coming = shared.cache.draining(self.id) + shortage.victims_hold;
            // A hybrid model's own step may be about to free a window's rows or a checkpoint.
            if coming > 0 && lacking <= coming + shared.cache.room_beside(self.id, &[])
                || self.limits.groups.is_hybrid() && seq.in_flight()
            {
                break;
            }
            let has_other_source = shared.cache.take_back(self.id)
                || self.reclaim_lease(shared)
                || shared.cache.revoke_hint(self.id);
            if !has_other_source && !self.preempt_after(index, shortage, shared) {
                break;
            }
        }
        shortage.lacking = lacking;
        0
    }

    /// Preempts the youngest request after `running[index]`, or has it sit the step out if it is in
    /// flight. Says whether there was one.
    fn preempt_after(
        &mut self,
        index: usize,
        shortage: &mut Shortage,
        shared: &mut Shared,
    ) -> bool {
        let end = shortage.first_victim.unwrap_or(self.running.len());
        // The blocks of a request that is loading are pinned, so preempting it gains nothing.
        let Some(victim) = (index + 1..end).rfind(|&at| self.running[at].loading.is_none()) else {
            return false;
        };
        let seq = &self.running[victim];
        if seq.in_flight() || shortage.first_victim.is_some() {
            shortage.first_victim = Some(victim);
            shortage.victims_hold += seq.blocks.count();
            return true;
        }
        if matches!(seq.kv_transfer, KvTransfer::Feed(_)) {
            // What it has sent stays pinned while it lasts, so its decode request takes over.
            let seq = self.running.remove(victim);
            self.dismiss(seq, shared);
        } else {
            self.requeue(victim, shared);
        }
        self.preemptions += 1;
        shortage.has_preempted = true;
        true
    }

    /// After a step that lacked blocks, has the cache pass on enough for each request's next row.
    pub(super) fn relieve(&self, shortage: &Shortage, shared: &mut Shared) {
        if shortage.lacking > 0 {
            let blocks = self.running.len() * self.limits.groups.row_blocks();
            shared.cache.prepare_device_room(self.id, blocks);
        }
    }
}
