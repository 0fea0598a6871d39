//! Chooses where a waiting request of a hybrid model resumes, and where it leaves checkpoints.

use terrace_kvcache::{Origin, Resume};

use super::{Rank, Shared};
use crate::request_blocks::HybridStart;

/// A request looks for branches among this many of those that wait behind it.
const LOOKAHEAD: usize = 16;

impl Rank {
    /// How `waiting[index]` would start now, or `None` if it should wait for the checkpoint that a
    /// running request will leave where their prompts part.
    pub(super) fn plan_resume(
        &mut self,
        index: usize,
        shared: &mut Shared,
    ) -> Option<(Resume, HybridStart)> {
        let (seq, limits) = (&mut self.waiting[index], &self.limits);
        let prompt_end = seq.prompt_end(limits);
        let mut resume = shared.cache.find_resume(self.id, seq.reusable(limits));
        if let Some((_, offered)) = seq.peer_offer {
            let rows = seq.reusable(limits).get(..offered).unwrap_or_default();
            resume = shared.cache.resume_with_peer(self.id, resume, rows);
        } else if seq.kv_transfer.origin() != Origin::Tiers {
            let rows = seq.reusable(limits);
            let handed = Resume::handed_over(limits.groups, &rows[..prompt_end.min(rows.len())]);
            let is_whole = match seq.kv_transfer.origin() {
                Origin::Held(hold) => shared.cache.held(hold).len() == handed.hashes.len(),
                _ => true,
            };
            match is_whole && handed.rows > resume.rows {
                true => resume = handed,
                false => seq.stop_awaiting_handoff(shared),
            }
        }

        // A turn that left out the last tokens of the prompt before it has not branched.
        let slack = resume.rows + limits.groups.least_computed().div_ceil(limits.block_size);
        let seq = &self.waiting[index];
        let (rows, mut branches) = (seq.reusable(limits), vec![resume.shared_rows]);
        if seq.kv_transfer.origin() == Origin::Tiers {
            for other in self.running.iter_mut().filter(|other| !other.ended) {
                let common = other.common_rows(rows, limits);
                if common > slack && other.plan_checkpoint(common, limits) {
                    return None;
                }
                branches.push(common);
            }
            let later = self.waiting.range(index + 1..).take(LOOKAHEAD);
            branches.extend(later.map(|other| other.common_rows(rows, limits)));
        }
        // The first branch is shared by the most prompts, and the last saves the most.
        branches.retain(|&row| slack < row && row < prompt_end);
        let ends = [branches.iter().min(), branches.iter().max(), Some(&prompt_end)];
        let planned = ends.into_iter().flatten().copied().collect();
        let start =
            HybridStart::new(seq.known(), resume.rows, planned, seq.answer_from(limits), limits);
        Some((resume, start))
    }
}
