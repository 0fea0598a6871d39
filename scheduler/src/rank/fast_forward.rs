//! Lets one step stand for several, for requests that have lengths and no tokens.
//!
//! A simulation uses this to pass over steps that would only repeat the one before.

use terrace_kvcache::Cache;

use super::Rank;
use crate::request_blocks::DevicePool;

impl Rank {
    pub(crate) fn steady_tokens(&self, cache: &mut Cache) -> usize {
        let Some(step) = self.in_flight.front().filter(|_| self.in_flight.len() == 1) else {
            return 0;
        };
        let active = self.running.iter().filter(|seq| seq.in_flight());
        let to_go = active.map(|seq| seq.fast_forward_room().unwrap_or(0)).min().unwrap_or(0);
        let rows = cache.device_room_now(self.id) / self.limits.groups.row_blocks();
        to_go.min(rows / step.chunks.len() * self.limits.block_size)
    }

    pub(crate) fn fast_forward(&mut self, tokens: usize, cache: &mut Cache) {
        assert_eq!(self.in_flight.len(), 1, "a later step would start where this one ends");
        let pool = &mut DevicePool { rank: self.id, limits: &self.limits, cache };
        self.full &= !self.limits.groups.is_hybrid();
        for seq in &mut self.running {
            seq.fast_forward(seq.fast_forward_room().unwrap_or(0).min(tokens), pool);
        }
    }
}
