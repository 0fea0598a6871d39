//! Makes room in a pool, and passes what it evicts on to the next tier if that is worth the copy.
//!
//! A lower tier keeps *duplicates* of a device's blocks for as long as it has nothing better to do
//! with the room, so that the device can evict them at once. When its own victims are likely to be
//! needed, it drops the duplicates first, and the sizes of the tiers add up.

use super::{Cache, PoolId};
use crate::cost::Direction;
use crate::pool::{End, Holder, Victim};
use crate::{BlockId, LoadPolicy, RankId, Tier};

/// A pool passes blocks on ahead of need, until one in this many is expendable. It then goes on by as
/// much again, so that copies are large.
const RESERVE_SHARE: usize = 32;
/// A copy ahead of need seldom delays anyone, so it counts as this share of its time.
const AHEAD_COST: f64 = 0.125;
/// Blocks with less than this chance of a hit are never kept in place of a duplicate. On a disk the
/// duplicates also serve other servers, and the next start.
const LEAST_CHANCE_TO_KEEP: f64 = 0.02;
const LEAST_CHANCE_TO_KEEP_ON_DISK: f64 = 0.1;

/// How soon the room of a victim is needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Urgency {
    /// No one waits for it yet.
    Ahead,
    /// A request would wait for its copy.
    Now,
    /// There is no time for a copy.
    TooLate,
}

/// What a lower tier may give up for new blocks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Displace {
    /// Only blocks that are not worth keeping in place of a duplicate.
    Unlikely,
    /// Duplicates, and blocks whose eviction key is at least this.
    From(f64),
    Any,
}

impl Cache {
    /// Starts the copies after which up to `wanted` device blocks can be allocated at once.
    pub fn prepare_device_room(&mut self, rank: RankId, wanted: usize) {
        if self.has_tiers(rank) {
            self.make_device_room(rank, wanted);
        }
    }

    /// About the device blocks that can be allocated with no wait. Those that a queued request needs
    /// are not passed on ahead of need.
    pub fn device_room_now(&mut self, rank: RankId) -> usize {
        let at = (rank, Tier::Device);
        let victim = self.has_tiers(rank).then(|| self.victim(at)).flatten();
        match victim.is_some_and(|victim| self.judge(rank).is_awaited(victim.segment)) {
            true => self.pool(at).expendable(),
            false => self.pool(at).available(),
        }
    }

    /// Whether `wanted` device blocks can be allocated now. If not, copies may be about to free them.
    pub(super) fn make_device_room(&mut self, rank: RankId, wanted: usize) -> bool {
        let at = (rank, Tier::Device);
        while let lacking @ 1.. = wanted.saturating_sub(self.expendable_soon(at)) {
            let Some(victim) = self.victim(at) else { break };
            if !self.takes_back_for(rank, &victim) {
                self.give_up(at, &victim, lacking, Urgency::Now);
            }
        }
        self.refill_reserve(at, wanted, 0);
        self.pool(at).expendable() >= wanted
    }

    /// How many of `wanted` blocks of a lower tier can be allocated now. It waits for no copy.
    pub(super) fn make_room(&mut self, at: PoolId, wanted: usize, displace: Displace) -> usize {
        while let lacking @ 1.. = wanted.saturating_sub(self.pool(at).expendable()) {
            let victim = self.victim(at);
            if victim.is_none_or(|victim| self.is_worth_keeping(at, &victim)) {
                // The device keeps the newest longest, and the next start wants them most.
                let end = match displace {
                    Displace::Unlikely if at.1 == Tier::Disk && victim.is_none() => End::Oldest,
                    Displace::Unlikely => break,
                    _ => End::Newest,
                };
                if self.pool_mut(at).spend_duplicates(lacking, end) > 0 {
                    continue;
                }
            }
            let Some(victim) = victim else { break };
            // The caller had better go to the next tier itself than have this one lose its victim.
            if let Displace::From(key) = displace
                && (victim.key < key || self.would_lose(at, &victim))
            {
                break;
            }
            self.give_up(at, &victim, lacking, Urgency::TooLate);
        }
        if displace != Displace::Unlikely {
            let peak = self.pool_mut(at).note_demand(wanted);
            self.refill_reserve(at, wanted, peak);
        }
        self.pool(at).expendable().min(wanted)
    }

    /// Whether writing `blocks` blocks of a victim to a tier is expected to save more time than it
    /// costs.
    pub(super) fn write_pays(
        &self,
        (rank, tier): PoolId,
        victim: &Victim,
        blocks: usize,
        urgency: Urgency,
    ) -> bool {
        let (costs, judge) = (&self.ranks[rank.index()].costs, self.judge(rank));
        if urgency == Urgency::TooLate || !costs.takes_writes(self.now, tier) {
            return false;
        }
        let weighed = judge.saving(victim.segment).zip(costs.compute);
        let Some((saving, compute)) = weighed.filter(|_| self.policy.load != LoadPolicy::Always)
        else {
            return true;
        };
        let share = if urgency == Urgency::Ahead { AHEAD_COST } else { 1.0 };
        let gain = (saving - costs.block_time(Direction::Load, tier)) * blocks as f64;
        let delay = costs.copy_time(self.now, Direction::Write, tier, blocks) - compute.backlog;
        judge.chance(victim.segment, &victim.first) * gain > share * delay.max(0.0)
    }

    /// The same for any part of a victim. It is weighed as a whole, or the copy of its tail would make
    /// its head seem not worth the wait.
    fn is_worth_writing(&self, to: PoolId, victim: &Victim, urgency: Urgency) -> bool {
        let blocks = self.judge(to.0).blocks_at_stake(victim.segment).max(victim.len);
        self.write_pays(to, victim, blocks, urgency)
    }

    /// Has the nearest of `tiers` that can take them keep a victim's blocks, and spends them.
    pub(super) fn pass_on(
        &mut self,
        at: PoolId,
        (victim, blocks): (&Victim, &[BlockId]),
        tiers: impl Iterator<Item = PoolId>,
        urgency: Urgency,
    ) {
        let chain = self.pool_mut(at).spend(blocks);
        let mut lacking = chain.clone();
        for (index, to) in tiers.enumerate() {
            let pays = !lacking.is_empty() && self.is_worth_writing(to, victim, urgency);
            let room = |cache: &mut Self, wanted| match pays {
                true => cache.make_room(to, wanted, Displace::From(victim.key)),
                false => 0,
            };
            if index > 0 && at.1 == Tier::Device {
                // `store` does the same for those that no nearer tier has taken.
                let mut later = lacking.iter().map(|&(_, id)| id).peekable();
                let placed = chain.iter().filter(|(_, id)| later.next_if_eq(id).is_none());
                self.note_departure(at, to, &placed.copied().collect::<Vec<_>>());
            }
            lacking = self.store(at, to, &lacking, false, room);
        }
        let held: Vec<_> = chain.into_iter().map(|(_, id)| id).collect();
        self.pool_mut(at).release(&held, Holder::Copy);
    }

    /// The rank whose own tiers take a victim of this pool: that on which it is likely to be needed.
    pub(super) fn home_rank(&self, (rank, tier): PoolId, victim: &Victim) -> RankId {
        self.tree.rank_of(victim.segment).filter(|_| tier == Tier::Remote).unwrap_or(rank)
    }

    /// Whether a pool tells the copies of a device's blocks from its others. A disk, which others may
    /// share, treats all alike until there is evidence to go by.
    pub(super) fn marks_duplicates(&self, (rank, tier): PoolId) -> bool {
        self.policy.write.passes_on() && (tier != Tier::Disk || self.judge(rank).has_evidence())
    }

    /// Evicts up to `most` blocks of a victim.
    fn give_up(&mut self, at: PoolId, victim: &Victim, most: usize, urgency: Urgency) {
        let mut tiers = self.next_tiers(at, victim).peekable();
        let (pool, judge) = self.judged(at);
        if tiers.peek().is_none() {
            return pool.drop_next(victim, most, &judge);
        }
        let blocks = pool.next_to_go(victim, most, &judge);
        self.pass_on(at, (victim, &blocks), tiers, urgency);
    }

    /// Passes blocks on until there is a reserve of at least `least` beside those that are `wanted`.
    fn refill_reserve(&mut self, at: PoolId, wanted: usize, least: usize) {
        let total = self.pool(at).occupancy().total();
        let batch = total.div_ceil(RESERVE_SHARE);
        let goal = wanted + least.min(total / 2).max(batch);
        if self.expendable_soon(at) >= goal || !self.has_tiers(at.0) {
            return;
        }
        while let lacking @ 1.. = (goal + batch).saturating_sub(self.expendable_soon(at)) {
            let Some(victim) = self.victim(at) else { return };
            let (judge, mut tiers) = (self.judge(at.0), self.next_tiers(at, &victim));
            let is_saved = tiers.clone().any(|to| {
                self.pool(to).claimant(&victim.first).is_some()
                    || self.is_worth_writing(to, &victim, Urgency::Ahead)
            });
            // Blocks that no tier will take stay for as long as they can.
            let stays =
                !is_saved && judge.chance(victim.segment, &victim.first) >= LEAST_CHANCE_TO_KEEP;
            if tiers.next().is_none() || stays || judge.is_awaited(victim.segment) {
                return;
            }
            let made_way = match at.1 {
                Tier::Device => self.takes_back_for(at.0, &victim),
                _ => {
                    self.is_worth_keeping(at, &victim)
                        && self.pool_mut(at).spend_duplicates(lacking, End::Newest) > 0
                }
            };
            if !made_way {
                self.give_up(at, &victim, lacking, Urgency::Ahead);
            }
        }
    }

    /// The pools that a victim of this one could go to, nearest first.
    fn next_tiers(
        &self,
        at: PoolId,
        victim: &Victim,
    ) -> impl Iterator<Item = PoolId> + Clone + use<> {
        let (rank, passes_on) = (self.home_rank(at, victim), self.policy.write.passes_on());
        let all = std::iter::once(Tier::Device).chain(self.lower_tiers(rank));
        let below = all.skip_while(move |&tier| tier != at.1).skip(1);
        below.filter(move |_| passes_on).map(move |tier| (rank, tier))
    }

    /// Whether a victim that is evicted now would be lost, though the next tier should have it.
    fn would_lose(&self, at: PoolId, victim: &Victim) -> bool {
        let mut tiers = self.next_tiers(at, victim);
        tiers.clone().all(|to| self.pool(to).claimant(&victim.first).is_none())
            && tiers.any(|to| self.is_worth_writing(to, victim, Urgency::Now))
    }

    /// Whether a victim of a lower tier is worth the copy that dropping a duplicate may cause.
    fn is_worth_keeping(&self, (rank, tier): PoolId, victim: &Victim) -> bool {
        let (costs, judge) = (&self.ranks[rank.index()].costs, self.judge(rank));
        let chance = judge.chance(victim.segment, &victim.first);
        let [load, write] =
            [Direction::Load, Direction::Write].map(|way| costs.block_time(way, tier));
        chance
            >= (if tier == Tier::Disk {
                LEAST_CHANCE_TO_KEEP_ON_DISK
            } else {
                LEAST_CHANCE_TO_KEEP
            })
            && self.marks_duplicates((rank, tier))
            && judge
                .saving(victim.segment)
                .is_none_or(|it| chance * (it - load) > AHEAD_COST * write)
    }

    /// The blocks of a pool that are expendable, or will be once their copies have ended.
    fn expendable_soon(&self, at: PoolId) -> usize {
        self.pool(at).expendable() + self.pool(at).leaving()
    }

    fn victim(&mut self, at: PoolId) -> Option<Victim> {
        let (pool, judge) = self.judged(at);
        pool.victim(&judge)
    }
}
