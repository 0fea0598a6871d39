//! Whose memory each block of the remote tier is.

use std::ops::Range;

use crate::pool::BlockPool;
use crate::{BlockId, Place};

/// Blocks of the remote pool that stand for those of one lender, from its block `first` on.
#[derive(Debug)]
struct Run {
    ids: Range<u32>,
    lender: Place,
    first: u32,
}

/// The runs that make up the remote pool, in order. A lender's block is in at most one.
#[derive(Debug, Default)]
pub(crate) struct Lenders(Vec<Run>);

impl Lenders {
    /// Gives `pool` the empty blocks of a lender, in place of any that it lent before.
    pub(crate) fn lend(&mut self, pool: &mut BlockPool, lender: Place, blocks: u32) {
        let mut first = 0;
        for Run { ids, .. } in self.0.iter().filter(|run| run.lender == lender) {
            let kept = blocks.saturating_sub(first).min(ids.len() as u32);
            pool.withdraw(ids.clone().map(BlockId));
            pool.restore((ids.start..ids.start + kept).rev().map(BlockId));
            first += ids.len() as u32;
        }
        if blocks > first {
            self.0.push(Run { ids: pool.extend(blocks - first), lender, first });
        }
    }

    /// The place of a block of the pool, and its id there.
    pub(crate) fn locate(&self, id: BlockId) -> (Place, BlockId) {
        let run = &self.0[self.0.partition_point(|run| run.ids.end <= id.0)];
        (run.lender, BlockId(id.0 - run.ids.start + run.first))
    }
}
