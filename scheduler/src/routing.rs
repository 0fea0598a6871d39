//! The policies for choosing the rank of a request.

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
