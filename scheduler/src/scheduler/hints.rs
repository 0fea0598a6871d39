//! Moves a chain of blocks because someone expects it to be needed, or not to be.

use std::sync::Arc;
use std::time::Duration;

use terrace_kvcache::{BlockHash, Cache, Need, Paused, Prefetching, RankId, Tier};

use super::{Scheduler, Timer};
use crate::hint::{Hint, HintId, HintRefusal, MAX_HINTS};
use crate::{Command, Prefetch};

/// A conversation is expected back after this share of its usual pause.
const EARLY: f64 = 0.75;
/// The hashes that are kept for the conversations that are expected, which take 32 bytes each.
const MAX_EXPECTED_ROWS: usize = 1 << 22;

/// A hint in progress.
#[derive(Debug)]
pub(crate) struct Pending {
    /// `None` if it is the scheduler's own.
    id: Option<HintId>,
    hint: Hint,
    need: Need,
    hashes: Arc<Vec<BlockHash>>,
    ranks: Vec<RankId>,
    /// Its transfers have been asked for.
    started: bool,
    /// So have those that take it on from the device to where it is pinned.
    pinning: bool,
}

impl Scheduler {
    /// Starts on a hint about the chain `hashes`. [`Command::HintDone`] reports its end.
    pub fn hint(&mut self, hint: Hint, hashes: Arc<Vec<BlockHash>>) -> Result<HintId, HintRefusal> {
        let ranks: Vec<_> = match hint {
            Hint::Prefetch(_) | Hint::Pin(..) => vec![self.lookup(&hashes).0],
            Hint::Demote => {
                let has_tiers = |&rank: &RankId| self.cache().lower_tiers(rank).next().is_some();
                self.ranks.iter().map(|rank| rank.id).filter(has_tiers).collect()
            }
        };
        if ranks.is_empty() {
            return Err(HintRefusal::NoLowerTier);
        }
        let id = HintId(self.tick());
        self.start_hint(Some(id), (hint, Need::Hinted), hashes, ranks)?;
        self.settle();
        Ok(id)
    }

    /// Advances every hint as far as it can go.
    pub(crate) fn advance_hints(&mut self) {
        let mut hints = std::mem::take(&mut self.hints);
        hints.retain_mut(|pending| !self.advance(pending));
        self.hints = hints;
    }

    /// Plans to bring a finished turn back in time for the next.
    pub(crate) fn expect_next_turn(&mut self, paused: Paused, hashes: &Arc<Vec<BlockHash>>) {
        let (cache, now) = (&self.shared.cache, self.shared.now);
        if self.strategy.prefetch == Prefetch::NextTurn
            && self.expected_rows < MAX_EXPECTED_ROWS
            && let Some(pause) = cache.short_pause(paused)
        {
            let lead = 2 * cache.load_time(RankId(0), hashes.len());
            let at = now + pause.mul_f64(EARLY).saturating_sub(lead);
            self.expected_rows += hashes.len();
            self.set_timer(at, Timer::NextTurn(paused, hashes.clone()));
        }
    }

    /// The length of the next turn will decide which pool gets it, so both prepare.
    pub(crate) fn prefetch_turn(&mut self, paused: Paused, hashes: &Arc<Vec<BlockHash>>) {
        self.expected_rows -= hashes.len();
        if !self.shared.cache.is_paused(paused) {
            return;
        }
        let guess = (Hint::Prefetch(Duration::ZERO), Need::Expected(paused));
        for (rank, _) in [true, false].map(|it| self.richest(hashes, it)).into_iter().flatten() {
            // A guess that finds no place is dropped.
            let _ = self.start_hint(None, guess, hashes.clone(), vec![rank]);
        }
    }

    fn start_hint(
        &mut self,
        id: Option<HintId>,
        (hint, need): (Hint, Need),
        hashes: Arc<Vec<BlockHash>>,
        ranks: Vec<RankId>,
    ) -> Result<(), HintRefusal> {
        if self.hints.len() >= MAX_HINTS {
            return Err(HintRefusal::TooMany);
        }
        let mut pending = Pending { id, hint, need, hashes, ranks, started: false, pinning: false };
        if !self.advance(&mut pending) {
            self.hints.push(pending);
        }
        Ok(())
    }

    /// Says whether the hint is done.
    fn advance(&mut self, pending: &mut Pending) -> bool {
        let Pending { need, hashes, ranks, started, pinning, .. } = pending;
        let (cache, rank) = (&mut self.shared.cache, ranks[0]);
        let mut has_come = |cache: &mut Cache| {
            if !*started {
                let spare = self.ranks[rank.index()].spare_blocks();
                *started = cache.prefetch(rank, hashes, spare, *need) != Prefetching::Later;
            }
            *started && !cache.awaits_blocks(rank, hashes)
        };
        let (hold, ttl) = match pending.hint {
            Hint::Prefetch(_) if !has_come(cache) => return false,
            Hint::Prefetch(ttl) => {
                (Ok((!ttl.is_zero()).then(|| cache.hold_for_hint(rank, hashes)).flatten()), ttl)
            }
            Hint::Pin(Duration::ZERO, quota) => {
                cache.unpin(hashes, quota.tenant);
                (Ok(None), Duration::ZERO)
            }
            Hint::Pin(ttl, quota) => {
                let rows = |tiers: &[Tier]| cache.lookup(rank, tiers, hashes).total();
                if !*pinning && rows(&[cache.pin_tier(rank)]) < rows(&Tier::ALL) {
                    if !has_come(cache) {
                        return false;
                    }
                    cache.start_pinning(rank, hashes);
                }
                *pinning = true;
                if cache.is_moving(rank, hashes) {
                    return false;
                }
                (cache.pin_prefix(rank, hashes, quota), ttl)
            }
            Hint::Demote => {
                if !std::mem::replace(started, true) {
                    ranks.iter().for_each(|&rank| cache.start_demotion(rank, hashes));
                }
                // Any copy of the chain pins it, so all must end before it can leave.
                if ranks.iter().any(|&rank| cache.is_moving(rank, hashes)) {
                    return false;
                }
                ranks.iter().for_each(|&rank| cache.finish_demotion(rank, hashes));
                (Ok(None), Duration::ZERO)
            }
        };
        if let Ok(Some((hold, _))) = hold {
            self.set_timer(self.shared.now.saturating_add(ttl), Timer::Hold(hold));
        }
        let held = hold.map(|hold| hold.map_or(0, |(_, rows)| rows));
        self.shared.commands.extend(pending.id.map(|id| Command::HintDone { id, held }));
        true
    }
}
