//! Tells the cache which request of the run next needs a block.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use rustc_hash::FxHashMap;
use terrace_kvcache::{BlockHash, Oracle};
use terrace_loadgen::workload::Workload;

use super::block_hashes;
use super::observer::Observer;

/// The numbers of a run's requests, in the order in which they reached the scheduler.
pub(super) struct Rehearsal<'a> {
    pub(super) order: Vec<usize>,
    /// That of the run itself, who may interrupt.
    pub(super) observer: &'a dyn Observer,
}

impl Observer for Rehearsal<'_> {
    fn is_interrupted(&self) -> bool {
        self.observer.is_interrupted()
    }

    fn entered(&mut self, request: usize) {
        self.order.push(request);
    }
}

/// Only one thread uses it. It is atomic because the cache and the clients both refer to it.
#[derive(Debug)]
pub(super) struct Future {
    /// Each request's place in the order of the run.
    places: FxHashMap<usize, u32>,
    /// For each block of each pass: the places that have it, and how many of them have passed.
    users: Vec<(Vec<u32>, AtomicUsize)>,
    passed: Vec<AtomicBool>,
}

impl Future {
    /// For a run that sends these requests in this order.
    pub(super) fn new(workload: &Workload, order: &[usize]) -> Self {
        let passes = order.iter().max().map_or(0, |&last| workload.pass(last) + 1);
        let mut users: Vec<(Vec<u32>, _)> = Vec::new();
        users.resize_with(passes * workload.trace().distinct_blocks(), Default::default);
        for (place, &number) in (0..).zip(order) {
            let first_id = block_hashes::first_id(workload, number);
            for block in &workload.request(number).blocks {
                users[first_id + block.index()].0.push(place);
            }
        }
        Self {
            places: order.iter().copied().zip(0..).collect(),
            users,
            passed: order.iter().map(|_| AtomicBool::new(false)).collect(),
        }
    }

    /// Notes that a request has taken what it will from the cache.
    pub(super) fn pass(&self, request: usize) {
        if let Some(&place) = self.places.get(&request) {
            self.passed[place as usize].store(true, Relaxed);
        }
    }
}

impl Oracle for Future {
    fn next_use(&self, hash: &BlockHash) -> u64 {
        let Some((block, position)) = block_hashes::origin(hash) else { return u64::MAX };
        let Some((users, skipped)) = self.users.get(block) else { return u64::MAX };
        while let Some(&user) = users.get(skipped.load(Relaxed)) {
            if !self.passed[user as usize].load(Relaxed) {
                return u64::from(user) << 32 | u64::from(position);
            }
            skipped.fetch_add(1, Relaxed);
        }
        u64::MAX
    }
}
