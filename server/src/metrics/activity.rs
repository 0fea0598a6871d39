//! The line that a busy server logs every few seconds. It has only counts.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use terrace_kvcache::Tier;
use terrace_scheduler::{DraftStats, Stats};

/// A count since the last line.
#[derive(Default)]
pub(crate) struct Recent(AtomicU64);

impl Recent {
    pub(crate) fn add(&self, count: u64) {
        self.0.fetch_add(count, Ordering::Relaxed);
    }

    fn take(&self) -> f64 {
        self.0.swap(0, Ordering::Relaxed) as f64
    }
}

/// Tokens since the last line.
#[derive(Default)]
pub(crate) struct Activity {
    pub(crate) prompt: Recent,
    pub(crate) generated: Recent,
    pub(crate) looked_up: Recent,
    /// In the order of [`Tier::ALL`].
    pub(crate) hits: [Recent; Tier::ALL.len()],
    /// The tokens that had been drafted, and accepted, by the last line.
    drafted: [AtomicU64; 2],
}

impl Activity {
    /// Describes the time since the last call, unless the server was idle. One that speculates has `drafts`.
    pub(crate) fn line(
        &self,
        elapsed: Duration,
        stats: &Stats,
        drafts: Option<&DraftStats>,
    ) -> Option<String> {
        let [prompt, generated, looked_up] =
            [&self.prompt, &self.generated, &self.looked_up].map(Recent::take);
        if prompt + generated + looked_up == 0.0 && stats.running + stats.waiting == 0 {
            return None;
        }
        let share = |(tier, hits): (Tier, &Recent)| {
            format!("{} {:.1}%", tier.name(), 100.0 * hits.take() / looked_up.max(1.0))
        };
        let hits: Vec<_> = Tier::ALL.into_iter().zip(&self.hits).map(share).collect();
        Some(format!(
            "{:.1} prompt and {:.1} output tokens/s; {} running, {} waiting; {:.1}% of the device pool held; hits in {looked_up} tokens: {}{}",
            prompt / elapsed.as_secs_f64(),
            generated / elapsed.as_secs_f64(),
            stats.running,
            stats.waiting,
            100.0 * stats.blocks.held as f64 / stats.blocks.total() as f64,
            hits.join(", "),
            drafts.map(|drafts| self.drafts_since(drafts)).unwrap_or_default()
        ))
    }

    fn drafts_since(&self, drafts: &DraftStats) -> String {
        let since =
            |index: usize, total: u64| total - self.drafted[index].swap(total, Ordering::Relaxed);
        match (since(0, drafts.draft_tokens), since(1, drafts.accepted_tokens())) {
            (0, _) => "; no drafts".into(),
            (tokens, accepted) => format!("; {accepted} of {tokens} draft tokens accepted"),
        }
    }
}
