//! Runs work that takes time and memory off the async threads, so that small work never waits for
//! large work.
//!
//! Each lane takes inputs up to a size, and has a queue and threads of its own. Work waits without a
//! thread, and leaves the queue if its client does.

use std::sync::Arc;

use tokio::sync::Semaphore;

use super::error::{ErrorKind, RequestError};

/// One lane's inputs are at most this many times the size of those in the lane before it.
const STEP: usize = 8;

pub(crate) struct Lanes {
    /// The largest input of each lane, and a permit for each byte that it may work on at once.
    lanes: Vec<(usize, Arc<Semaphore>)>,
    largest: usize,
    threads: usize,
}

impl Lanes {
    /// The first lane takes inputs of up to `smallest` bytes. Each works on at most `threads` inputs
    /// at once, which together have at most `largest` bytes.
    pub(crate) fn new(smallest: usize, largest: usize, threads: usize) -> Self {
        let sizes =
            std::iter::successors(Some(smallest), |&size| (size < largest).then_some(size * STEP));
        let lanes = sizes.map(|size| (size, Arc::new(Semaphore::new(largest)))).collect();
        Self { lanes, largest, threads }
    }

    /// Does `work` on an input of this many `bytes`, once its lane has room.
    pub(crate) async fn run<T: Send + 'static, E: From<RequestError> + Send + 'static>(
        &self,
        bytes: usize,
        work: impl FnOnce() -> Result<T, E> + Send + 'static,
    ) -> Result<T, E> {
        let weight = bytes.clamp(self.largest / self.threads, self.largest);
        let lane = self.lanes.partition_point(|&(size, _)| size < bytes.min(self.largest));
        let room = self.lanes[lane].1.clone().acquire_many_owned(weight as u32).await;
        // The thread has the permit, as it goes on even if the client leaves.
        let done = tokio::task::spawn_blocking(move || {
            let _room = room.expect("a lane is never closed");
            work()
        });
        done.await
            .map_err(|_| RequestError::new(ErrorKind::Internal, "reading the request failed"))?
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use futures::future::join_all;
    use tokio::sync::{RwLock, mpsc};

    use super::*;

    #[tokio::test]
    async fn more_stuck_work_than_tokio_has_threads_holds_up_no_other_lane() {
        let (lanes, gate) = (Lanes::new(10, 6400, 2), Arc::new(RwLock::new(())));
        let (closed, started) = (gate.write().await, Arc::new(AtomicUsize::new(0)));
        let (starts, mut started_one) = mpsc::unbounded_channel();
        let stuck = (0..700).map(|_| {
            let (gate, started, starts) = (gate.clone(), started.clone(), starts.clone());
            lanes.run(80, move || {
                started.fetch_add(1, Ordering::Relaxed);
                starts.send(()).unwrap();
                drop(gate.blocking_read());
                Ok::<_, RequestError>(())
            })
        });
        let others = async {
            for _ in 0..2 {
                started_one.recv().await;
            }
            for bytes in [0, 10, 81, 6400, 9999] {
                lanes.run(bytes, || Ok::<_, RequestError>(())).await.unwrap();
            }
            assert_eq!(started.load(Ordering::Relaxed), 2);
            drop(closed);
        };
        tokio::join!(join_all(stuck), others);
        assert_eq!(started.load(Ordering::Relaxed), 700);
    }
}
