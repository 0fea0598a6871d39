//! A thread pool for the hundreds of short parallel loops in one step.
//!
//! Waking a sleeping thread takes longer than many of those loops, so helpers spin for a moment
//! before they sleep. The caller works too and waits only for tasks that were claimed, so a helper
//! that the operating system has set aside delays nothing. Neither rayon's pool nor candle's, which
//! is one for the process and waits for every thread, does both.
//!
//! Each thread starts on a run of consecutive tasks, so that it can prefetch from one into the next.

use std::marker::PhantomData;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam::utils::CachePadded;

/// How long an idle helper stays awake.
const SPIN: Duration = Duration::from_micros(500);
/// How long a waiting thread keeps its core to itself.
const BUSY: Duration = Duration::from_micros(10);

struct Job<'a> {
    run: &'a (dyn Fn(usize) + Sync),
}

/// The unclaimed tasks of one thread: the first in the low half, and their end in the high half.
#[derive(Default)]
struct Share(AtomicU64);

impl Share {
    fn set(&self, tasks: Range<usize>) {
        self.0.store(tasks.start as u64 | (tasks.end as u64) << 32, Release);
    }

    /// Its owner claims from the front, and other threads from the back.
    fn claim(&self, is_owner: bool) -> Option<usize> {
        let halves = |tasks: u64| (tasks as u32, (tasks >> 32) as u32);
        let shrink = |tasks| {
            let (first, end) = halves(tasks);
            (first < end).then(|| if is_owner { tasks + 1 } else { tasks - (1 << 32) })
        };
        let (first, end) = halves(self.0.fetch_update(Acquire, Relaxed, shrink).ok()?);
        Some(if is_owner { first } else { end - 1 } as usize)
    }
}

#[derive(Default)]
struct Board {
    job: AtomicPtr<Job<'static>>,
    /// How many jobs have been posted.
    posted: CachePadded<AtomicUsize>,
    shares: Vec<CachePadded<Share>>,
    unfinished: CachePadded<AtomicUsize>,
    panicked: AtomicBool,
    closed: AtomicBool,
}

impl Board {
    /// Runs the tasks of thread `own`, and then those that others have left.
    fn work(&self, own: usize) {
        let mut done = 0;
        for share in (own..self.shares.len()).chain(0..own) {
            while let Some(task) = self.shares[share].claim(share == own) {
                // SAFETY: a claim was made after the job was posted, and `Threads::run` keeps the
                // job alive until every claimed task is reported as finished.
                let job = unsafe { &*self.job.load(Relaxed) };
                if catch_unwind(AssertUnwindSafe(|| (job.run)(task))).is_err() {
                    self.panicked.store(true, Relaxed);
                }
                done += 1;
            }
            if done > 0 {
                self.unfinished.fetch_sub(std::mem::take(&mut done), Release);
            }
        }
    }

    fn help(&self, own: usize) {
        while !self.closed.load(Relaxed) {
            let seen = self.posted.load(Acquire);
            self.work(own);
            let is_needed = || self.posted.load(Relaxed) != seen || self.closed.load(Relaxed);
            if !spin_until(is_needed, SPIN) {
                thread::park();
            }
        }
    }
}

/// Waits for `is_done` without sleeping, and says whether it came within about `limit`.
fn spin_until(is_done: impl Fn() -> bool, limit: Duration) -> bool {
    let start = Instant::now();
    while !is_done() {
        match start.elapsed() {
            waited if waited < BUSY => std::hint::spin_loop(),
            waited if waited < limit => thread::yield_now(),
            _ => return false,
        }
    }
    true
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
        let shares = (0..count).map(|_| CachePadded::default()).collect();
        let board = Arc::new(Board { shares, ..Board::default() });
        let mut pool = Self { board, helpers: Vec::new(), _one_caller: PhantomData };
        for index in 1..count {
            let board = Arc::clone(&pool.board);
            let helper = thread::Builder::new().name(format!("terrace-cpu-{index}"));
            pool.helpers.push(helper.spawn(move || board.help(index))?);
        }
        Ok(pool)
    }

    /// No pool at all, for work that is itself one task.
    pub(crate) fn caller_only() -> Self {
        Self { board: Arc::default(), helpers: Vec::new(), _one_caller: PhantomData }
    }

    /// The threads that compute, the caller included.
    pub(crate) fn count(&self) -> usize {
        self.helpers.len() + 1
    }

    /// Calls `run` once with each number below `tasks`.
    pub(crate) fn run(&self, tasks: usize, run: impl Fn(usize) + Sync) {
        if tasks <= 1 || self.helpers.is_empty() {
            return (0..tasks).for_each(run);
        }
        let (board, job) = (&self.board, Job { run: &run });
        board.job.store(std::ptr::from_ref(&job).cast_mut().cast(), Relaxed);
        board.unfinished.store(tasks, Relaxed);
        assert!(u32::try_from(tasks).is_ok());
        let sharing = board.shares.len().min(tasks);
        for (index, share) in board.shares[..sharing].iter().enumerate() {
            share.set(index * tasks / sharing..(index + 1) * tasks / sharing);
        }
        board.posted.fetch_add(1, Release);
        self.helpers[..sharing - 1].iter().for_each(|helper| helper.thread().unpark());
        board.work(0);
        spin_until(|| board.unfinished.load(Acquire) == 0, Duration::MAX);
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
