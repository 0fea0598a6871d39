//! The scheduler's end: collects tokens and the cache's journal, and never waits.

use std::collections::HashSet;

use terrace_scheduler::{Content, Event, RequestId, Scheduler};
use tokio::sync::mpsc::UnboundedSender;

use super::update::{Note, Update};

/// Nothing of a salted prompt passes it. Its owner wants it private, and a router that matched its
/// tokens would expect hits that no other salt gets.
pub(crate) struct Tap {
    /// It needs no bound, as its reader does less for each block than the scheduler has done.
    updates: UnboundedSender<Update>,
    notes: Vec<Note>,
    followed: HashSet<RequestId>,
    /// Those that have finished, but whose last step may yet fill a block.
    leaving: Vec<RequestId>,
}

impl Tap {
    pub(super) fn new(updates: UnboundedSender<Update>) -> Self {
        Self { updates, notes: Vec::new(), followed: HashSet::new(), leaving: Vec::new() }
    }

    /// Notes a request that the scheduler has taken.
    pub(crate) fn arrived(&mut self, id: RequestId, content: Content) {
        if content.is_unsalted() {
            self.followed.insert(id);
            self.notes.push(Note::Arrived(id, content));
        }
    }

    /// Notes the prompt of a hint.
    pub(crate) fn named(&mut self, content: Content) {
        if content.is_unsalted() {
            self.notes.push(Note::Named(content));
        }
    }

    pub(crate) fn happened(&mut self, id: RequestId, event: &Event) {
        match event {
            Event::Token(sampled) if self.followed.contains(&id) => {
                self.notes.push(Note::Sampled(id, sampled.token));
            }
            Event::Finished(_) if self.followed.remove(&id) => self.leaving.push(id),
            _ => {}
        }
    }

    /// Passes on what has changed. It must have heard all of the scheduler's events.
    pub(crate) fn flush(&mut self, scheduler: &mut Scheduler) {
        let left = self.leaving.extract_if(.., |id| !scheduler.has_request(*id));
        self.notes.extend(left.map(Note::Left));
        let journal = scheduler.take_journal();
        // Sampled tokens can wait until one of them fills a block.
        if !journal.is_empty() || self.notes.iter().any(|note| !matches!(note, Note::Sampled(..))) {
            let _ = self.updates.send(Update { notes: std::mem::take(&mut self.notes), journal });
        }
    }
}
