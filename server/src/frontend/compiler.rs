//! The threads that try and compile grammars, and the results of earlier trials.

use std::time::Duration;

use dashmap::DashMap;

use super::lanes::Lanes;

/// The grammars of the first lane, and of the last.
const SMALL_GRAMMAR_BYTES: usize = 2 << 10;

const LARGE_GRAMMAR_BYTES: usize = 128 << 10;

pub(crate) const MAX_THREADS_PER_LANE: usize = 4;

pub(crate) struct Compiler {
    pub(crate) trying: Lanes,
    pub(crate) compiling: Lanes,
    /// The results of trials, as agents send the same tools with every turn.
    pub(crate) tried: DashMap<blake3::Hash, Option<Duration>>,
}

impl Default for Compiler {
    fn default() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let threads = (cores / 2).clamp(1, MAX_THREADS_PER_LANE);
        let lanes = || Lanes::new(SMALL_GRAMMAR_BYTES, LARGE_GRAMMAR_BYTES, threads);
        Self { trying: lanes(), compiling: lanes(), tried: DashMap::new() }
    }
}
