//! Shares out the keys of tiles between thread blocks, where the tiles alone would leave the GPU idle.
//!
//! The tiles of a launch all split alike. So those with far more keys than the rest, such as a
//! returning conversation's beside new prompts, get launches of their own.

/// The most thread blocks that share one sequence's keys.
const MAX_SPLITS: usize = 32;
/// What a further launch and its merge cost, in the keys that a thread block reads meanwhile.
const LAUNCH_KEYS: usize = 1500;

/// How the thread blocks of one kernel take tiles. Each takes one key head of one.
#[derive(Clone, Copy)]
pub(crate) struct Splitting {
    /// The blocks that fill the GPU.
    pub(crate) resident: usize,
    pub(crate) kv_heads: usize,
}

impl Splitting {
    /// The blocks that share the keys of each, in a launch of this many tiles.
    pub(crate) fn splits(self, tiles: usize) -> usize {
        (self.resident / (tiles * self.kv_heads)).clamp(1, MAX_SPLITS)
    }

    /// How many tiles each launch takes. `keys` are those of each tile, in falling order.
    pub(crate) fn launches(self, keys: &[usize]) -> Vec<usize> {
        // Only the last launch may have too many to split, and only the longest are worth a look.
        let most_split = self.resident / (2 * self.kv_heads);
        let starts = keys.len().min(4 * most_split + 1);
        // The least time from each tile on, and the size of its first launch.
        let mut best = vec![(0, 0); starts];
        for first in (0..starts).rev() {
            let rest = &keys[first..];
            let apart = (1..=most_split.min(starts - first - 1))
                .map(|size| (self.time(&rest[..size]) + LAUNCH_KEYS + best[first + size].0, size));
            best[first] = apart.fold((self.time(rest), rest.len()), Ord::min);
        }
        let (mut sizes, mut first) = (Vec::new(), 0);
        while first < keys.len() {
            sizes.push(best[first].1);
            first += best[first].1;
        }
        sizes
    }

    /// About the keys that the busiest block of a launch reads.
    fn time(self, keys: &[usize]) -> usize {
        if let splits @ 2.. = self.splits(keys.len()) {
            return keys[0] / splits;
        }
        // Some block takes one more job than there were rounds, none shorter than the next round's first.
        let rounds = (0..(keys.len() * self.kv_heads).div_ceil(self.resident))
            .map(|round| (round + 1) * keys[round * self.resident / self.kv_heads]);
        rounds.fold(keys.iter().sum::<usize>() * self.kv_heads / self.resident, usize::max)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Those of Llama-3.1-8B on Hopper, for chunks given by their start and their number of tiles.
    fn launches(chunks: &[(usize, usize)]) -> Vec<usize> {
        let of_chunk =
            |&(start, tiles): &(usize, usize)| (1..=tiles).map(move |tile| start + 32 * tile);
        let mut keys: Vec<_> = chunks.iter().flat_map(of_chunk).collect();
        keys.sort_by(|a, b| b.cmp(a));
        Splitting { resident: 132, kv_heads: 8 }.launches(&keys)
    }

    #[test]
    fn tiles_of_like_length_share_a_launch() {
        assert_eq!(launches(&[]), [0; 0]);
        assert_eq!(launches(&[(100_000, 1)]), [1]);
        assert_eq!(launches(&[(100_000, 16)]), [16]);
        assert_eq!(launches(&[(0, 256)]), [256]);
        assert_eq!(launches(&[(10_000, 64)]), [64]);
        assert_eq!(launches(&[(0, 64); 4]), [256]);
    }

    #[test]
    fn a_long_context_is_launched_apart_from_short_ones() {
        assert_eq!(launches(&[(100_000, 2), (0, 32)]), [2, 32]);
        assert_eq!(launches(&[(100_000, 1), (20_000, 2), (500, 13)]), [1, 2, 13]);
    }

    #[test]
    fn tiles_that_would_leave_a_round_nearly_empty_are_split() {
        assert_eq!(launches(&[(100_000, 17)]), [1, 16]);
    }
}
