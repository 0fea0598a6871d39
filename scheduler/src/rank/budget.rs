//! Fills a step up to the token budget, oldest request first.

use super::admission::Scan;
use super::room::Shortage;
use super::{Rank, Shared};
use crate::Batch;

impl Rank {
    pub(super) fn fill_by_tokens(
        &mut self,
        admits: bool,
        shortage: &mut Shortage,
        shared: &mut Shared,
    ) -> Batch {
        let mut batch = Batch::default();
        let mut budget = self.limits.max_num_batched_tokens;
        let (mut next, mut scan) = (0, Scan::default());
        while budget > 0 && !shortage.sits_out(next) {
            let may_admit = admits && !shortage.bars_admission();
            if next == self.running.len()
                && !(may_admit && self.admit(&mut scan, shared, |_, _| true))
            {
                break;
            }
            let wanted = self.running[next].remaining().min(budget);
            if let len @ 1.. = self.make_room(next, wanted, shortage, shared) {
                let chunk = self.running[next].take(len, &self.limits);
                budget = budget.saturating_sub(len + self.kept_for_draft(&chunk));
                batch.chunks.push(chunk);
            }
            next += 1;
        }
        batch
    }
}
