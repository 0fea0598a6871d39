//! Cuts a step's attention into the work of thread blocks and warps.

use bytemuck::{Pod, Zeroable};
use terrace_scheduler::Batch;

use crate::packet::{Packet, Section};
use crate::shares::{Decode, ShareSections, Sharing};
use crate::splits::Splitting;
use crate::staged_keys::Staging;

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
    Few(Section),
    /// For each of [`Tiling::windows`].
    Many(Vec<ShareSections>),
}

/// The work of one [`Tiling`].
#[derive(Clone, Debug)]
pub(crate) struct TileSections {
    pub(crate) decodes: Decodes,
    /// The longest first.
    pub(crate) prefills: Section,
    /// How many of those each launch takes, in a layer without a window.
    pub(crate) launches: Vec<usize>,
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
            if let Some(staging) = staging.filter(|_| chunk.len > 1) {
                staged.extend(staging.tiles_of(chunk, token));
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
        let decode = |&(position, Tile { token, .. }): &(usize, Tile)| Decode { position, token };
        let sequences = Vec::from_iter(decodes.iter().map(decode));
        let widest = self.windows.iter().copied().max().unwrap_or(0);
        let decodes = match self.sharing.filter(|it| it.pays(&sequences, padded_decodes, widest)) {
            None => {
                decodes.resize(padded_decodes, (0, Tile::zeroed()));
                Decodes::Few(packet.push(&tiles(&decodes)))
            }
            Some(sharing) => {
                let push = |&window| sharing.pack(packet, &sequences, padded_decodes, window);
                Decodes::Many(self.windows.iter().map(push).collect())
            }
        };
        let keys = |&(position, tile): &(usize, Tile)| {
            position + (tile.rows as usize).div_ceil(self.group)
        };
        TileSections {
            decodes,
            prefills: packet.push(&tiles(&prefills)),
            launches: self.splitting.launches(&Vec::from_iter(prefills.iter().map(keys))),
            staged: packet.push(&staged),
        }
    }
}
