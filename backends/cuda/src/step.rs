//! Lays out everything that a step's kernels read about its batch, for one copy to the device.
//!
//! In a step that only decodes, each section that the layers read starts at a place that depends
//! only on the padded batch size. That is what lets a recorded graph be replayed.

use bytemuck::{Pod, Zeroable};
use terrace_scheduler::{Batch, Input, RequestId};

use crate::memory::Address;

/// `Token` in `common.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Token {
    id: i32,
    position: i32,
    table: i32,
}

/// `Tile` in `attention.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Tile {
    token: i32,
    first_row: i32,
    rows: i32,
}

/// Arrays of plain data, one after the other.
#[derive(Default)]
pub(crate) struct Packet {
    pub(crate) words: Vec<u32>,
}

/// An array in a [`Packet`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Section {
    offset: usize,
    pub(crate) len: usize,
}

impl Packet {
    pub(crate) fn push<T: Pod>(&mut self, items: &[T]) -> Section {
        let offset = self.words.len();
        self.words.extend_from_slice(bytemuck::cast_slice(items));
        Section { offset, len: items.len() }
    }
}

impl Section {
    /// Where it lies once its packet is at `base`.
    pub(crate) fn address(self, base: Address) -> Address {
        base.at::<u32>(self.offset)
    }
}

/// The batch size that a graph for this many decoding requests has. Few sizes mean few graphs.
pub(crate) fn padded(requests: usize) -> usize {
    match requests {
        ..=8 => requests.next_power_of_two(),
        9..=64 => requests.next_multiple_of(8),
        _ => requests.next_multiple_of(32),
    }
}

/// The sections that the layers read.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BatchSections {
    pub(crate) tokens: Section,
    pub(crate) decodes: Section,
    pub(crate) prefills: Section,
    pub(crate) tables: Section,
}

impl BatchSections {
    /// `group` is the query heads for each key head, and `tile_rows` the most rows in a tile.
    /// `sampled` finds a request among the results of the step before.
    pub(crate) fn pack(
        packet: &mut Packet,
        batch: &Batch,
        group: usize,
        tile_rows: usize,
        sampled: impl Fn(RequestId) -> usize,
    ) -> Self {
        let (mut tokens, mut decodes, mut prefills) = (Vec::new(), Vec::new(), Vec::new());
        let mut tables = Vec::new();
        for chunk in &batch.chunks {
            let (token, table, rows) =
                (tokens.len() as i32, tables.len() as i32, chunk.len * group);
            let at = |(id, position): (i32, usize)| Token { id, position: position as i32, table };
            match &chunk.input {
                Input::Tokens(ids) => {
                    tokens.extend(ids.iter().map(|&id| id as i32).zip(chunk.start..).map(at))
                }
                Input::Sampled => tokens.push(at((!(sampled(chunk.request) as i32), chunk.start))),
                Input::Opaque => unreachable!("the batch was checked"),
            }
            tables.extend(chunk.block_tables.full.iter().map(|block| block.0));
            // Later rows see more keys. They go first, so that the short tiles fill the gaps.
            let tiles = (0..rows).step_by(tile_rows).rev().map(|first| Tile {
                token,
                first_row: first as i32,
                rows: tile_rows.min(rows - first) as i32,
            });
            if chunk.len == 1 { &mut decodes } else { &mut prefills }.extend(tiles);
        }
        if prefills.is_empty() {
            let size = padded(tokens.len());
            tokens.resize(size, Token { id: 0, position: -1, table: 0 });
            decodes.resize(size, Tile::zeroed());
        }
        Self {
            tokens: packet.push(&tokens),
            decodes: packet.push(&decodes),
            prefills: packet.push(&prefills),
            tables: packet.push(&tables),
        }
    }
}
