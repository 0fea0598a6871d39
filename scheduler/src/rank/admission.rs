//! Takes requests from a rank's queue, and gets their cached blocks to the device.

use terrace_kvcache::{Cache, Landed, Origin, PerTier, Prefetching, Tier};

use super::{Notice, Rank, Shared};
use crate::Event;
use crate::legs::Duty;

/// Requests further back in the queue than this are not prefetched for yet.
const PREFETCH_DEPTH: usize = 16;

impl Rank {
    /// Starts the first waiting request after the `passed_over` ones, if all its known tokens fit.
    pub(super) fn admit(&mut self, passed_over: &mut usize, shared: &mut Shared) -> bool {
        let (block_size, cache) = (self.limits.block_size, &mut shared.cache);
        while !self.full && self.running.len() + *passed_over < self.limits.max_num_seqs {
            let Some(seq) = self.waiting.get_mut(*passed_over) else { break };
            // A peer is farther away than any tier of our own.
            if matches!(seq.duty.origin(), Origin::Peer(_))
                && !std::mem::replace(&mut seq.prefetched, true)
            {
                cache.prefetch_queued(self.id, seq.reusable(block_size), self.running.len());
            }
            let names = seq.reusable(block_size);
            let prefix = cache.prefix(self.id, names);
            // Requests that arrive together load or compute their common prefix once: the later
            // ones keep their seats and wait for it.
            if let Some(next) = names.get(prefix.len()) {
                let arriving = cache.is_arriving(self.id, Tier::Device, next);
                if arriving
                    || self.running.iter().any(|s| s.is_computing(prefix.len(), next, block_size))
                {
                    seq.stalled = seq.stalled.or(arriving.then_some(shared.now));
                    *passed_over += 1;
                    continue;
                }
            }
            let (total, origin) = (seq.known().div_ceil(block_size), seq.duty.origin());
            let Some(admission) = cache.admit(self.id, names, prefix, total, origin) else {
                let stuck = self.running.is_empty() && !cache.is_draining(self.id);
                self.full = !(stuck && cache.revoke_hint(self.id));
                seq.stalled = None;
                continue;
            };
            let mut seq = self.waiting.remove(*passed_over).expect("it was just read");
            seq.start(admission.blocks, admission.hits.total() * block_size);
            (seq.hits, seq.loading) = (admission.hits, admission.job);
            match admission.job {
                Some(job) if origin == Origin::Push => {
                    // The prefill leg reports the start.
                    seq.started = true;
                    shared.notices.push_back(Notice::Reserved(seq.id, job));
                }
                Some(_) => seq.stalled = seq.stalled.or(Some(shared.now)),
                None => {}
            }
            self.running.push(seq);
            if admission.job.is_none() {
                self.begin(self.running.len() - 1, 0, shared);
            }
            return true;
        }
        false
    }

    /// Lets the request that waited for a job run, unless it was cancelled.
    pub(crate) fn landed(&mut self, landed: Landed, shared: &mut Shared) {
        let waited = self.running.iter().position(|seq| seq.loading == Some(landed.job));
        let Some(index) = waited else { return };
        let seq = &mut self.running[index];
        seq.loading = None;
        seq.skip(landed.blocks * self.limits.block_size);
        seq.hits = PerTier::from_fn(|tier| seq.hits[tier] + landed.tiers[tier]);
        self.begin(index, landed.blocks - landed.tiers.total(), shared);
    }

    /// Sends for the blocks of waiting requests, as far as they leave room for those ahead.
    pub(crate) fn prefetch_queue(&mut self, cache: &mut Cache) {
        let (block_size, mut spare) = (self.limits.block_size, self.running.len());
        for seq in self.waiting.iter_mut().take(PREFETCH_DEPTH) {
            let device = cache.occupancy(self.id, Tier::Device);
            if device.free + device.cached <= spare {
                return;
            }
            if !seq.prefetched && seq.duty.origin() == Origin::Tiers {
                let outcome = cache.prefetch_queued(self.id, seq.reusable(block_size), spare);
                seq.prefetched = outcome != Prefetching::Later;
            }
            spare += seq.known().div_ceil(block_size);
        }
    }

    /// The device blocks that a prefetch must leave alone, or `None` if the rank is idle.
    pub(crate) fn spare_blocks(&self) -> Option<usize> {
        let next =
            self.waiting.front().map_or(0, |seq| seq.known().div_ceil(self.limits.block_size));
        (self.requests() > 0).then_some(self.running.len() + next)
    }

    /// Notes that a request has all the blocks that it will get without computing them.
    fn begin(&mut self, index: usize, handed_over: usize, shared: &mut Shared) {
        let (seq, block_size) = (&mut self.running[index], self.limits.block_size);
        let farthest = shared.cache.lower_tiers(self.id).filter(|&tier| seq.hits[tier] > 0).last();
        if let Some((since, tier)) = seq.stalled.take().zip(farthest) {
            shared.cache.note_stall(tier, shared.now - since);
        }
        if !std::mem::replace(&mut seq.started, true) {
            let hit_tokens = PerTier::from_fn(|tier| seq.hits[tier] * block_size);
            let (cached_tokens, pulled_tokens) = (hit_tokens.total(), handed_over * block_size);
            shared
                .events
                .push((seq.id, Event::Started { cached_tokens, hit_tokens, pulled_tokens }));
        }
        if seq.duty.origin() != Origin::Tiers {
            std::mem::replace(&mut seq.duty, Duty::Answer).wind_up(shared);
        }
        seq.feed(self.id, 0, shared.layers, block_size, shared);
    }
}
