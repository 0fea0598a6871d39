//! What the gated delta net reads about a step's chunks.

use bytemuck::{Pod, Zeroable};
use terrace_kvcache::BlockId;
use terrace_scheduler::Chunk;

use crate::packet::{Packet, Section};

/// `TILE_TOKENS` in `delta_prefill.cu`.
pub(crate) const TILE_TOKENS: usize = 16;

/// `Sequence` in `delta_state.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Sequence {
    token: i32,
    len: i32,
    initial: i32,
    state: i32,
    checkpoint: i32,
    checkpoint_len: i32,
}

/// `DeltaTile` in `delta_prefill.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Tile {
    sequence: i32,
    first: i32,
    len: i32,
}

/// The chunks so far.
#[derive(Default)]
pub(crate) struct StateChunks {
    decodes: Vec<Sequence>,
    prefills: Vec<Sequence>,
    first_tiles: Vec<i32>,
    tiles: Vec<Tile>,
}

/// Where those are in a packet.
#[derive(Clone, Copy, Debug)]
pub(crate) struct StateSections {
    pub(crate) decodes: Section,
    pub(crate) prefills: Section,
    /// Where the tiles of each prefill start.
    pub(crate) first_tiles: Section,
    pub(crate) tiles: Section,
}

impl StateChunks {
    /// Adds a chunk that starts at the step's row `token`, and appends its states' blocks to `tables`.
    pub(crate) fn add(&mut self, chunk: &Chunk, token: usize, tables: &mut Vec<u32>) {
        let mut list = |blocks: &[BlockId]| {
            tables.extend(blocks.iter().map(|block| block.0));
            (tables.len() - blocks.len()) as i32
        };
        let (state, checkpoint) = (list(&chunk.block_tables.state), chunk.checkpoint.as_ref());
        let before = checkpoint.map_or(chunk.len, |checkpoint| checkpoint.position - chunk.start);
        let sequence = Sequence {
            token: token as i32,
            len: chunk.len as i32,
            initial: match &chunk.initial_state {
                Some(blocks) => list(blocks),
                None if chunk.start == 0 => -1,
                None => state,
            },
            state,
            checkpoint: checkpoint.map_or(-1, |checkpoint| list(&checkpoint.blocks)),
            checkpoint_len: before as i32,
        };
        if chunk.len == 1 {
            return self.decodes.push(sequence);
        }
        self.first_tiles.push(self.tiles.len() as i32);
        for part in [0..before, before..chunk.len] {
            self.tiles.extend(part.clone().step_by(TILE_TOKENS).map(|first| Tile {
                sequence: self.prefills.len() as i32,
                first: first as i32,
                len: TILE_TOKENS.min(part.end - first) as i32,
            }));
        }
        self.prefills.push(sequence);
    }

    /// Pushes them, with empty chunks up to `decodes` of one token.
    pub(crate) fn pack(mut self, packet: &mut Packet, decodes: usize) -> StateSections {
        self.decodes.resize(decodes, Sequence::zeroed());
        StateSections {
            decodes: packet.push(&self.decodes),
            prefills: packet.push(&self.prefills),
            first_tiles: packet.push(&self.first_tiles),
            tiles: packet.push(&self.tiles),
        }
    }
}
