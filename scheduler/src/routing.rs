//! The policies for choosing the rank of a request.

/// A token of context that a rank holds weighs this many times less than one that it must compute.
const CONTEXT_DISCOUNT: usize = 16;
/// A request weighs this many tokens of context, beside its prompt.
const REQUEST_TOKENS: usize = 1024;

/// How to choose among the ranks of a pool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
pub enum Routing {
    /// The least work: the uncached part of the prompt, plus the worker's load
    #[default]
    CacheAware,
    /// The least load, whatever is cached
    LeastLoaded,
    /// Each in turn
    RoundRobin,
}

/// What a rank has been given and has not finished.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RankLoad {
    /// The uncached prompt tokens of the requests that have no first token yet.
    pub backlog: usize,
    /// The prompt tokens of all its requests.
    pub context: usize,
    /// Those requests.
    pub requests: usize,
}

impl Routing {
    /// What a request costs on a rank with `load`, where its prompt is `work` tokens to compute. The
    /// cheapest rank gets it, and of equals the one that has waited longest for a request.
    pub fn cost(self, load: RankLoad, work: impl FnOnce() -> usize) -> usize {
        let load =
            load.backlog + (load.context + load.requests * REQUEST_TOKENS) / CONTEXT_DISCOUNT;
        match self {
            Self::CacheAware => work() + load,
            Self::LeastLoaded => load,
            Self::RoundRobin => 0,
        }
    }
}
