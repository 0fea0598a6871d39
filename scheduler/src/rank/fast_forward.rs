//! Lets one step stand for several, for requests that have lengths and no tokens.
//!
//! A simulation uses this for the tokens that speculation accepts, and to pass over steps that
//! would only repeat the one before.

use terrace_kvcache::{Cache, Tier};

use super::Rank;

impl Rank {
    pub(crate) fn steady_tokens(&self, cache: &Cache) -> usize {
        let Some(step) = self.in_flight.front().filter(|_| self.in_flight.len() == 1) else {
            return 0;
        };
        let active = self.running.iter().filter(|seq| seq.in_flight());
        let to_go = active.map(|seq| seq.fast_forward_room().unwrap_or(0)).min().unwrap_or(0);
        let device = cache.occupancy(self.id, Tier::Device);
        to_go.min((device.free + device.cached) / step.chunks.len() * self.limits.block_size)
    }

    pub(crate) fn fast_forward(&mut self, tokens: usize, cache: &mut Cache) {
        assert_eq!(self.in_flight.len(), 1, "a later step would start where this one ends");
        let (step, block_size) = (&mut self.in_flight[0], self.limits.block_size);
        let active = self.running.iter_mut().filter(|seq| seq.in_flight());
        for (seq, (_, len)) in active.zip(&mut step.chunks) {
            let wanted = seq.fast_forward_room().unwrap_or(0).min(tokens);
            while !seq.has_room(wanted, block_size) {
                let Some(block) = cache.grow(self.id) else { break };
                seq.grow(block);
            }
            let granted = seq.fast_forward(wanted, block_size);
            *len += granted;
            step.fast_forwarded += granted;
        }
    }
}
