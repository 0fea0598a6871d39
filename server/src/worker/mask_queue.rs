//! The masks that one grammar has yet to compute, and how long its recent ones took.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use terrace_scheduler::{RequestId, TokenId};

use crate::grammar::GrammarMatcher;

/// A grammar is slow while its recent masks take this long on average.
pub(super) const SLOW: Duration = Duration::from_millis(5);

/// The arguments of [`GrammarMatcher::advance`] for one request.
pub(super) struct MaskJob {
    pub(super) id: RequestId,
    pub(super) matcher: Box<GrammarMatcher>,
    pub(super) tokens: Vec<TokenId>,
    pub(super) draft: Vec<TokenId>,
}

#[derive(Default)]
pub(super) struct Backlog {
    pub(super) jobs: VecDeque<MaskJob>,
    /// Whether it is waiting for a thread, or has one.
    pub(super) is_active: bool,
    pub(super) recent_time: Duration,
}

impl Backlog {
    pub(super) fn is_slow(&self) -> bool {
        self.recent_time > SLOW
    }
}

/// The masks that the choices of one HTTP request wait for. Their matchers share one lexer behind a
/// lock, so a second thread would only wait for the first.
#[derive(Clone, Default)]
pub(super) struct MaskQueue(Arc<Mutex<Backlog>>);

impl MaskQueue {
    pub(super) fn lock(&self) -> MutexGuard<'_, Backlog> {
        self.0.lock().expect("nothing panics under this lock")
    }
}
