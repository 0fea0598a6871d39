//! vLLM's metrics of speculative decoding, which only a server that speculates has.

use metrics::Counter;
use terrace_scheduler::DraftStats;

use super::register::described_counter;

pub(crate) struct DraftMetrics {
    drafts: Counter,
    draft_tokens: Counter,
    accepted_tokens: Counter,
    accepted_at: Vec<Counter>,
}

impl DraftMetrics {
    pub(super) fn new(max_draft: usize) -> Self {
        let counter = |name, help| described_counter(name, help, &[]);
        let at = |position: usize| {
            described_counter(
                "vllm:spec_decode_num_accepted_tokens_per_pos_total",
                "Draft tokens accepted, by their position in the draft.",
                &[("position", position.to_string())],
            )
        };
        Self {
            drafts: counter("vllm:spec_decode_num_drafts_total", "Drafts verified."),
            draft_tokens: counter("vllm:spec_decode_num_draft_tokens_total", "Tokens in drafts."),
            accepted_tokens: counter(
                "vllm:spec_decode_num_accepted_tokens_total",
                "Draft tokens accepted.",
            ),
            accepted_at: (0..max_draft).map(at).collect(),
        }
    }

    pub(crate) fn set(&self, stats: &DraftStats) {
        self.drafts.absolute(stats.drafts);
        self.draft_tokens.absolute(stats.draft_tokens);
        self.accepted_tokens.absolute(stats.accepted_tokens());
        self.accepted_at.iter().zip(stats.accepted_at).for_each(|(at, count)| at.absolute(count));
    }
}
