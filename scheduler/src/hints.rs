//! Moves a chain of blocks because someone expects it to be needed, or not to be.

use std::sync::Arc;
use std::time::Duration;

use terrace_kvcache::{BlockName, Prefetching, RankId, Tier};

use crate::conversations::TurnId;
use crate::scheduler::Timer;
use crate::sequence::Sequence;
use crate::{Command, Prefetch, Scheduler};

/// The most hints that may be in progress.
const MAX_HINTS: usize = 4096;

/// What to do with a chain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hint {
    /// Bring it to the device, and hold it there for this long.
    Prefetch(Duration),
    /// Move it from the device to the nearest tier.
    Demote,
}

/// Identifies a hint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct HintId(u64);

/// Why a hint was not accepted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum HintRefusal {
    /// Too many are in progress.
    #[error("{MAX_HINTS} hints are in progress already")]
    TooMany,
    /// Demoting would only lose the blocks.
    #[error("there is no tier to demote to (see --kv-host, --kv-disk and --kv-peer)")]
    NoLowerTier,
}

/// A hint in progress.
#[derive(Debug)]
pub(crate) struct Pending {
    /// `None` if it is the scheduler's own.
    id: Option<HintId>,
    hint: Hint,
    names: Arc<Vec<BlockName>>,
    ranks: Vec<RankId>,
    /// Its transfers have been asked for.
    started: bool,
}

impl Scheduler {
    /// Starts on a hint about the chain `names`. [`Command::HintDone`] reports its end.
    pub fn hint(&mut self, hint: Hint, names: Arc<Vec<BlockName>>) -> Result<HintId, HintRefusal> {
        let ranks: Vec<_> = match hint {
            Hint::Prefetch(_) => vec![self.lookup(&names).0],
            Hint::Demote => {
                let has_tiers = |&rank: &RankId| self.cache().lower_tiers(rank).next().is_some();
                self.ranks.iter().map(|rank| rank.id).filter(has_tiers).collect()
            }
        };
        if ranks.is_empty() {
            return Err(HintRefusal::NoLowerTier);
        }
        let id = HintId(self.tick());
        self.start_hint(Some(id), hint, names, ranks)?;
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
    pub(crate) fn expect_next_turn(&mut self, seq: &Sequence) {
        if self.strategy.prefetch != Prefetch::NextTurn {
            return;
        }
        let (cache, now) = (&self.shared.cache, self.shared.now);
        let capacity = Tier::ALL.map(|tier| cache.total_occupancy(tier).total()).iter().sum();
        if let Some((turn, pause)) = self.conversations.finish(seq.id, seq.names(), now, capacity) {
            let lead = 2 * cache.load_time(RankId(0), seq.names().len());
            self.set_timer(now + pause.saturating_sub(lead), Timer::NextTurn(turn));
        }
    }

    /// The length of the next turn will decide which pool gets it, so both prepare.
    pub(crate) fn prefetch_turn(&mut self, turn: TurnId) {
        let Some(names) = self.conversations.awaited(turn) else { return };
        for (rank, _) in
            [true, false].map(|prefill| self.richest(&names, prefill)).into_iter().flatten()
        {
            // A guess that finds no place is dropped.
            let _ =
                self.start_hint(None, Hint::Prefetch(Duration::ZERO), names.clone(), vec![rank]);
        }
    }

    fn start_hint(
        &mut self,
        id: Option<HintId>,
        hint: Hint,
        names: Arc<Vec<BlockName>>,
        ranks: Vec<RankId>,
    ) -> Result<(), HintRefusal> {
        if self.hints.len() >= MAX_HINTS {
            return Err(HintRefusal::TooMany);
        }
        let mut pending = Pending { id, hint, names, ranks, started: false };
        if !self.advance(&mut pending) {
            self.hints.push(pending);
        }
        Ok(())
    }

    /// Says whether the hint is done.
    fn advance(&mut self, pending: &mut Pending) -> bool {
        let Pending { names, ranks, started, .. } = pending;
        let cache = &mut self.shared.cache;
        let mut held = 0;
        match pending.hint {
            Hint::Prefetch(ttl) => {
                let rank = ranks[0];
                if !*started {
                    let spare = self.ranks[rank.index()].spare_blocks();
                    *started = cache.prefetch_ahead(rank, names, spare) != Prefetching::Later;
                }
                let next = names.get(cache.prefix(rank, names).len());
                if !*started || next.is_some_and(|name| cache.is_arriving(rank, Tier::Device, name))
                {
                    return false;
                }
                let hold = (!ttl.is_zero()).then(|| cache.hold_for_hint(rank, names)).flatten();
                if let Some((hold, blocks)) = hold {
                    self.set_timer(self.shared.now.saturating_add(ttl), Timer::Hold(hold));
                    held = blocks;
                }
            }
            Hint::Demote => {
                if !std::mem::replace(started, true) {
                    ranks.iter().for_each(|&rank| cache.start_demotion(rank, names));
                }
                // Any copy of the chain pins it, so all must end before it can leave.
                let moving = |&rank: &RankId| {
                    let arriving =
                        |name| Tier::ALL.iter().any(|&t| cache.is_arriving(rank, t, name));
                    names.iter().any(arriving)
                };
                if ranks.iter().any(moving) {
                    return false;
                }
                ranks.iter().for_each(|&rank| cache.finish_demotion(rank, names));
            }
        }
        self.shared.commands.extend(pending.id.map(|id| Command::HintDone { id, held }));
        true
    }
}
