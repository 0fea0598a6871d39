//! Workers that fail, and their replacements.

use terrace_kvcache::RankId;
use terrace_scheduler::Scheduler;

use super::Cluster;

impl Cluster {
    /// Fails these workers, counted over all pools, and every copy from or to them.
    pub fn lose(&mut self, core: &mut Scheduler, workers: &[usize]) {
        self.lost.extend(workers);
        core.lose(&self.ranks_of(workers));
    }

    /// Puts a new worker in the place of a lost one, unless the scheduler is not ready for that.
    pub fn restore(&mut self, core: &mut Scheduler, worker: usize) -> bool {
        core.restore(&self.ranks_of(&[worker])) && self.lost.remove(&worker)
    }

    fn ranks_of(&self, workers: &[usize]) -> Vec<RankId> {
        workers.iter().flat_map(|&worker| self.workers[worker].ranks.clone()).map(RankId).collect()
    }
}
