//! Takes a recurrent state back to where a draft went wrong.
//!
//! Keys and values need nothing of the kind: those of a rejected token lie past the computed ones,
//! where they are never published and are soon overwritten. A state is one value for all tokens so
//! far. So a chunk with a draft only reads the request's state, and writes its last state and one
//! checkpoint to spare blocks. Afterwards the request keeps the latest of the three that has no
//! rejected token in it, and its next chunk computes the accepted tokens after that one again.

use std::ops::Range;
use std::sync::Arc;

use terrace_kvcache::BlockId;

use super::{DevicePool, RequestBlocks};
use crate::{Chunk, StateCheckpoint};

/// The states beside the request's own, while a step verifies its draft.
#[derive(Debug)]
pub(super) struct Trial {
    /// The state at the chunk's start.
    before: Vec<BlockId>,
    /// The state after the known tokens, or else the answer's next checkpoint.
    saved: Vec<BlockId>,
    is_checkpoint: bool,
}

impl Trial {
    pub(super) fn holdings(&self) -> [&[BlockId]; 2] {
        [&self.before, &self.saved]
    }
}

impl RequestBlocks {
    /// Has a chunk that is about to get a draft of up to `len` reserved positions keep the request's
    /// state intact. Returns how long the draft may be.
    pub(crate) fn begin_trial(
        &mut self,
        chunk: &mut Chunk,
        mut len: usize,
        pool: &mut DevicePool,
    ) -> usize {
        let (block_size, known_end) = (pool.limits.block_size, chunk.start + chunk.len);
        let has_checkpoints = self.answer_from.is_some() && !self.next_checkpoint.is_empty();
        // A checkpoint within the draft leaves only the chunk's start to go back to. If that could
        // happen twice in a row, the tokens to compute again would pile up.
        if has_checkpoints && chunk.len > 1 {
            len = len.min(block_size - 1 - known_end % block_size);
        }
        let is_free = chunk.checkpoint.is_none() && chunk.initial_state.is_none();
        let (count, mut state) = (pool.limits.groups.state_blocks, Vec::new());
        if len == 0 || !is_free || !pool.cache.grow(pool.rank, 2 * count, &mut state) {
            return 0;
        }
        let (saved, last_row) = (state.split_off(count), (known_end + len) / block_size);
        let is_checkpoint = has_checkpoints && last_row * block_size > known_end;
        let position = if is_checkpoint { last_row * block_size } else { known_end };
        let before = std::mem::replace(&mut Arc::make_mut(&mut self.tables).state, state);
        chunk.initial_state = Some(before[..].into());
        chunk.checkpoint = Some(StateCheckpoint { position, blocks: saved[..].into() });
        self.trial = Some(Box::new(Trial { before, saved, is_checkpoint }));
        len
    }

    /// Ends the step that computed the `known` positions and a draft, of which `accepted` positions
    /// are right. Returns the position up to which the request has been computed.
    pub(crate) fn end_trial(
        &mut self,
        known: Range<usize>,
        [drafted, accepted]: [usize; 2],
        pool: &mut DevicePool,
    ) -> usize {
        let Some(Trial { mut before, mut saved, is_checkpoint }) = self.trial.take().map(|it| *it)
        else {
            // A simulation takes the state after every token to be kept, and this checkpoint too.
            self.take_checkpoint(known.end..known.end + accepted, pool.limits);
            return known.end + accepted;
        };
        let end = if accepted == drafted {
            if is_checkpoint {
                std::mem::swap(&mut self.next_checkpoint, &mut saved);
                self.has_answer_state = true;
            }
            known.end + accepted
        } else {
            let (kept, end) =
                if is_checkpoint { (&mut before, known.start) } else { (&mut saved, known.end) };
            std::mem::swap(&mut Arc::make_mut(&mut self.tables).state, kept);
            end
        };
        [before, saved].iter().for_each(|blocks| pool.cache.release(pool.rank, blocks));
        end
    }
}
