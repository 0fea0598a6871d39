//! Predicts when a conversation will go on, from the pauses seen so far.
//!
//! A conversation is known only by its blocks. A turn leaves marks on some of those that it added,
//! and a later prompt that runs through a mark continues it. Marks stand at growing distances from
//! the end, because a client may send the last answer back in other tokens than it was sampled in.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;
use terrace_kvcache::BlockHash;

use crate::RequestId;

/// The pauses that are remembered, for conversations with none of their own.
const PAUSES: usize = 256;
/// The most conversations that are followed; the oldest is forgotten first.
const MAX_CONVERSATIONS: usize = 1 << 16;
/// A conversation is expected back after this share of its usual pause.
const EARLY: f64 = 0.75;
/// A first turn is expected to have a second only if at least one in this many has had one.
const RETURN_SHARE: u64 = 5;

/// Identifies the latest turn of a conversation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct TurnId(u64);

#[derive(Debug)]
struct Turn {
    hashes: Arc<Vec<BlockHash>>,
    first_new: usize,
    ended: Duration,
    pause: Option<Duration>,
}

#[derive(Debug, Default)]
pub(crate) struct Conversations {
    turns: BTreeMap<TurnId, Turn>,
    marks: FxHashMap<BlockHash, TurnId>,
    /// For each request in progress, its first new block and its conversation's usual pause.
    in_progress: FxHashMap<RequestId, (usize, Option<Duration>)>,
    pauses: VecDeque<Duration>,
    /// The blocks of all turns.
    blocks: usize,
    next_id: u64,
    first_turns: u64,
    second_turns: u64,
}

impl Conversations {
    /// Notes a request, of which some rank has the first `cached` blocks.
    pub(crate) fn arrive(
        &mut self,
        id: RequestId,
        hashes: &[BlockHash],
        cached: usize,
        now: Duration,
    ) {
        let mark =
            hashes.iter().enumerate().rev().find_map(|(at, n)| Some((at, *self.marks.get(n)?)));
        let earlier = mark.and_then(|(_, turn)| self.remove(turn));
        let pause = earlier.map(|turn| {
            let pause = now - turn.ended;
            if self.pauses.len() == PAUSES {
                self.pauses.pop_front();
            }
            self.pauses.push_back(pause);
            self.second_turns += u64::from(turn.pause.is_none());
            // Being early only takes room and being late wastes the load, so short pauses count more.
            turn.pause.map_or(pause, |usual| pause.min((usual + pause) / 2))
        });
        self.in_progress.insert(id, (mark.map_or(cached, |(at, _)| at), pause));
    }

    /// Notes the end of a request, and says after how long its conversation may go on. Turns are
    /// forgotten once later ones have several times the `capacity` of all tiers, in blocks.
    pub(crate) fn finish(
        &mut self,
        id: RequestId,
        hashes: &Arc<Vec<BlockHash>>,
        now: Duration,
        capacity: usize,
    ) -> Option<(TurnId, Duration)> {
        let (first_new, pause) = self.in_progress.remove(&id)?;
        let first_new = first_new.min(hashes.len().checked_sub(1)?);
        let (id, turn) =
            (TurnId(self.next_id), Turn { hashes: hashes.clone(), first_new, ended: now, pause });
        self.next_id += 1;
        self.first_turns += u64::from(pause.is_none());
        self.blocks += hashes.len();
        self.marks.extend(turn.marks().map(|hash| (hash, id)));
        self.turns.insert(id, turn);
        while self.turns.len() > MAX_CONVERSATIONS || self.blocks > 4 * capacity {
            self.remove(*self.turns.keys().next()?);
        }
        Some((id, pause.or_else(|| self.short_pause())?.mul_f64(EARLY)))
    }

    /// Forgets a request that will not finish.
    pub(crate) fn dismiss(&mut self, id: RequestId) {
        self.in_progress.remove(&id);
    }

    /// The blocks of a turn, unless the next has arrived.
    pub(crate) fn awaited(&self, id: TurnId) -> Option<Arc<Vec<BlockHash>>> {
        self.turns.get(&id).map(|turn| turn.hashes.clone())
    }

    /// The lower quartile of recent pauses, if conversations go on often enough to bet on it.
    fn short_pause(&self) -> Option<Duration> {
        let mut pauses: Vec<_> = self.pauses.iter().copied().collect();
        let likely = !pauses.is_empty() && self.second_turns * RETURN_SHARE >= self.first_turns;
        likely.then(|| *pauses.select_nth_unstable(self.pauses.len() / 4).1)
    }

    fn remove(&mut self, id: TurnId) -> Option<Turn> {
        let turn = self.turns.remove(&id)?;
        self.blocks -= turn.hashes.len();
        for hash in turn.marks() {
            if self.marks.get(&hash) == Some(&id) {
                self.marks.remove(&hash);
            }
        }
        Some(turn)
    }
}

impl Turn {
    fn marks(&self) -> impl Iterator<Item = BlockHash> + '_ {
        let new = &self.hashes[self.first_new..];
        let distances = std::iter::successors(Some(1_usize), |distance| distance.checked_mul(2));
        distances.map_while(|distance| Some(new[new.len().checked_sub(distance)?]))
    }
}
