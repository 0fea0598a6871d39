//! What the scheduler tells the cache about requests, so that it can forecast their return.

use std::time::Duration;

use super::Cache;
use crate::pool::Holder;
use crate::reuse::SegmentId;
use crate::{BlockHash, BlockId, RankId, TurnId};

/// A conversation between two turns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Paused(pub(super) SegmentId);

impl Cache {
    /// Notes a request with these full rows in its prompt.
    pub fn turn_arrives(&mut self, rows: &[BlockHash]) -> TurnId {
        self.tree.arrive(rows, self.now)
    }

    /// Whether a request goes on with a conversation, and does not start one.
    pub fn turn_continues(&self, turn: TurnId) -> bool {
        self.tree.continues(turn)
    }

    /// Notes that a request has joined the queue of a rank, which should keep its `rows` for it.
    pub fn turn_waits(&mut self, rank: RankId, turn: TurnId, rows: &[BlockHash]) {
        self.tree.set_waiting(turn, true);
        let device = self.device_mut(rank);
        let present = rows.partition_point(|row| device.find(row).is_some());
        let last = rows[..present].last().and_then(|row| device.find(row));
        // Blocks that were passed on ahead of need would be the first to go.
        if last.is_some_and(|last| device.is_spent(last)) {
            let prefix = device.matching(rows);
            device.hold(&prefix, Holder::User);
            device.release(&prefix, Holder::User);
        }
    }

    /// Notes that a request has left a queue with its blocks.
    pub fn turn_starts(&mut self, turn: TurnId) {
        self.tree.set_waiting(turn, false);
    }

    /// Notes that a request has computed its prompt on a rank.
    pub fn turn_ran(&mut self, rank: RankId, turn: TurnId) {
        self.tree.ran_on(turn, rank);
        self.lend_again(rank);
    }

    /// Notes that a request has ended on all ranks, with an answer of this many tokens.
    pub fn turn_ends(&mut self, turn: TurnId, answer: usize) -> Option<Paused> {
        self.tree.finish(turn, answer, self.now).map(Paused)
    }

    /// Notes that the answer to the prompt with these rows has called a tool.
    pub fn awaits_tool(&mut self, rows: &[BlockHash]) {
        self.tree.awaits_tool(rows);
    }

    /// A time for which a conversation is likely to stay away, if it is likely to come back.
    pub fn short_pause(&self, paused: Paused) -> Option<Duration> {
        self.tree.short_pause(paused.0)
    }

    /// Whether a conversation has yet to go on.
    pub fn is_paused(&self, paused: Paused) -> bool {
        self.tree.is_paused(paused.0)
    }

    /// Says that a request uses these held blocks, one for each of its rows from the first.
    pub fn tag_rows(&mut self, rank: RankId, turn: TurnId, mut blocks: &[BlockId]) {
        for (segment, start) in self.tree.segments_of(turn) {
            let (before, own) = blocks.split_at(start.min(blocks.len()));
            self.ranks[rank.index()].device.set_segment(own, segment);
            blocks = before;
        }
    }

    /// Says that it uses these held blocks to resume after this many rows.
    pub fn tag_ending(&mut self, rank: RankId, turn: TurnId, rows: usize, blocks: &[BlockId]) {
        if let Some((segment, _)) = self.tree.segments_of(turn).find(|&(_, start)| start < rows) {
            self.ranks[rank.index()].device.set_segment(blocks, segment);
        }
    }
}
