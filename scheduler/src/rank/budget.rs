//! Fills a step up to the token budget, oldest request first.

use super::admission::Scan;
use super::{Rank, Shared};
use crate::Batch;

impl Rank {
    pub(super) fn fill_by_tokens(&mut self, admits: bool, shared: &mut Shared) -> Batch {
        let mut batch = Batch::default();
        let mut budget = self.limits.max_num_batched_tokens;
        let preemptions = self.preemptions;
        let (mut next, mut scan) = (0, Scan::default());
        while budget > 0 {
            // Right after a preemption, a newcomer would only be the next victim.
            let may_admit = admits && self.preemptions == preemptions;
            if next == self.running.len()
                && !(may_admit && self.admit(&mut scan, shared, |_, _| true))
            {
                break;
            }
            let Some(len) =
                self.make_room(next, self.running[next].remaining().min(budget), shared)
            else {
                break;
            };
            if len > 0 {
                let chunk = self.running[next].take(len, &self.limits);
                budget = budget.saturating_sub(len + self.kept_for_draft(&chunk));
                batch.chunks.push(chunk);
            }
            next += 1;
        }
        batch
    }
}
