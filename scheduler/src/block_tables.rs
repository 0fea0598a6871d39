//! The blocks of one request in each [cache group](terrace_kvcache::CacheGroups).

use std::sync::Arc;

use terrace_kvcache::{BlockId, CacheGroups};

/// Where a request's keys, values and state are. A row is `block_size` positions.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BlockTables {
    /// The Full group's block of each row.
    pub full: Vec<BlockId>,
    /// The Window group's blocks of each row from `window_start` on, `window_width` to a row.
    pub window: Vec<BlockId>,
    /// The rows before this one have left the window, and their blocks are gone.
    pub window_start: usize,
    /// The State group's blocks, which every chunk leaves its last state in.
    pub state: Vec<BlockId>,
}

impl BlockTables {
    /// Tables for `rows` that take the next blocks of `free`, for a caller without a scheduler.
    pub fn take(groups: CacheGroups, rows: usize, free: &mut impl Iterator<Item = u32>) -> Self {
        let mut take = |count| free.by_ref().take(count).map(BlockId).collect();
        Self {
            full: take(usize::from(groups.full) * rows),
            window: take(groups.window_width * rows),
            window_start: 0,
            state: take(groups.state_blocks),
        }
    }

    /// The first row that some group has no block for.
    pub fn rows(&self, groups: CacheGroups) -> usize {
        let full = if groups.full { self.full.len() } else { usize::MAX };
        match groups.window_width {
            0 => full,
            width => full.min(self.window_start + self.window.len() / width),
        }
    }

    /// The block of a row in one column of the Window group.
    pub fn window_block(&self, groups: CacheGroups, row: usize, column: usize) -> BlockId {
        self.window[(row - self.window_start) * groups.window_width + column]
    }
}

/// Asks a step to save the state of every linear layer on its way, as well as at its end.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StateCheckpoint {
    /// The state is the one after this many tokens. It is past the chunk's start, and at most its end.
    pub position: usize,
    /// The blocks to write, which are laid out like [`BlockTables::state`].
    pub blocks: Arc<[BlockId]>,
}
