//! Which requests of a trace wait for which, by their numbers in any pass.

use terrace_traces::Trace;

#[derive(Debug, Clone)]
pub(crate) struct Turns {
    /// The requests in a pass.
    count: usize,
    /// Each request and a turn that follows it, sorted.
    pairs: Vec<(usize, usize)>,
    /// The first request of each request's conversation. Empty if the trace has no turns.
    firsts: Vec<usize>,
}

impl Turns {
    pub(crate) fn new(trace: &Trace) -> Self {
        let (requests, mut firsts) = (trace.requests(), Vec::new());
        let before = |request: usize| requests[request].follows.map(|follows| follows.request);
        let mut pairs: Vec<_> =
            (0..requests.len()).filter_map(|turn| Some((before(turn)?, turn))).collect();
        pairs.sort_unstable();
        for request in (0..requests.len()).take_while(|_| !pairs.is_empty()) {
            firsts.push(before(request).map_or(request, |before| firsts[before]));
        }
        Self { count: requests.len(), pairs, firsts }
    }

    /// The first request of the conversation of `request`.
    pub(crate) fn first_of(&self, request: usize) -> usize {
        let position = request % self.count;
        self.firsts.get(position).map_or(request, |first| request - position + first)
    }

    /// The turns that wait for the answer to `request`.
    pub(crate) fn after(&self, request: usize) -> impl Iterator<Item = usize> {
        let position = request % self.count;
        let pairs = &self.pairs[self.pairs.partition_point(|&(before, _)| before < position)..];
        let own = pairs.iter().take_while(move |(before, _)| *before == position);
        own.map(move |(_, turn)| request - position + turn)
    }

    /// The requests of the conversation that `first` starts, in order.
    pub(crate) fn conversation(&self, first: usize) -> Vec<usize> {
        let (mut all, mut visited) = (vec![first], 0);
        while let Some(&request) = all.get(visited) {
            all.extend(self.after(request));
            visited += 1;
        }
        all.sort_unstable();
        all
    }
}
