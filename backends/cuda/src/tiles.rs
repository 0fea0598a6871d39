//! Cuts a step's attention into the work of thread blocks and warps.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use bytemuck::{Pod, Zeroable};
use terrace_scheduler::{Batch, Chunk};

use crate::packet::{Packet, Section};
use crate::shares::{Decode, ShareSections, Sharing};
use crate::splits::Splitting;
use crate::staged_keys::{StagedTile, Staging};

/// `Tile` in `attention.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Tile {
    token: i32,
    first_row: i32,
    rows: i32,
    staged: i32,
}

/// How the attention kernels of one shape cut a step.
#[derive(Clone, Copy)]
pub(crate) struct Tiling<'a> {
    /// The query heads for each key head.
    pub(crate) group: usize,
    /// The most rows in a tile.
    pub(crate) rows: usize,
    pub(crate) splitting: Splitting,
    pub(crate) sharing: Option<Sharing>,
    /// Those of the shape's layers, each once.
    pub(crate) windows: &'a [usize],
    pub(crate) staging: Option<Staging>,
}

/// The work on the chunks of one token.
#[derive(Clone, Debug)]
pub(crate) enum Decodes {
    /// A tile for each.
    Tiles(Section),
    /// For each of [`Tiling::windows`].
    Shares(Vec<ShareSections>),
}

/// The work of one [`Tiling`].
#[derive(Clone, Debug)]
pub(crate) struct TileSections {
    pub(crate) decodes: Decodes,
    /// The longest first.
    pub(crate) prefills: Section,
    /// How many of those each launch takes, in a layer without a window.
    pub(crate) launches: Vec<usize>,
    /// The keys of the last launch, unless it reads them from the cache.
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
        for chunk in &batch.chunks {
            match chunk.len {
                1 => decodes.push(Decode { position: chunk.start, token }),
                _ => prefills.push((chunk, token)),
            }
            token += chunk.len as i32;
        }
        let decodes = self.pack_decodes(packet, &decodes, padded_decodes);
        let (tiles, launches, staged) = self.cut_prefills(&prefills);
        TileSections {
            decodes,
            prefills: packet.push(&tiles),
            launches,
            staged: packet.push(&staged),
        }
    }

    fn pack_decodes(self, packet: &mut Packet, decodes: &[Decode], padded: usize) -> Decodes {
        let widest = self.windows.iter().copied().max().unwrap_or(0);
        if let Some(sharing) = self.sharing.filter(|it| it.pays(decodes, padded, widest)) {
            let push = |&window| sharing.pack(packet, decodes, padded, window);
            return Decodes::Shares(self.windows.iter().map(push).collect());
        }
        let mut tiles = Vec::from_iter(decodes.iter().flat_map(|it| self.tiles_of(it.token, 1)));
        tiles.resize(padded, Tile::zeroed());
        Decodes::Tiles(packet.push(&tiles))
    }

    /// The tiles of chunks that start at these tokens, their launches, and the keys to stage for the last.
    fn cut_prefills(self, chunks: &[(&Chunk, i32)]) -> (Vec<Tile>, Vec<usize>, Vec<StagedTile>) {
        // Each with the keys that it sees, and the index of its chunk.
        let mut tiles = Vec::new();
        for (index, &(chunk, token)) in chunks.iter().enumerate() {
            let keys = |tile: Tile| {
                chunk.start + ((tile.first_row + tile.rows) as usize).div_ceil(self.group)
            };
            tiles.extend(self.tiles_of(token, chunk.len).map(|tile| (keys(tile), index, tile)));
        }
        // The longest go first, so that the short ones fill the gaps.
        tiles.sort_by_key(|&(keys, ..)| Reverse(keys));
        let launches =
            self.splitting.launches(&Vec::from_iter(tiles.iter().map(|&(keys, ..)| keys)));

        let unsplit = launches.last().copied().filter(|&len| self.splitting.splits(len) == 1);
        let first = tiles.len() - unsplit.unwrap_or(0);
        let readers = BTreeSet::from_iter(tiles[first..].iter().map(|&(_, index, _)| index));
        let pays = |it: &Staging| it.pays(readers.iter().map(|&index| chunks[index].0), self.group);
        let (mut staged, mut starts) = (Vec::new(), vec![0; chunks.len()]);
        if let Some(staging) = self.staging.filter(pays) {
            for &index in &readers {
                starts[index] = staged.len() as i32;
                staged.extend(staging.tiles_of(chunks[index].0, chunks[index].1));
            }
        }
        let tiles = tiles.iter().map(|&(_, index, tile)| Tile { staged: starts[index], ..tile });
        (tiles.collect(), launches, staged)
    }

    /// Those of a chunk of `len` tokens, from this `token` of its step on.
    fn tiles_of(self, token: i32, len: usize) -> impl Iterator<Item = Tile> {
        let (all, most) = ((len * self.group) as i32, self.rows as i32);
        let tile =
            move |first_row| Tile { token, first_row, rows: most.min(all - first_row), staged: 0 };
        (0..all).step_by(self.rows).map(tile)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_returning_conversation_does_not_keep_a_new_prompt_from_being_staged() {
        let tiling = Tiling {
            group: 4,
            rows: 128,
            splitting: Splitting { resident: 132, kv_heads: 8 },
            sharing: None,
            windows: &[],
            staging: Some(Staging { keys: 128, tiles: 100 }),
        };
        let chunk = |start, len| Chunk::of_tokens(start, vec![0; len], Default::default());
        let chunks = [chunk(100_000, 8), chunk(0, 2000), chunk(128, 1000)];
        let (tiles, launches, staged) =
            tiling.cut_prefills(&[(&chunks[0], 0), (&chunks[1], 8), (&chunks[2], 2008)]);
        assert_eq!((launches, staged.len()), (vec![1, 63 + 32], 16 + 9));
        let starts = BTreeSet::from_iter(tiles[1..].iter().map(|tile| (tile.token, tile.staged)));
        assert_eq!(Vec::from_iter(starts), [(8, 0), (2008, 16)]);
    }
}
