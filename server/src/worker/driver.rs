//! The scheduler's thread: tells it what happened, and hands out what it asks for.
//!
//! It never waits for a step or a copy, so a request that arrives during either is acted on at once.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use crossbeam::channel::Receiver;
use terrace_scheduler::{BackendError, Command, HintId, Scheduler};
use tokio::sync::oneshot;

use super::clients::Clients;
use super::core::{Core, Message};
use super::runner::Runner;
use crate::peer::Watcher;
use crate::transfer::{Copied, Transfers};

pub(super) struct Driver {
    pub(super) scheduler: Scheduler,
    pub(super) clients: Clients,
    pub(super) runners: Vec<Runner>,
    pub(super) transfers: Option<Box<dyn Transfers>>,
    pub(super) watcher: Watcher,
    pub(super) core: Core,
    pub(super) hints: HashMap<HintId, oneshot::Sender<usize>>,
}

impl Driver {
    /// Runs until it is stopped or a backend fails. Requests in progress then lose their channel.
    pub(super) fn run(mut self, inbox: &Receiver<Message>) -> Result<(), BackendError> {
        let start = Instant::now();
        loop {
            self.act();
            let first = match self.scheduler.next_timer() {
                Some(timer) => inbox.recv_timeout(timer.saturating_sub(start.elapsed())).ok(),
                None => inbox.recv().ok(),
            };
            self.scheduler.set_time(start.elapsed());
            for message in first.into_iter().chain(inbox.try_iter().take(inbox.len())) {
                if let Some(result) = self.apply(message) {
                    return result;
                }
            }
        }
    }

    /// Returns something if the thread is to end.
    fn apply(&mut self, message: Message) -> Option<Result<(), BackendError>> {
        let scheduler = &mut self.scheduler;
        match message {
            Message::Submit(all) => all.into_iter().for_each(|s| self.clients.add(s, scheduler)),
            Message::Cancel { id, answered } => self.clients.cancel(id, answered, scheduler),
            Message::Stepped(rank, outputs) => {
                self.runners[rank.index()].collecting = false;
                scheduler.complete(rank, outputs);
            }
            Message::Hint(hint, names, reply) => {
                let (done, end) = oneshot::channel();
                let accepted = scheduler.hint(hint, names).map(|id| self.hints.insert(id, done));
                let _ = reply.send(accepted.map(|_| end));
            }
            Message::EndLease(peer, lease) => self.watcher.end_lease(peer, lease),
            Message::Call(call) => call(scheduler),
            Message::Stop(result) => return Some(result),
        }
        None
    }

    fn act(&mut self) {
        while let Some(rank) = self.scheduler.next_ready() {
            self.runners[rank.index()].feed(&mut self.scheduler);
        }
        // Metrics go first, so that a client that has its answer also finds it counted.
        self.clients.measure(&self.scheduler);
        for command in self.scheduler.commands() {
            match command {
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
                Command::HintDone { id, held } => {
                    let _ = self.hints.remove(&id).map(|done| done.send(held));
                }
            }
        }
        self.clients.report(&mut self.scheduler);
    }
}
