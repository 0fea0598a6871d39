//! The books of a rank whose memory is lost, and later replaced.

use super::Cache;
use crate::{Place, RankId, Tier};

impl Cache {
    /// Forgets what a rank's device and host hold, and what it held for others. Its disk stays.
    pub fn lose(&mut self, rank: RankId) {
        self.lose_loan(rank);
        self.wipe(rank);
    }

    /// Whether no step, copy or hold refers to a lost rank's memory any more.
    pub fn is_abandoned(&mut self, rank: RankId) -> bool {
        self.revoke_holds(|hold| hold.rank == rank);
        let pins = self.jobs.values().flat_map(|job| &job.pins);
        let mut remote = pins.filter(|((_, tier), _)| *tier == Tier::Remote).flat_map(|pin| &pin.1);
        [Tier::Device, Tier::Host].iter().all(|&tier| self.occupancy(rank, tier).held == 0)
            && remote.all(|&id| self.lenders.locate(id).0 != Place::Lent(rank))
    }

    /// Gives a rank that [is abandoned](Self::is_abandoned) empty memory.
    pub fn restore(&mut self, rank: RankId) {
        // The steps that were in flight at the loss have published blocks since.
        self.wipe(rank);
        self.renew_loan(rank);
    }

    fn wipe(&mut self, rank: RankId) {
        self.pool_mut((rank, Tier::Device)).forget_all();
        self.pool_mut((rank, Tier::Host)).forget_all();
        self.pool_mut((rank, Tier::Disk)).forget_duplication();
        self.remote.forget_duplication();
    }
}
