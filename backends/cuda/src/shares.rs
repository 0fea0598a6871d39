//! Cuts the keys of a step's decodes into the equal shares of `decode_batch.cu`, where that is faster
//! than a tile for each sequence.
//!
//! Times are counted in the keys that a share reads meanwhile. They were fitted on an H200, to heads of
//! 128 and 256 in both kinds of cache.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use terrace_model::KvDtype;

use crate::packet::{Packet, Section};
use crate::splits::Splitting;

/// The keys that a warp takes at once.
const UNIT: usize = 16;
/// The fewest of those in a share. With fewer, joining the results would take longer than reading.
const LEAST_UNITS: usize = 8;
/// From this many sequences, shares are as fast as tiles at any length.
const MANY_SEQUENCES: usize = 8;
/// Joining a segment takes the time of a key for each so many dimensions of a head.
const JOINED_DIMENSIONS: usize = 20;
/// How many times as long tiles take as shares when both fill the GPU, in FP8 and in 16 bits.
const TILE_SLOWDOWNS: [f64; 2] = [2.0, 1.1];
/// A tile has this many warps, where a share has one for each key head.
const TILE_WARPS: usize = 4;

/// `Segment` in `decode_batch.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Segment {
    token: u32,
    first: u32,
    end: u32,
    part: u32,
    parts: u32,
    slot: u32,
}

/// A chunk of one token.
#[derive(Clone, Copy)]
pub(crate) struct Decode {
    pub(crate) position: usize,
    /// Its place in the step.
    pub(crate) token: i32,
}

/// The shares for layers with one window.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ShareSections {
    pub(crate) segments: Section,
    /// The first segment of each share, and then their count.
    pub(crate) starts: Section,
}

/// The two ways to decode with one shape of attention.
#[derive(Clone, Copy)]
pub(crate) struct Sharing {
    /// As many as fill the GPU.
    pub(crate) shares: usize,
    pub(crate) head_dim: usize,
    pub(crate) dtype: KvDtype,
    pub(crate) tiles: Splitting,
}

impl Sharing {
    /// Whether shares are faster than the tiles of `padded` sequences, which all split their keys alike.
    pub(crate) fn pays(self, decodes: &[Decode], padded: usize, window: usize) -> bool {
        if decodes.is_empty() {
            return false;
        } else if padded >= self.shares.div_ceil(8).clamp(2, MANY_SEQUENCES) {
            return true;
        }
        let (all, longest) = total_and_longest(decodes, window);
        let in_tiles =
            (UNIT * longest / self.tiles.splits(padded) / TILE_WARPS).max(UNIT * all / self.shares);
        let quota = self.quota(decodes, window);
        let in_shares = UNIT * quota + longest.div_ceil(quota) * self.head_dim / JOINED_DIMENSIONS;
        (in_shares as f64)
            < in_tiles as f64 * TILE_SLOWDOWNS[usize::from(self.dtype != KvDtype::Fp8)]
    }

    /// Pushes the shares, in the room that `padded` sequences may need.
    pub(crate) fn pack(
        self,
        packet: &mut Packet,
        decodes: &[Decode],
        padded: usize,
        window: usize,
    ) -> ShareSections {
        let (mut segments, starts) = self.share_out(decodes, window);
        segments.resize(padded + self.shares, Segment::zeroed());
        ShareSections { segments: packet.push(&segments), starts: packet.push(&starts) }
    }

    /// The units in a share. One warp joins a sequence's segments, which should not take longer than
    /// reading one of them; so some shares may stay empty.
    fn quota(self, decodes: &[Decode], window: usize) -> usize {
        let (all, longest) = total_and_longest(decodes, window);
        let balanced = (longest * self.head_dim / (JOINED_DIMENSIONS * UNIT)).isqrt();
        all.div_ceil(self.shares).max(balanced).max(LEAST_UNITS)
    }

    /// The segments, and where each share starts. Each cut adds a segment, and at most two slots.
    fn share_out(self, decodes: &[Decode], window: usize) -> (Vec<Segment>, Vec<u32>) {
        let quota = self.quota(decodes, window);
        let (mut segments, mut starts, mut done, mut slot) = (Vec::new(), Vec::new(), 0, 0);
        for &Decode { position, token } in decodes {
            let mut left = units(position, window);
            let parts = (done % quota + left.len()).div_ceil(quota) as u32;
            for part in 0..parts {
                if done % quota == 0 {
                    starts.push(segments.len() as u32);
                }
                let len = left.len().min(quota - done % quota);
                let [first, end] = [left.start, left.start + len]
                    .map(|unit| (unit * UNIT).min(position + 1) as u32);
                segments.push(Segment { token: token as u32, first, end, part, parts, slot });
                (left.start, done) = (left.start + len, done + len);
            }
            slot += if parts > 1 { parts } else { 0 };
        }
        starts.resize(self.shares + 1, segments.len() as u32);
        (segments, starts)
    }
}

/// Those that hold the keys which a token at this position sees.
fn units(position: usize, window: usize) -> Range<usize> {
    (position + 1).saturating_sub(window) / UNIT..position / UNIT + 1
}

/// In units.
fn total_and_longest(decodes: &[Decode], window: usize) -> (usize, usize) {
    let lengths = decodes.iter().map(|decode| units(decode.position, window).len());
    (lengths.clone().sum(), lengths.max().unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    /// Llama-3.1-8B on Hopper.
    fn llama(dtype: KvDtype) -> Sharing {
        let tiles = Splitting { resident: 264, kv_heads: 8 };
        Sharing { shares: 132 / dtype.bytes(), head_dim: 128, dtype, tiles }
    }

    #[test]
    fn long_or_unequal_sequences_take_shares() {
        let pays = |dtype, window, lengths: &[usize]| {
            let decodes =
                Vec::from_iter(lengths.iter().map(|&position| Decode { position, token: 0 }));
            llama(dtype).pays(&decodes, lengths.len(), window)
        };
        for dtype in [KvDtype::Fp8, KvDtype::Auto] {
            assert!(!pays(dtype, usize::MAX, &[]));
            assert!(!pays(dtype, usize::MAX, &[32_000]));
            assert!(!pays(dtype, usize::MAX, &[2000; 4]));
            assert!(!pays(dtype, 128, &[120_000; 4]));
            assert!(pays(dtype, usize::MAX, &[120_000; 4]));
            assert!(pays(dtype, usize::MAX, &[60_000, 500, 500, 500]));
            assert!(pays(dtype, usize::MAX, &[500; 8]));
        }
        assert!(pays(KvDtype::Fp8, usize::MAX, &[120_000]));
        assert!(!pays(KvDtype::Auto, usize::MAX, &[120_000]));
    }

    #[test]
    fn shares_are_equal_and_cover_each_key_once() {
        let mut rng = StdRng::seed_from_u64(0);
        for _ in 0..300 {
            let (shares, longest) = (rng.random_range(1..200), 1 << rng.random_range(1..15));
            let window = [usize::MAX, 1, 128, 150][rng.random_range(0..4)];
            let decodes: Vec<_> = (0..rng.random_range(1..100))
                .map(|token| Decode { position: rng.random_range(0..longest), token })
                .collect();
            let sharing = Sharing { shares, ..llama(KvDtype::Fp8) };
            let (segments, starts) = sharing.share_out(&decodes, window);
            assert!(segments.len() <= decodes.len() + shares);

            let sequences: Vec<_> = segments.chunk_by(|a, b| a.token == b.token).collect();
            assert_eq!(sequences.len(), decodes.len());
            let mut slots = 0;
            for (own, &Decode { position, .. }) in sequences.into_iter().zip(&decodes) {
                let mut next = ((position + 1).saturating_sub(window) / UNIT * UNIT) as u32;
                for (segment, part) in own.iter().zip(0..) {
                    let expected = (next, part, own.len() as u32, slots);
                    assert_eq!(
                        (segment.first, segment.part, segment.parts, segment.slot),
                        expected
                    );
                    assert!(segment.end > segment.first);
                    next = segment.end;
                }
                assert_eq!(next as usize, position + 1);
                slots += if own.len() > 1 { own.len() as u32 } else { 0 };
            }
            assert!(slots as usize <= 2 * shares);

            let units = |it: &Segment| (it.end - it.first).div_ceil(UNIT as u32) as usize;
            let all: usize = segments.iter().map(units).sum();
            // With heads of 128, joining a segment takes as long as reading 0.4 units.
            let own_units = |own: &[Segment]| own.iter().map(units).sum::<usize>();
            let most = segments.chunk_by(|a, b| a.token == b.token).map(own_units).max().unwrap();
            let balanced = (2 * most / 5).isqrt();
            assert_eq!((starts[0], starts[shares] as usize), (0, segments.len()));
            for bounds in starts.windows(2) {
                let own = own_units(&segments[bounds[0] as usize..bounds[1] as usize]);
                assert!(own <= all.div_ceil(shares).max(LEAST_UNITS).max(balanced));
            }
        }
    }
}
