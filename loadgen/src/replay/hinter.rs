//! Sends hints, out of the way of the requests.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;

use super::bodies::Bodies;
use crate::client::Client;
use crate::driver::DueHint;
use crate::report::{Failure, FailureKind};

/// The longest that a hint may take. A server answers one without waiting for its copies.
const TIMEOUT: Duration = Duration::from_secs(10);
/// Further hints wait, so that a server that ignores them cannot take the sockets of requests.
const MOST_IN_FLIGHT: usize = 64;

/// The way to the servers for hints.
pub(super) struct Hinter {
    /// One for each server. Not those of the requests, one of which would otherwise have to open a
    /// connection because a hint had taken the idle one.
    pub(super) clients: Vec<Client>,
    timeout: Duration,
    in_flight: Semaphore,
    /// A burst of hints takes one core at most.
    building: Semaphore,
}

impl Hinter {
    pub(super) fn new(clients: Vec<Client>, request_timeout: Duration) -> Self {
        let (in_flight, building) = (Semaphore::new(MOST_IN_FLIGHT), Semaphore::new(1));
        Self { clients, timeout: request_timeout.min(TIMEOUT), in_flight, building }
    }

    /// Builds and sends the hint to `server`.
    pub(super) async fn send(
        &self,
        bodies: Arc<Bodies>,
        server: usize,
        DueHint { request, ttl, .. }: DueHint,
    ) -> Result<(), Failure> {
        let exchange = async {
            let _place = self.in_flight.acquire().await;
            let turn = self.building.acquire().await;
            let body = tokio::task::spawn_blocking(move || bodies.build_hint(request, ttl)).await;
            drop(turn);
            let stopped = |_| Failure::new(FailureKind::Interrupted, "the run was stopped");
            self.clients[server].prefetch(body.map_err(stopped)?).await
        };
        tokio::time::timeout(self.timeout, exchange).await.unwrap_or_else(|_| {
            Err(Failure::new(FailureKind::Timeout, &format!("no answer in {:?}", self.timeout)))
        })
    }
}
