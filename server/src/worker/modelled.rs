//! Runs the timing model's cluster on the wall clock, in place of backends and copies.

use std::collections::BTreeMap;
use std::time::Duration;

use terrace_scheduler::{RequestId, Scheduler};
use terrace_timing::cluster::Cluster;

use super::clients::Clients;
use super::submission::Submission;

pub(super) struct Modelled {
    pub(super) cluster: Cluster,
    /// The requests that are still in the modelled front end, by when they leave it.
    entering: BTreeMap<(Duration, RequestId), Submission>,
}

impl Modelled {
    pub(super) fn new(cluster: Cluster) -> Self {
        Self { cluster, entering: BTreeMap::new() }
    }

    /// Keeps a request for what the real front end has left of the modelled one's time.
    pub(super) fn hold(&mut self, submission: Submission, now: Duration) {
        let modelled = self.cluster.front_end(submission.request.content.known());
        let left = modelled.saturating_sub(submission.arrived.elapsed());
        self.entering.insert((now + left, submission.request.id), submission);
    }

    /// Gives up a request that is being held.
    pub(super) fn release(&mut self, id: RequestId) -> Option<Submission> {
        let key = *self.entering.keys().find(|key| key.1 == id)?;
        self.entering.remove(&key)
    }

    pub(super) fn next_due(&self) -> Option<Duration> {
        let entering = self.entering.first_key_value().map(|(&(at, _), _)| at);
        entering.into_iter().chain(self.cluster.next_due()).min()
    }

    /// Tells the scheduler of all that is due at `now`.
    pub(super) fn advance(
        &mut self,
        scheduler: &mut Scheduler,
        clients: &mut Clients,
        now: Duration,
    ) {
        while self.cluster.finish(scheduler, now).is_some() {}
        while let Some(due) = self.entering.first_entry().filter(|entry| entry.key().0 <= now) {
            clients.add(due.remove(), scheduler);
        }
    }
}
