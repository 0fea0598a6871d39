//! Pins the prompts that their clients ask to have kept.
//!
//! Each turn of a conversation takes the place of the one before it, so a conversation has one pin
//! however long it gets.

use std::sync::Arc;
use std::time::{Duration, Instant};

use dashmap::DashMap;
use terrace_kvcache::{BlockHash, Quota};
use terrace_scheduler::Hint;

use crate::worker::Core;

/// Pins that are forgotten run out by themselves.
const MAX_REMEMBERED: usize = 16_384;

/// How long a client wants its prompt kept, and whose quota that takes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Retention {
    pub(crate) ttl: Duration,
    pub(crate) quota: Quota,
}

pub(super) struct RetainedPrompts {
    core: Core,
    /// When each pin ends, by the hash of its last block.
    ends: DashMap<BlockHash, Instant>,
}

impl RetainedPrompts {
    pub(super) fn new(core: Core) -> Self {
        Self { core, ends: DashMap::new() }
    }

    /// It is only a hint, so a prompt that does not fit its quota is cached like any other.
    pub(super) async fn retain(self: Arc<Self>, hashes: Arc<Vec<BlockHash>>, asked: Retention) {
        let (Some((&last, before)), end) = (hashes.split_last(), Instant::now() + asked.ttl) else {
            return;
        };
        if self.ends.get(&last).is_some_and(|other| *other > end) {
            return;
        }
        if self.ends.len() >= MAX_REMEMBERED {
            self.ends.clear();
        }
        // It is noted first, as the next turn may end before this task hears of its pin.
        self.ends.insert(last, end);
        if self.pin(hashes.clone(), asked).await.is_none_or(|rows| rows == 0) {
            self.ends.remove(&last);
            return;
        }
        for (at, hash) in before.iter().enumerate() {
            if self.ends.remove_if(hash, |_, earlier| *earlier <= end).is_some() {
                let ended = Retention { ttl: Duration::ZERO, ..asked };
                self.pin(Arc::new(before[..=at].to_vec()), ended).await;
            }
        }
    }

    /// The blocks of the prompt that were pinned.
    async fn pin(&self, hashes: Arc<Vec<BlockHash>>, asked: Retention) -> Option<usize> {
        let accepted = self.core.hint(Hint::Pin(asked.ttl, asked.quota), hashes).await?;
        accepted.ok()?.await.ok()?.ok()
    }
}
