//! Another process's agent, and reads from it.

use std::ffi::CString;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::agent::{Agent, Location};
use super::buffers::Buffer;
use crate::peer::lock::lock;

/// After a read from a peer has failed, its blocks move over TCP for this long.
const REST: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_micros(20);

/// What lets a process read another's buffers. It goes only to peers that have proved the secret.
#[derive(Clone, Serialize, Deserialize)]
pub(in crate::peer) struct Metadata {
    pub(super) agent: Vec<u8>,
    pub(super) buffers: Location,
}

pub(in crate::peer) struct Remote {
    agent: &'static Agent,
    pub(super) name: CString,
    pub(super) metadata: Metadata,
    /// Each read that may be under way has a clone.
    reads: Arc<()>,
    /// When a read last failed or was given up, unless the connection has been made again.
    failed: Mutex<Option<Instant>>,
}

impl Remote {
    /// For an agent that has been loaded.
    pub(super) fn new(agent: &'static Agent, name: CString, metadata: Metadata) -> Self {
        Self { agent, name, metadata, reads: Arc::default(), failed: Mutex::default() }
    }

    pub(super) fn is_being_read(&self) -> bool {
        Arc::strong_count(&self.reads) > 1
    }

    /// Whether to read from it. While a read is stuck no other begins, or one peer could take every buffer.
    pub(super) fn is_usable(&self) -> bool {
        let mut failed = lock(&self.failed);
        if failed.is_some_and(|since| since.elapsed() > REST) && !self.is_being_read() {
            self.agent.forget(&self.name);
            *failed = self.agent.load(&self.metadata.agent).is_err().then(Instant::now);
        }
        failed.is_none()
    }

    /// Fills the start of `buffer`. If this is given up, the buffer waits for the read to end.
    pub(super) async fn read(
        &self,
        address: usize,
        mut buffer: Buffer,
        len: usize,
    ) -> io::Result<Buffer> {
        let (unfinished, to) = (Unfinished(self), buffer.location(len));
        let from = (&*self.name, Location { address, ..self.metadata.buffers });
        let counted = {
            let _not_reconnecting = lock(&self.failed);
            self.reads.clone()
        };
        // SAFETY: the buffer keeps the read, and is returned only once that has ended.
        let (read, _) = buffer.read().insert((unsafe { self.agent.read(from, to, len)? }, counted));
        while !read.has_ended()? {
            // The thread is the caller's own, and tokio's timers count whole milliseconds.
            std::thread::sleep(POLL_INTERVAL);
            tokio::task::yield_now().await;
        }
        *buffer.read() = None;
        std::mem::forget(unfinished);
        Ok(buffer)
    }
}

/// Notes the failure of a read, whether by an error or by its caller's timeout.
struct Unfinished<'a>(&'a Remote);

impl Drop for Unfinished<'_> {
    fn drop(&mut self) {
        tracing::warn!(
            "a read over NIXL did not finish, so that peer gets TCP for {REST:?} or more"
        );
        *lock(&self.0.failed) = Some(Instant::now());
    }
}
