//! The scheduler's thread: tells it what happened, and hands out what it asks for.
//!
//! It never waits for a step or a copy, so a request that arrives during either is acted on at once.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use crossbeam::channel::Receiver;
use terrace_kvcache::OverQuota;
use terrace_scheduler::{BackendError, Command, HintId, Scheduler};
use tokio::sync::oneshot;

use super::clients::Clients;
use super::core::{Core, Message};
use super::masks::MaskThreads;
use super::modelled::Modelled;
use super::runner::Runner;
use crate::peer::{Finder, Watcher};
use crate::transfer::{Copied, Transfers};

pub(super) struct Driver {
    pub(super) scheduler: Scheduler,
    pub(super) clients: Clients,
    pub(super) mask_threads: MaskThreads,
    pub(super) runners: Vec<Runner>,
    pub(super) transfers: Option<Box<dyn Transfers>>,
    /// If there is one, there are no runners and no transfers.
    pub(super) modelled: Option<Modelled>,
    pub(super) watcher: Watcher,
    pub(super) finder: Finder,
    pub(super) core: Core,
    pub(super) hints: HashMap<HintId, oneshot::Sender<Result<usize, OverQuota>>>,
}

impl Driver {
    /// Runs until it is stopped or a backend fails. Dropping it then fails the requests in progress.
    pub(super) fn run(&mut self, inbox: &Receiver<Message>) -> Result<(), BackendError> {
        let start = Instant::now();
        let mut now = Duration::ZERO;
        loop {
            self.act(now);
            let modelled = self.modelled.as_ref().and_then(Modelled::next_due);
            let timers = [self.scheduler.next_timer(), modelled, self.mask_threads.deadline()];
            let first = match timers.into_iter().flatten().min() {
                Some(timer) => inbox.recv_timeout(timer.saturating_sub(start.elapsed())).ok(),
                None => inbox.recv().ok(),
            };
            now = start.elapsed();
            self.catch_up(now);
            self.scheduler.set_time(now);
            for message in first.into_iter().chain(inbox.try_iter().take(inbox.len())) {
                if let Some(result) = self.apply(message, now) {
                    return result;
                }
            }
        }
    }

    /// Acts on all that the timing model had due by `now`, each at its own time, so that a thread
    /// that wakes late does not make every later step late too.
    fn catch_up(&mut self, now: Duration) {
        while let Some(modelled) = &mut self.modelled
            && let Some(due) = modelled.next_due().filter(|&due| due <= now)
        {
            self.scheduler.set_time(due);
            modelled.advance(&mut self.scheduler, &mut self.clients, due);
            self.act(due);
        }
    }

    /// Returns something if the thread is to end.
    fn apply(&mut self, message: Message, now: Duration) -> Option<Result<(), BackendError>> {
        let scheduler = &mut self.scheduler;
        match message {
            Message::Submit(all) => all.into_iter().for_each(|one| match &mut self.modelled {
                Some(modelled) => modelled.hold(one, now),
                None => self.clients.add(one, scheduler),
            }),
            Message::Cancel { id, answered } => {
                if let Some(held) = self.modelled.as_mut().and_then(|m| m.release(id)) {
                    self.clients.add(held, scheduler);
                }
                self.clients.cancel(id, answered, scheduler);
            }
            Message::Stepped(rank, outputs) => {
                self.runners[rank.index()].collecting = false;
                scheduler.complete(rank, outputs);
            }
            Message::MaskReady(id, matcher, mask) => {
                self.mask_threads.done(id);
                self.clients.mask_ready((id, matcher), mask, scheduler);
            }
            Message::Hint(hint, hashes, reply) => {
                let (done, end) = oneshot::channel();
                let accepted = scheduler.hint(hint, hashes).map(|id| self.hints.insert(id, done));
                let _ = reply.send(accepted.map(|_| end));
            }
            Message::NamePrompt(content) => self.clients.name_prompt(content),
            Message::EndLease(peer, lease) => self.watcher.end_lease(peer, lease),
            Message::Call(call) => call(scheduler),
            Message::Stop(result) => return Some(result),
        }
        None
    }

    fn act(&mut self, now: Duration) {
        loop {
            // Steps go first, to keep the backends busy, unless new tokens are needed for masks.
            if self.clients.any_structured() {
                self.publish(now);
            }
            if !self.mask_threads.hold_back(now) {
                self.start_steps(now);
            }
            if !self.publish(now) {
                return;
            }
        }
    }

    fn start_steps(&mut self, now: Duration) {
        if let Some(modelled) = &mut self.modelled {
            modelled.cluster.start(&mut self.scheduler, now);
        }
        while let Some(rank) = self.scheduler.next_ready() {
            self.runners[rank.index()].feed(&mut self.scheduler);
        }
    }

    /// Carries out commands and passes events on. Says whether that has given more of them.
    fn publish(&mut self, now: Duration) -> bool {
        // Metrics go first, so that a client that has its answer also finds it counted.
        self.clients.measure(&self.scheduler);
        for command in self.scheduler.commands() {
            match command {
                Command::Copy(transfer) if let Some(modelled) = &mut self.modelled => {
                    modelled.cluster.copy(&transfer, now);
                }
                Command::Copy(transfer) => {
                    let (core, id) = (self.core.clone(), transfer.id);
                    let done: Copied = Box::new(move |copied, took| {
                        core.tell(move |scheduler| scheduler.transfer_done(id, copied, took));
                    });
                    match &mut self.transfers {
                        Some(transfers) => transfers.start(transfer, done),
                        None => done(0, Duration::ZERO),
                    }
                }
                Command::EndLease { peer, lease } => self.watcher.end_lease(peer, lease),
                Command::FindPrefix { request, rows } => {
                    for peer in self.finder.find(request, &rows) {
                        self.core.tell(move |scheduler| scheduler.peer_has(request, peer, 0));
                    }
                }
                Command::HintDone { id, held } => {
                    let _ = self.hints.remove(&id).map(|done| done.send(held));
                }
            }
        }
        self.clients.report(&mut self.scheduler, &mut self.mask_threads)
    }
}
