//! Keeps the choices of one client request from taking the whole pool.
//!
//! Beside their common prompt, they hold at most half of it together. One of them may always run,
//! so all of them end.

use rustc_hash::FxHashMap;

use super::{Rank, Shared};
use crate::RequestId;
use crate::sequence::Sequence;

impl Rank {
    /// Preempts the youngest choices of each request that has outgrown its share. One that is in
    /// flight gets no further step, and is preempted when it has landed.
    pub(super) fn trim_siblings(&mut self, shared: &mut Shared) {
        let (mut held, mut index) = (FxHashMap::<RequestId, usize>::default(), 0);
        while let Some(seq) = self.running.get(index) {
            let Some(parent) = seq.parent else {
                index += 1;
                continue;
            };
            let own = self.own_blocks(seq, seq.blocks.count());
            let is_over = held.get(&parent).is_some_and(|older| older + own > self.sibling_share());
            *held.entry(parent).or_default() += own;
            let seq = &mut self.running[index];
            seq.paused = is_over && seq.kv_transfer.answers();
            if seq.paused && !seq.in_flight() && seq.loading.is_none() {
                self.requeue(index, shared);
                self.preemptions += 1;
            } else {
                index += 1;
            }
        }
    }

    /// Whether the running siblings of a waiting request leave it room within their share.
    pub(super) fn fits_beside_siblings(&self, seq: &Sequence) -> bool {
        if seq.parent.is_none() {
            return true;
        }
        let siblings = self.running.iter().filter(|other| other.parent == seq.parent);
        // Each gets a row to grow into, or the newcomer would be preempted at once.
        let row = self.limits.groups.row_blocks();
        let held: usize = siblings.map(|it| self.own_blocks(it, it.blocks.count()) + row).sum();
        let own = self.own_blocks(seq, self.limits.blocks_to_start(seq.known()));
        held == 0 || held + own <= self.sibling_share()
    }

    fn sibling_share(&self) -> usize {
        self.limits.device_blocks as usize / 2
    }

    /// Those of a request's `blocks` that it does not share with its siblings.
    fn own_blocks(&self, seq: &Sequence, blocks: usize) -> usize {
        let [full, window, _] = self.limits.groups.resume_blocks(seq.prompt_end(&self.limits));
        let answer_rows = (seq.known() - seq.prompt_len()) / self.limits.block_size;
        blocks.saturating_sub(
            full + window.saturating_sub(answer_rows * self.limits.groups.window_width),
        )
    }
}
