//! Keeps the scheduler's view of each disk pool up to date, as other servers write to it too.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use crossbeam::channel::{Receiver, RecvTimeoutError, Sender, unbounded};
use terrace_kvcache::store::DiskStore;
use terrace_kvcache::{RankId, Selection};
use tokio::sync::oneshot;

use super::core::Core;

/// How often the other servers' writes are looked for.
const INTERVAL: Duration = Duration::from_millis(200);

type Erasure = (Arc<Selection>, oneshot::Sender<io::Result<usize>>);

/// One thread for each pool. They end when this is dropped.
pub(crate) struct Disks(Vec<Sender<Erasure>>);

impl Disks {
    pub(super) fn spawn(stores: Vec<Arc<DiskStore>>, core: &Core) -> io::Result<Self> {
        let spawn = |(rank, store): (u32, Arc<DiskStore>)| {
            let ((sender, erasures), core) = (unbounded(), core.clone());
            let work = move || watch(RankId(rank), &store, &erasures, &core);
            std::thread::Builder::new().name("terrace-disk".into()).spawn(work)?;
            Ok(sender)
        };
        (0..).zip(stores).map(spawn).collect::<io::Result<_>>().map(Self)
    }

    /// Overwrites the selected blocks in every pool.
    pub(crate) async fn erase(&self, selection: Arc<Selection>) -> io::Result<()> {
        for pool in &self.0 {
            let (reply, answer) = oneshot::channel();
            pool.send((selection.clone(), reply)).map_err(|_| io::ErrorKind::BrokenPipe)?;
            answer.await.map_err(io::Error::other)??;
        }
        Ok(())
    }
}

fn watch(rank: RankId, store: &DiskStore, erasures: &Receiver<Erasure>, core: &Core) {
    loop {
        let erased = match erasures.recv_timeout(INTERVAL) {
            Ok((it, reply)) => Some((store.erase(|hash, owner| it.contains(hash, owner)), reply)),
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => return,
        };
        match store.changes() {
            Ok(changes) if changes.is_empty() => {}
            Ok(changes) => core.tell(move |scheduler| scheduler.disk_changed(rank, changes)),
            Err(error) => tracing::debug!("{} was not read: {error}", store.path().display()),
        }
        if let Some((result, reply)) = erased {
            let _ = reply.send(result);
        }
    }
}
