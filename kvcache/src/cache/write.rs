//! Copies blocks to the tiers below: as they are computed, as they are evicted, or on request.

use super::Cache;
use super::jobs::Source;
use crate::pool::Holder;
use crate::{BlockHash, BlockId, LoadPolicy, Purpose, RankId, Tier, WritePolicy};

/// Under write-back, a pool saves its coldest blocks ahead of need, until one in this many is
/// expendable. It then goes on to twice that, so that copies are large.
const RESERVE_SHARE: usize = 16;

impl Cache {
    /// Writes a request's computed blocks, from the first on, if the policy writes them now. They save
    /// computing this many `rows`.
    pub fn write_through(
        &mut self,
        rank: RankId,
        hashes: &[BlockHash],
        blocks: &[BlockId],
        rows: usize,
    ) {
        let tiers = self.writable(rank, Tier::Device, blocks.len() as f64 / rows.max(1) as f64);
        if self.policy.write == WritePolicy::Back || tiers.is_empty() {
            return;
        }
        let (device, all) = (self.device(rank), self.policy.write == WritePolicy::Through);
        let is_due = |id| !device.is_deleted(id) && (all || device.is_reused(id));
        let chain = hashes.iter().copied().zip(blocks.iter().copied());
        let chain: Vec<_> = chain.take_while(|&(_, id)| is_due(id)).collect();
        for tier in tiers {
            self.store(rank, Tier::Device, tier, &chain, usize::MAX);
        }
    }

    /// Starts to copy what the device has of a chain to the nearest tier, and ends hints' holds on it.
    pub fn start_demotion(&mut self, rank: RankId, hashes: &[BlockHash]) {
        let chain = self.on_device(rank, hashes);
        self.revoke_hints_on(rank, chain.iter().map(|&(_, block)| block).collect());
        let costs = &self.ranks[rank.index()].costs;
        let nearest =
            self.lower_tiers(rank).min_by_key(|&tier| !costs.takes_writes(self.now, tier));
        if let Some(tier) = nearest {
            self.store(rank, Tier::Device, tier, &chain, usize::MAX);
        }
    }

    /// Frees the device blocks of a chain that a lower tier has too, and that no one is using.
    pub fn finish_demotion(&mut self, rank: RankId, hashes: &[BlockHash]) {
        for (hash, block) in self.on_device(rank, hashes).into_iter().rev() {
            let is_saved = Tier::LOWER.iter().any(|&t| self.pool((rank, t)).find(&hash).is_some());
            if is_saved && !self.device(rank).is_held(block) {
                self.device_mut(rank).forget(block);
            }
        }
    }

    /// The device's blocks along a chain, with the tails and checkpoints that are kept on it.
    pub(super) fn on_device(
        &self,
        rank: RankId,
        hashes: &[BlockHash],
    ) -> Vec<(BlockHash, BlockId)> {
        let device = self.device(rank);
        let found = |hash| Some((hash, device.find(&hash).filter(|&id| !device.is_spare(id))?));
        self.along(rank, hashes).into_iter().filter_map(found).collect()
    }

    /// Whether `wanted` blocks of a pool can be allocated now with nothing lost that the policy
    /// would keep. If write-back is behind, it catches up.
    pub(super) fn make_room(&mut self, rank: RankId, tier: Tier, wanted: usize) -> bool {
        let pool = self.pool((rank, tier));
        if self.policy.write != WritePolicy::Back {
            return pool.available() >= wanted;
        }
        let below = self.writable(rank, tier, 1.0);
        let Some(&last) = below.last() else { return pool.available() >= wanted };
        let reserve = pool.occupancy().total().div_ceil(RESERVE_SHARE);
        let coming = pool.expendable() + pool.leaving();
        if coming < wanted + reserve {
            let pool = self.pool_mut((rank, tier));
            let mut victims: Vec<_> =
                (coming..wanted + 2 * reserve).map_while(|_| pool.spend()).collect();
            victims.reverse();
            // What a tier cannot take without losing blocks of its own goes on to the next.
            let mut rest = &victims[..];
            for next in below {
                let room =
                    if next == last { usize::MAX } else { self.pool((rank, next)).expendable() };
                rest = &rest[self.store(rank, tier, next, rest, room)..];
                self.make_room(rank, next, 0);
            }
            let victims: Vec<_> = victims.into_iter().map(|(_, id)| id).collect();
            self.pool_mut((rank, tier)).release(&victims, Holder::Copy);
        }
        self.pool((rank, tier)).expendable() >= wanted
    }

    /// The tiers beyond `tier` that are worth writing to, nearest first.
    fn writable(&self, rank: RankId, tier: Tier, blocks_per_row: f64) -> Vec<Tier> {
        let (costs, always) =
            (&self.ranks[rank.index()].costs, self.policy.load == LoadPolicy::Always);
        let all = std::iter::once(Tier::Device).chain(self.lower_tiers(rank));
        let beyond = all.skip_while(|&other| other != tier).skip(1);
        let pays = |tier| always || costs.write_pays(self.now, tier, blocks_per_row);
        beyond.filter(|&tier| costs.takes_writes(self.now, tier) && pays(tier)).collect()
    }

    /// Copies the blocks of `chain` that `to` lacks, at most `room`, and counts the others as just
    /// used there. Returns how many leading blocks are there or on their way.
    pub(super) fn store(
        &mut self,
        rank: RankId,
        from: Tier,
        to: Tier,
        chain: &[(BlockHash, BlockId)],
        room: usize,
    ) -> usize {
        let pool = self.pool_mut((rank, to));
        let there: Vec<_> = chain.iter().map(|(hash, _)| pool.claimant(hash)).collect();
        let kept: Vec<_> = there.iter().flatten().copied().collect();
        let before = pool.expendable();
        pool.hold(&kept, Holder::Copy);
        let room = room.saturating_sub(before - pool.expendable());

        let (mut copies, mut targets, mut sources) = (Vec::new(), Vec::new(), Vec::new());
        for (&(hash, source), there) in chain.iter().zip(there) {
            let copy = match there {
                Some(copy) => copy,
                None if targets.len() == room => break,
                None => {
                    let Some(copy) = self.pool_mut((rank, to)).allocate(Holder::Copy) else {
                        break;
                    };
                    targets.push((hash, copy));
                    sources.push(Source::Pool((rank, from), source));
                    copy
                }
            };
            if self.pool((rank, from)).is_reused(source) {
                self.pool_mut((rank, to)).note_reuse(copy);
            }
            copies.push(copy);
        }
        let (stored, pool) = (copies.len(), self.pool_mut((rank, to)));
        pool.release(&kept[stored - targets.len()..], Holder::Copy);
        if targets.is_empty() {
            pool.release(&copies, Holder::Copy);
            return stored;
        }
        let is_old = |&(_, copy): &(_, &BlockId)| to == Tier::Disk && pool.is_complete(*copy);
        let reused = chain.iter().zip(&copies).filter(is_old).map(|(block, _)| block.0).collect();
        let job = self.open_job(Purpose::Offload, (rank, to), copies, targets);
        self.pin(job, (rank, from), chain[..stored].iter().map(|&(_, id)| id).collect());
        self.send(job, sources);
        self.transfers.last_mut().expect("the job has targets").reused = reused;
        self.seal(job);
        stored
    }
}
