//! Lays out everything that a step's kernels read about its batch, for one copy to the device.
//!
//! In a step that only decodes, each section that the layers read starts at a place that depends
//! only on the padded batch size. That is what lets a recorded graph be replayed.

use bytemuck::{Pod, Zeroable};
use terrace_kvcache::CacheGroups;
use terrace_scheduler::{Batch, Chunk, Input, RequestId};

use crate::memory::Address;
use crate::packet::{Packet, Section};
use crate::state_step::{StateChunks, StateSections};
use crate::tiles::{Decodes, TileSections, Tiling};

/// `Token` in `common.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Token {
    id: i32,
    position: i32,
    tables: [i32; 2],
}

/// The batch size that a graph for this many decoding requests has. Few sizes mean few graphs.
pub(crate) fn padded(requests: usize) -> usize {
    match requests {
        ..=8 => requests.next_power_of_two(),
        9..=64 => requests.next_multiple_of(8),
        65..=1024 => requests.next_multiple_of(32),
        _ => requests.next_multiple_of(128),
    }
}

/// The sections that the layers read.
#[derive(Clone, Debug)]
pub(crate) struct BatchSections {
    /// Whether every chunk has one token, so that the step is padded for a graph.
    pub(crate) only_decodes: bool,
    pub(crate) tokens: Section,
    pub(crate) tiles: Vec<TileSections>,
    pub(crate) states: StateSections,
    /// The block ids of all groups.
    pub(crate) tables: Section,
}

/// A step's layout, and where its packet is on the device.
pub(crate) struct DeviceBatch {
    pub(crate) layout: BatchSections,
    pub(crate) base: Address,
}

/// What the launches of a step that only decodes depend on, and the places of its sections.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct GraphKey {
    rows: usize,
    /// For each shape of attention, whether its keys are cut into shares.
    has_shares: Vec<bool>,
}

impl BatchSections {
    pub(crate) fn graph_key(&self) -> GraphKey {
        let has_shares = self.tiles.iter().map(|it| matches!(it.decodes, Decodes::Shares(_)));
        GraphKey { rows: self.tokens.len, has_shares: has_shares.collect() }
    }

    /// `sampled` finds a request among the results of the step before.
    pub(crate) fn pack<'a>(
        packet: &mut Packet,
        batch: &Batch,
        groups: CacheGroups,
        tilings: impl Iterator<Item = Tiling<'a>>,
        sampled: impl Fn(RequestId) -> usize,
    ) -> Self {
        let (mut tokens, mut tables, mut states) = (Vec::new(), Vec::new(), StateChunks::default());
        for chunk in &batch.chunks {
            if groups.state_blocks > 0 {
                states.add(chunk, tokens.len(), &mut tables);
            }
            let tables = list_rows(chunk, groups, &mut tables);
            let at = |(id, position): (i32, usize)| Token { id, position: position as i32, tables };
            match &chunk.input {
                Input::Tokens(ids) => {
                    tokens.extend(ids.iter().map(|&id| id as i32).zip(chunk.start..).map(at))
                }
                Input::Sampled => tokens.push(at((!(sampled(chunk.request) as i32), chunk.start))),
                Input::Opaque => unreachable!("the batch was checked"),
            }
        }
        let mut decodes = batch.chunks.iter().filter(|chunk| chunk.len == 1).count();
        let only_decodes = decodes == batch.chunks.len();
        if only_decodes {
            decodes = padded(decodes);
            tokens.resize(decodes, Token { position: -1, ..Token::zeroed() });
        }
        Self {
            only_decodes,
            tokens: packet.push(&tokens),
            tiles: tilings.map(|tiling| tiling.pack(packet, batch, decodes)).collect(),
            states: states.pack(packet, if groups.state_blocks > 0 { decodes } else { 0 }),
            tables: packet.push(&tables),
        }
    }
}

/// Appends the blocks of a chunk's rows, and returns where those of row 0 start in the Full and the
/// Window group. The latter may be gone, and no kernel looks for them then.
fn list_rows(chunk: &Chunk, groups: CacheGroups, tables: &mut Vec<u32>) -> [i32; 2] {
    let (own, full) = (&chunk.block_tables, tables.len());
    tables.extend(own.full.iter().chain(&own.window).map(|block| block.0));
    let gone = own.window_start * groups.window_width;
    [full as i32, (full + own.full.len()) as i32 - gone as i32]
}
