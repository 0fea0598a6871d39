//! Cuts a step's attention into the work of thread blocks and warps.

use bytemuck::{Pod, Zeroable};
use terrace_scheduler::{Batch, Chunk};

use crate::packet::{Packet, Section};

/// The keys that a warp of `decode_batch.cu` takes at once.
const UNIT: usize = 16;
/// The fewest of those in a share. With fewer, joining the results would take longer than reading.
const LEAST_UNITS: usize = 8;

/// Staging the keys of a step's prefills pays once each is read by this many rows of queries, on average.
const LEAST_STAGED_READS: usize = 1536;

/// `Tile` in `attention.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Tile {
    token: i32,
    first_row: i32,
    rows: i32,
    staged: i32,
}

/// `StagedTile` in `staged_keys.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct StagedTile {
    token: i32,
    first: i32,
    end: i32,
}

/// The room for `staged_keys.cu`.
#[derive(Clone, Copy)]
pub(crate) struct Staging {
    /// In a tile.
    pub(crate) keys: usize,
    pub(crate) tiles: usize,
}

impl Staging {
    /// Whether the keys of these prefills fit, and are read often enough.
    fn pays<'a>(self, prefills: impl Iterator<Item = &'a Chunk>, group: usize) -> bool {
        let (mut tiles, mut reads) = (0, 0);
        for chunk in prefills {
            tiles += (chunk.start + chunk.len).div_ceil(self.keys);
            reads += chunk.len * group * (chunk.start + chunk.len / 2);
        }
        tiles <= self.tiles && reads >= LEAST_STAGED_READS * tiles * self.keys
    }
}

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

/// How the attention kernels of one shape cut a step.
#[derive(Clone, Copy)]
pub(crate) struct Tiling<'a> {
    /// The query heads for each key head.
    pub(crate) group: usize,
    /// The most rows in a tile.
    pub(crate) rows: usize,
    /// From this many chunks of one token, their keys are cut into `shares`.
    pub(crate) least_batch: usize,
    pub(crate) shares: usize,
    /// Those of the shape's layers, each once.
    pub(crate) windows: &'a [usize],
    pub(crate) staging: Option<Staging>,
}

/// The shares for layers with one window.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ShareSections {
    pub(crate) segments: Section,
    /// The first segment of each share, and then their count.
    pub(crate) starts: Section,
}

/// The work on the chunks of one token.
#[derive(Clone, Debug)]
pub(crate) enum Decodes {
    /// A tile for each.
    Few(Section),
    /// For each of [`Tiling::windows`].
    Many(Vec<ShareSections>),
}

/// The work of one [`Tiling`].
#[derive(Clone, Debug)]
pub(crate) struct TileSections {
    pub(crate) decodes: Decodes,
    pub(crate) prefills: Section,
    /// Empty if their keys are read from the cache.
    pub(crate) staged: Section,
}

impl Tiling<'_> {
    /// Pushes a batch's work. That on chunks of one token takes the room of `padded_decodes` of them.
    pub(crate) fn pack(
        self,
        packet: &mut Packet,
        batch: &Batch,
        padded_decodes: usize,
    ) -> TileSections {
        let (mut decodes, mut prefills, mut token) = (Vec::new(), Vec::new(), 0);
        let longer = batch.chunks.iter().filter(|chunk| chunk.len > 1);
        let (staging, mut staged) =
            (self.staging.filter(|it| it.pays(longer, self.group)), Vec::new());
        for chunk in &batch.chunks {
            let (rows, first_staged) = (chunk.len * self.group, staged.len() as i32);
            if let Some(Staging { keys, .. }) = staging.filter(|_| chunk.len > 1) {
                let end = (chunk.start + chunk.len) as i32;
                staged.extend((0..end).step_by(keys).map(|first| StagedTile { token, first, end }));
            }
            let tile = |first: usize| {
                let (first_row, rows) = (first as i32, self.rows.min(rows - first) as i32);
                (
                    chunk.start + first / self.group,
                    Tile { token, first_row, rows, staged: first_staged },
                )
            };
            if chunk.len == 1 { &mut decodes } else { &mut prefills }
                .extend((0..rows).step_by(self.rows).map(tile));
            token += chunk.len as i32;
        }
        // Later positions see more keys. They go first, so that the short tiles fill the gaps.
        prefills.sort_by_key(|&(position, _)| std::cmp::Reverse(position));
        let tiles = |tiles: &[(usize, Tile)]| Vec::from_iter(tiles.iter().map(|&(_, tile)| tile));
        let decodes = if padded_decodes < self.least_batch {
            decodes.resize(padded_decodes, (0, Tile::zeroed()));
            Decodes::Few(packet.push(&tiles(&decodes)))
        } else {
            let push = |&window: &usize| {
                let (mut segments, starts) = share_out(&decodes, window, self.shares);
                segments.resize(padded_decodes + self.shares, Segment::zeroed());
                ShareSections { segments: packet.push(&segments), starts: packet.push(&starts) }
            };
            Decodes::Many(self.windows.iter().map(push).collect())
        };
        TileSections {
            decodes,
            prefills: packet.push(&tiles(&prefills)),
            staged: packet.push(&staged),
        }
    }
}

/// Cuts the keys that tokens at these positions see into equal shares. Each cut adds a segment, and
/// at most two slots.
fn share_out(decodes: &[(usize, Tile)], window: usize, shares: usize) -> (Vec<Segment>, Vec<u32>) {
    let units = |position: usize| (position + 1).saturating_sub(window) / UNIT..position / UNIT + 1;
    let all: usize = decodes.iter().map(|&(position, _)| units(position).len()).sum();
    let quota = all.div_ceil(shares).max(LEAST_UNITS);
    let (mut segments, mut starts, mut done, mut slot) = (Vec::new(), Vec::new(), 0, 0);
    for &(position, tile) in decodes {
        let mut left = units(position);
        let parts = (done % quota + left.len()).div_ceil(quota) as u32;
        for part in 0..parts {
            if done % quota == 0 {
                starts.push(segments.len() as u32);
            }
            let len = left.len().min(quota - done % quota);
            let [first, end] =
                [left.start, left.start + len].map(|unit| (unit * UNIT).min(position + 1) as u32);
            segments.push(Segment { token: tile.token as u32, first, end, part, parts, slot });
            (left.start, done) = (left.start + len, done + len);
        }
        slot += if parts > 1 { parts } else { 0 };
    }
    starts.resize(shares + 1, segments.len() as u32);
    (segments, starts)
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn keys_are_staged_if_they_fit_and_many_queries_read_them() {
        let pays = |chunks: &[(usize, usize)]| {
            let chunk = |&(start, len)| Chunk::of_tokens(start, vec![0; len], Default::default());
            let chunks: Vec<_> = chunks.iter().map(chunk).collect();
            Staging { keys: 128, tiles: 100 }.pays(chunks.iter(), 4)
        };
        assert!(pays(&[(0, 2048)]));
        assert!(pays(&[(12_288, 512)]));
        assert!(!pays(&[(12_288, 513)]), "one key too many");
        assert!(!pays(&[(0, 128); 16]), "short prompts");
        assert!(!pays(&[(10_000, 8)]), "a returning conversation");
    }

    #[test]
    fn shares_are_equal_and_cover_each_key_once() {
        let mut rng = StdRng::seed_from_u64(0);
        for _ in 0..300 {
            let (shares, longest) = (rng.random_range(1..200), 1 << rng.random_range(1..15));
            let window = [usize::MAX, 1, 128, 150][rng.random_range(0..4)];
            let decodes: Vec<_> = (0..rng.random_range(1..100))
                .map(|token| (rng.random_range(0..longest), Tile { token, ..Tile::zeroed() }))
                .collect();
            let (segments, starts) = share_out(&decodes, window, shares);
            assert!(segments.len() <= decodes.len() + shares);

            let sequences: Vec<_> = segments.chunk_by(|a, b| a.token == b.token).collect();
            assert_eq!(sequences.len(), decodes.len());
            let mut slots = 0;
            for (own, &(position, _)) in sequences.into_iter().zip(&decodes) {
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
            assert_eq!((starts[0], starts[shares] as usize), (0, segments.len()));
            for bounds in starts.windows(2) {
                let own: usize =
                    segments[bounds[0] as usize..bounds[1] as usize].iter().map(units).sum();
                assert!(own <= all.div_ceil(shares).max(LEAST_UNITS));
            }
        }
    }
}
