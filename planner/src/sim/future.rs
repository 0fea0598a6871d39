//! Tells the cache when a request of the run next needs a block.

use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use rustc_hash::FxHashMap;
use terrace_kvcache::{BlockHash, NextUse, Oracle};
use terrace_loadgen::block_hashes;
use terrace_loadgen::timetable::Timetable;
use terrace_traces::Trace;

#[derive(Debug)]
struct Known {
    timetable: Timetable,
    /// The next use of each group in each pass, for as long as the timetable stays the same.
    uses: FxHashMap<(usize, u32), Option<Duration>>,
}

#[derive(Debug)]
pub(super) struct Future {
    /// The group of each of the trace's blocks. Those of a group are in the same requests.
    groups: Vec<u32>,
    /// The positions of those requests in the trace.
    users: Vec<Vec<u32>>,
    /// The requests in a pass.
    requests: usize,
    /// Only one thread uses it. It has a lock because the cache and the clients both refer to it.
    known: Mutex<Known>,
}

impl Future {
    pub(super) fn new(trace: &Trace, timetable: Timetable) -> Self {
        let mut by_block = vec![Vec::new(); trace.distinct_blocks()];
        for (position, request) in (0..).zip(trace.requests()) {
            request.blocks.iter().for_each(|block| by_block[block.index()].push(position));
        }
        let (mut groups, mut users) = (Vec::new(), Vec::new());
        for requests in by_block {
            if users.last() != Some(&requests) {
                users.push(requests);
            }
            groups.push(users.len() as u32 - 1);
        }
        let known = Mutex::new(Known { timetable, uses: FxHashMap::default() });
        Self { groups, users, requests: trace.requests().len(), known }
    }

    /// Changes the timetable.
    pub(super) fn update(&self, change: impl FnOnce(&mut Timetable)) {
        let mut known = self.known();
        change(&mut known.timetable);
        known.uses.clear();
    }

    fn known(&self) -> MutexGuard<'_, Known> {
        self.known.lock().expect("a panic ends the simulation")
    }
}

impl Oracle for Future {
    fn next_use(&self, hash: &BlockHash) -> Option<NextUse> {
        let (block, row) = block_hashes::origin(hash)?;
        let (pass, group) = (block / self.groups.len(), self.groups[block % self.groups.len()]);
        let Known { timetable, uses } = &mut *self.known();
        let at = *uses.entry((pass, group)).or_insert_with(|| {
            let numbers = self.users[group as usize].iter().map(|&it| it as usize);
            numbers.filter_map(|position| timetable.time(pass * self.requests + position)).min()
        });
        Some(NextUse { at: at?, row: row as usize })
    }
}
