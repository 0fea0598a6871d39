//! Gives a trace prefixes that it does not record, or takes its prefixes away.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::{BlockId, Invalid, MAX_BLOCKS, Trace};

/// A prompt repeats one of this many requests before it.
const RECENT: usize = 1000;
/// It tries this many of them for one that is long enough.
const DRAWS: usize = 8;
/// Blocks are sized so that the mean prompt has about this many.
const BLOCKS_PER_PROMPT: u64 = 64;

impl Trace {
    /// The same requests, with about `share` of their prompt tokens repeating the start of a recent
    /// prompt, and the share that was reached. A trace that records its prefixes is refused.
    pub fn assume_reuse(mut self, share: f64, seed: u64) -> Result<(Self, f64), Invalid> {
        let share = Invalid::unless_in("--assume-reuse", share, 0.0..=0.99)?;
        if self.block_size.is_some() {
            let cause = "--assume-reuse is for requests with lengths only, but this trace records";
            return Err(Invalid(format!("{cause} which prefixes they share")));
        }
        let total: u64 = self.requests.iter().map(|r| u64::from(r.input_tokens)).sum();
        let mean = total / self.requests.len().max(1) as u64;
        let size = (mean / BLOCKS_PER_PROMPT).clamp(16, 512).next_power_of_two();
        if total / size > MAX_BLOCKS as u64 {
            return Err(Invalid(format!("--assume-reuse would make over {MAX_BLOCKS} blocks")));
        }
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let (mut seen, mut repeated, mut next_id) = (0, 0, 0);
        for at in 0..self.requests.len() {
            let input = u64::from(self.requests[at].input_tokens);
            seen += input;
            // What earlier prompts could not repeat is made up for by later ones.
            let owed = ((share * seen as f64) as u64).saturating_sub(repeated);
            let wanted = (owed.min(input.saturating_sub(1)) / size) as usize;
            let draws = (0..DRAWS.min(at)).map(|_| rng.random_range(at.saturating_sub(RECENT)..at));
            let starts = draws.map(|earlier| &self.requests[earlier].blocks);
            let start = starts.map(|ids| &ids[..wanted.min(ids.len())]).max_by_key(|ids| ids.len());
            let mut blocks = start.unwrap_or_default().to_vec();
            repeated += blocks.len() as u64 * size;
            blocks.resize_with((input / size) as usize, || {
                next_id += 1;
                BlockId::new(next_id - 1)
            });
            self.requests[at].blocks = blocks;
        }
        let trace = Self::new(self.requests, Some(size as u32), self.timed);
        Ok((trace, repeated as f64 / total.max(1) as f64))
    }

    /// The same requests, with none sharing a prefix with another.
    pub fn without_prefixes(mut self) -> Self {
        self.requests.iter_mut().for_each(|request| request.blocks = Vec::new());
        Self::new(self.requests, None, self.timed)
    }
}
