//! A thread pool for the hundreds of short parallel loops in one step.
//!
//! Waking a sleeping thread takes longer than many of those loops, so helpers spin for a moment
//! before they sleep. The caller works too and waits only for tasks that were claimed, so a helper
//! that the operating system has set aside delays nothing. Neither rayon's pool nor candle's, which
//! is one for the process and waits for every thread, does both.

use std::marker::PhantomData;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam::utils::{Backoff, CachePadded};

/// How long an idle helper stays awake.
const SPIN: Duration = Duration::from_micros(500);

struct Job<'a> {
    tasks: usize,
    run: &'a (dyn Fn(usize) + Sync),
}

#[derive(Default)]
struct Board {
    job: AtomicPtr<Job<'static>>,
    unclaimed: CachePadded<AtomicUsize>,
    unfinished: CachePadded<AtomicUsize>,
    panicked: AtomicBool,
    closed: AtomicBool,
}

impl Board {
    /// Runs tasks until none is left to claim, and says whether there was any.
    fn work(&self) -> bool {
        let mut worked = false;
        while let Ok(left) =
            self.unclaimed.fetch_update(Acquire, Relaxed, |left| left.checked_sub(1))
        {
            // SAFETY: a claim was made after the job was posted, and `Threads::run` keeps the job
            // alive until every claimed task is finished.
            let job = unsafe { &*self.job.load(Relaxed) };
            if catch_unwind(AssertUnwindSafe(|| (job.run)(job.tasks - left))).is_err() {
                self.panicked.store(true, Relaxed);
            }
            self.unfinished.fetch_sub(1, Release);
            worked = true;
        }
        worked
    }

    fn help(&self) {
        while !self.closed.load(Relaxed) {
            let (idle_since, backoff) = (Instant::now(), Backoff::new());
            while !self.work() && !self.closed.load(Relaxed) {
                if backoff.is_completed() && idle_since.elapsed() > SPIN {
                    thread::park();
                    break;
                }
                backoff.snooze();
            }
        }
    }
}

/// Not `Sync`: it runs one loop at a time.
pub(crate) struct Threads {
    board: Arc<Board>,
    helpers: Vec<JoinHandle<()>>,
    _one_caller: PhantomData<std::cell::Cell<()>>,
}

impl Threads {
    /// `count` includes the calling thread.
    pub(crate) fn new(count: usize) -> std::io::Result<Self> {
        let mut pool =
            Self { board: Arc::default(), helpers: Vec::new(), _one_caller: PhantomData };
        for index in 1..count {
            let board = Arc::clone(&pool.board);
            let helper = thread::Builder::new().name(format!("terrace-cpu-{index}"));
            pool.helpers.push(helper.spawn(move || board.help())?);
        }
        Ok(pool)
    }

    /// Calls `run` once with each number below `tasks`.
    pub(crate) fn run(&self, tasks: usize, run: impl Fn(usize) + Sync) {
        if tasks <= 1 || self.helpers.is_empty() {
            return (0..tasks).for_each(run);
        }
        let (board, job) = (&self.board, Job { tasks, run: &run });
        board.job.store(std::ptr::from_ref(&job).cast_mut().cast(), Relaxed);
        board.unfinished.store(tasks, Relaxed);
        board.unclaimed.store(tasks, Release);
        self.helpers.iter().take(tasks - 1).for_each(|helper| helper.thread().unpark());
        board.work();
        let backoff = Backoff::new();
        while board.unfinished.load(Acquire) > 0 {
            backoff.snooze();
        }
        assert!(!board.panicked.swap(false, Relaxed), "a kernel panicked");
    }

    /// Calls `run` with the index and contents of each chunk of `out`.
    pub(crate) fn chunks<T: Send>(
        &self,
        out: &mut [T],
        size: usize,
        run: impl Fn(usize, &mut [T]) + Sync,
    ) {
        let len = out.len();
        let out = Disjoint::new(out);
        self.run(len.div_ceil(size), |index| {
            // SAFETY: each task has a chunk of its own.
            run(index, unsafe { out.slice(index * size..len.min((index + 1) * size)) });
        });
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.board.closed.store(true, Relaxed);
        for helper in self.helpers.drain(..) {
            helper.thread().unpark();
            let _ = helper.join();
        }
    }
}

/// A slice that several tasks write different parts of.
pub(crate) struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    _borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: it hands each element to one thread at a time, by the contract of `slice`.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub(crate) fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), len: slice.len(), _borrow: PhantomData }
    }

    /// # Safety
    /// No two live slices may overlap.
    #[inline(always)]
    pub(crate) unsafe fn slice(&self, range: Range<usize>) -> &'a mut [T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is in bounds, and the caller has it to itself.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_exactly_once_also_after_the_helpers_slept() {
        let threads = Threads::new(4).unwrap();
        for round in 0..300 {
            let mut counts = vec![0; round % 40];
            threads.chunks(&mut counts, 3, |index, chunk| {
                chunk.iter_mut().for_each(|c| *c += index + 1)
            });
            assert!(counts.iter().enumerate().all(|(at, &count)| count == at / 3 + 1));
            if round % 100 == 0 {
                thread::sleep(4 * SPIN);
            }
        }
    }

    #[test]
    #[should_panic(expected = "a kernel panicked")]
    fn a_panic_reaches_the_caller() {
        Threads::new(2).unwrap().run(8, |task| assert_ne!(task, 5));
    }
}
