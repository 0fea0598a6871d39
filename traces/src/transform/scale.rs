//! More or less traffic of the same shape, by whole conversations.

use std::time::Duration;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::{Invalid, MAX_BLOCKS, MAX_REQUESTS, Trace};

impl Trace {
    /// `factor` times the conversations in the same time.
    ///
    /// A copy has blocks of its own, so it never hits the cache of its original and the ideal hit
    /// ratio stays as it was. It arrives a little later, so that copies do not arrive as a burst.
    /// The fraction of `factor` is a random share of the conversations.
    pub fn scale(self, factor: f64, seed: u64) -> Result<Self, Invalid> {
        let by_requests = MAX_REQUESTS / self.requests.len().max(1);
        let most = by_requests.min(MAX_BLOCKS / self.block_uses().max(1)).max(1);
        let factor = Invalid::unless_in("--scale", factor, 1e-6..=most as f64)?;
        let conversation_of = self.conversations();
        let instants = self.requests.chunk_by(|one, other| one.arrival == other.arrival).count();
        let mean_gap = self.duration().div_f64(instants.max(1) as f64);

        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let mut requests = Vec::new();
        for copy in 0..factor.ceil() as usize {
            let share = (factor - copy as f64).min(1.0);
            let most_delay = if copy == 0 { Duration::ZERO } else { mean_gap };
            // For each request so far: its delay and its new position, if it is in this copy.
            let mut placed: Vec<Option<(Duration, usize)>> =
                Vec::with_capacity(self.requests.len());
            for (original, &first) in self.requests.iter().zip(&conversation_of) {
                let delay = match placed.get(first) {
                    Some(first) => first.map(|(delay, _)| delay),
                    None => rng.random_bool(share).then(|| most_delay.mul_f64(rng.random())),
                };
                placed.push(delay.map(|delay| (delay, requests.len())));
                let Some(delay) = delay else { continue };
                let mut request = original.clone();
                request.arrival += delay;
                request.shift_blocks(copy * self.distinct_blocks());
                if let Some(follows) = &mut request.follows {
                    (_, follows.request) = placed[follows.request].expect("one conversation");
                }
                requests.push(request);
            }
        }
        Ok(Self::new(requests, self.block_size, self.timed))
    }

    /// For each request, the position of the first request of its conversation.
    ///
    /// Where the trace names no turn before, a prompt continues the one whose blocks it repeats, if
    /// it repeats over half of them: a system prompt alone makes no conversation.
    fn conversations(&self) -> Vec<usize> {
        let has_turns = self.requests.iter().any(|request| request.follows.is_some());
        let mut first_user: Vec<usize> = Vec::with_capacity(self.distinct_blocks());
        let mut firsts: Vec<usize> = Vec::with_capacity(self.requests.len());
        for (position, request) in self.requests.iter().enumerate() {
            // Ids count up in order of first use, so the known ones are the low ones.
            let known = request.blocks.partition_point(|block| block.index() < first_user.len());
            let repeated = request.blocks[..known]
                .last()
                .map(|block| first_user[block.index()])
                .filter(|&earlier| !has_turns && 2 * known > self.requests[earlier].blocks.len());
            first_user.extend(request.blocks[known..].iter().map(|_| position));
            let before = request.follows.map(|follows| follows.request).or(repeated);
            firsts.push(before.map_or(position, |before| firsts[before]));
        }
        firsts
    }
}
