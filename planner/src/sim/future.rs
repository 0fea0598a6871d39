//! Tells the cache which request of the trace next needs a block.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use terrace_kvcache::{BlockHash, Oracle};
use terrace_traces::Trace;

use super::block_hashes;

/// Only one thread uses it. It is atomic because the cache and the clients both refer to it.
#[derive(Debug)]
pub(super) struct Future {
    /// For each block of the trace: the requests that have it, and how many of them have passed.
    users: Vec<(Vec<u32>, AtomicUsize)>,
    passed: Vec<AtomicBool>,
}

impl Future {
    pub(super) fn new(trace: &Trace) -> Self {
        let mut users: Vec<(Vec<u32>, _)> = Vec::new();
        users.resize_with(trace.distinct_blocks(), Default::default);
        for (index, request) in (0..).zip(trace.requests()) {
            request.blocks.iter().for_each(|block| users[block.index()].0.push(index));
        }
        Self { users, passed: trace.requests().iter().map(|_| AtomicBool::new(false)).collect() }
    }

    /// Notes that a request has taken what it will from the cache.
    pub(super) fn pass(&self, request: usize) {
        self.passed[request].store(true, Relaxed);
    }
}

impl Oracle for Future {
    fn next_use(&self, hash: &BlockHash) -> u64 {
        let Some((block, position)) = block_hashes::origin(hash) else { return u64::MAX };
        let (users, skipped) = &self.users[block];
        while let Some(&user) = users.get(skipped.load(Relaxed)) {
            if !self.passed[user as usize].load(Relaxed) {
                return u64::from(user) << 32 | u64::from(position);
            }
            skipped.fetch_add(1, Relaxed);
        }
        u64::MAX
    }
}
