//! Request bodies, built ahead of their time so that a long prompt is not sent late.
//!
//! First turns are built in the order in which conversations start. A later turn is built while the
//! answer before it is awaited.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};

use super::template::Template;
use crate::prompt::{Prompts, Texts};
use crate::workload::Workload;

/// How many bytes of first turns wait at most, and again how many of later turns.
const AHEAD_BYTES: usize = 128 << 20;
/// How many first turns wait at most: for a burst on the clock, and for users, who start one by one.
const AHEAD_ON_CLOCK: usize = 4096;
const AHEAD_OF_USERS: usize = 256;

/// The bodies of one run.
pub(super) struct Bodies {
    pub(super) workload: Arc<Workload>,
    template: Template,
    prompts: Prompts,
    pub(super) texts: Option<Texts>,
    shelf: Mutex<Shelf>,
    has_work: Condvar,
}

#[derive(Default)]
struct Shelf {
    ready: FxHashMap<usize, Vec<u8>>,
    /// The room that first turns take, and that later turns do.
    bytes: [usize; 2],
    /// The number from which on no first turn has been begun or taken.
    next_start: usize,
    /// The later turns to build, some of which may have been taken since.
    wanted: VecDeque<usize>,
    /// The requests that are wanted or being built, and have not been taken.
    awaited: FxHashSet<usize>,
    is_closed: bool,
}

impl Bodies {
    pub(super) fn new(
        workload: Arc<Workload>,
        template: Template,
        prompts: Prompts,
        texts: Option<Texts>,
    ) -> Self {
        Self {
            workload,
            template,
            prompts,
            texts,
            shelf: Mutex::default(),
            has_work: Condvar::new(),
        }
    }

    /// Builds the body of request `number`.
    pub(super) fn build(&self, number: usize) -> Vec<u8> {
        let output = self.workload.request(number).output_tokens;
        self.template.request(output, |body| self.write_prompt(number, body))
    }

    /// Builds the hint for request `number`.
    pub(super) fn build_hint(&self, number: usize, ttl: Duration) -> Vec<u8> {
        self.template.hint(ttl, |body| self.write_prompt(number, body))
    }

    fn write_prompt(&self, number: usize, body: &mut Vec<u8>) {
        let (request, pass) = (self.workload.request(number), self.workload.pass(number));
        body.reserve(7 * request.input_tokens as usize + 64);
        match self.texts.as_ref().zip(request.text.as_deref()) {
            Some((texts, text)) => texts.write(pass, text, body),
            None => self.template.write_field(body, |body| {
                self.prompts.write(pass, self.workload.position(number), request, body);
            }),
        }
    }

    /// Builds the requests that a run begins with, and the first turns from `next_start` on.
    pub(super) fn prepare(&self, queued: impl Iterator<Item = usize>, next_start: usize) {
        self.lock().next_start = next_start;
        self.want(queued);
        drop(self.fill(self.lock()));
    }

    /// Has these requests built, before any first turn that was not asked for.
    pub(super) fn want(&self, numbers: impl Iterator<Item = usize>) {
        for number in numbers {
            let mut shelf = self.lock();
            shelf.awaited.insert(number);
            shelf.wanted.push_back(number);
            self.has_work.notify_one();
        }
    }

    /// The body of request `number`, if it is ready. If not, it is the caller's to build.
    pub(super) fn take(&self, number: usize) -> Option<Vec<u8>> {
        let mut shelf = self.lock();
        let kind = self.kind(number);
        if kind == 0 {
            shelf.next_start = shelf.next_start.max(number + 1);
        }
        shelf.awaited.remove(&number);
        let body = shelf.ready.remove(&number);
        shelf.bytes[kind] -= body.as_ref().map_or(0, |body| self.room(number, body));
        // Waking the builder for each short body would cost more than building it.
        if shelf.bytes[0] <= AHEAD_BYTES / 8 * 7
            && self.workload.start_from(shelf.next_start).is_some()
            || !shelf.wanted.is_empty()
        {
            self.has_work.notify_one();
        }
        body
    }

    /// Builds bodies whenever there is room for them, until the shelf is closed.
    pub(super) fn keep_filled(&self) {
        let mut shelf = self.fill(self.lock());
        while !shelf.is_closed {
            shelf = self.fill(self.has_work.wait(shelf).unwrap_or_else(PoisonError::into_inner));
        }
    }

    pub(super) fn close(&self) {
        self.lock().is_closed = true;
        self.has_work.notify_one();
    }

    fn fill<'a>(&'a self, mut shelf: MutexGuard<'a, Shelf>) -> MutexGuard<'a, Shelf> {
        while !shelf.is_closed
            && let Some(number) = self.next_to_build(&mut shelf)
        {
            drop(shelf);
            let mut body = self.build(number);
            body.shrink_to_fit();
            shelf = self.lock();
            if shelf.awaited.remove(&number) {
                shelf.bytes[self.kind(number)] += self.room(number, &body);
                shelf.ready.insert(number, body);
            }
        }
        shelf
    }

    fn next_to_build(&self, shelf: &mut Shelf) -> Option<usize> {
        while let Some(&number) = shelf.wanted.front() {
            let is_awaited = shelf.awaited.contains(&number);
            if is_awaited && shelf.bytes[self.kind(number)] >= AHEAD_BYTES {
                break;
            }
            shelf.wanted.pop_front();
            if is_awaited {
                return Some(number);
            }
        }
        let has_room = shelf.bytes[0] < AHEAD_BYTES;
        let number = has_room.then(|| self.workload.start_from(shelf.next_start))??;
        shelf.next_start = number + 1;
        shelf.awaited.insert(number);
        Some(number)
    }

    /// The room that a body takes on the shelf. A short first turn takes that of one of those ahead.
    fn room(&self, number: usize, body: &[u8]) -> usize {
        let ahead = self.workload.users().map_or(AHEAD_ON_CLOCK, |users| users.max(AHEAD_OF_USERS));
        body.len().max(if self.kind(number) == 0 { AHEAD_BYTES / ahead } else { 0 })
    }

    /// Zero for a first turn, and one for a later turn.
    fn kind(&self, number: usize) -> usize {
        usize::from(self.workload.request(number).follows.is_some())
    }

    fn lock(&self) -> MutexGuard<'_, Shelf> {
        self.shelf.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
