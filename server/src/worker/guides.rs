//! Computes the token masks of guided requests, on threads of their own.
//!
//! The next step waits a moment for them, or such a request would run in every other step at best.
//! A mask that takes longer than that delays only its own request.

use std::collections::HashSet;
use std::io;
use std::time::Duration;

use crossbeam::channel::{Sender, unbounded};
use terrace_scheduler::{RequestId, TokenId};

use super::core::{Core, Message};
use crate::grammar::Guide;

const GRACE: Duration = Duration::from_millis(2);
const MAX_THREADS: usize = 8;

pub(super) struct Guides {
    /// Each request has at most one job. The threads end when this is dropped.
    jobs: Sender<(RequestId, Box<Guide>, TokenId)>,
    /// The masks that the next step waits for, and until when.
    awaited: HashSet<RequestId>,
    deadline: Option<Duration>,
}

impl Guides {
    pub(super) fn spawn(core: &Core) -> io::Result<Self> {
        let (jobs, inbox) = unbounded::<(RequestId, Box<Guide>, TokenId)>();
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        for _ in 0..cores.clamp(2, MAX_THREADS) {
            let (inbox, core) = (inbox.clone(), core.clone());
            // llguidance turns its own panics into errors.
            std::thread::Builder::new().name("terrace-mask".into()).spawn(move || {
                for (id, mut guide, token) in inbox {
                    let mask = guide.advance(token);
                    core.send(Message::Guided(id, guide, mask));
                }
            })?;
        }
        Ok(Self { jobs, awaited: HashSet::new(), deadline: None })
    }

    pub(super) fn start(&mut self, id: RequestId, guide: Box<Guide>, token: TokenId) {
        self.jobs.send((id, guide, token)).expect("the threads outlive their queue");
        self.awaited.insert(id);
    }

    pub(super) fn done(&mut self, id: RequestId) {
        self.awaited.remove(&id);
    }

    /// Whether to start no step yet.
    pub(super) fn hold_back(&mut self, now: Duration) -> bool {
        if self.awaited.is_empty() || now >= *self.deadline.get_or_insert(now + GRACE) {
            self.awaited.clear();
            self.deadline = None;
        }
        self.deadline.is_some()
    }

    pub(super) fn deadline(&self) -> Option<Duration> {
        self.deadline
    }
}
