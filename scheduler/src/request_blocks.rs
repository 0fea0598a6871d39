//! The device blocks that a running request holds in each cache group, and those that it leaves.
//!
//! Full blocks stay until the request ends. Window blocks go when the last row boundary no longer
//! sees them. A state is updated in place, so a step saves a copy wherever the conversation may come
//! back: at the *planned* rows, which are the end of the prompt and where it branches, and at every
//! row of the answer. Each of those last copies replaces the one before, and is published only when
//! the request lets go.

mod trial;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use terrace_kvcache::{BlockHash, BlockId, Cache, Owner, RankId, TurnId};

use self::trial::Trial;
use crate::{BlockTables, Limits, StateCheckpoint};

/// The most rows that a request has planned at once. Each may cost it a step and a checkpoint.
const MAX_PLANNED: usize = 4;

/// The pool that a request's blocks are in.
pub(crate) struct DevicePool<'a> {
    pub(crate) rank: RankId,
    pub(crate) limits: &'a Limits,
    pub(crate) cache: &'a mut Cache,
}

#[derive(Debug, Default)]
pub(crate) struct RequestBlocks {
    tables: Arc<BlockTables>,
    owner: Owner,
    turn: TurnId,
    /// The rows of a hybrid model that it started with, or is loading.
    resumed: usize,
    /// The cached state after those rows, until a step has read it.
    initial_state: Option<Arc<[BlockId]>>,
    /// The rows after which to keep a resume set and that are not computed yet, in order.
    planned: Vec<usize>,
    /// The first row of the answer to have a checkpoint, if the answer is long enough for one.
    answer_from: Option<usize>,
    /// The blocks of the next checkpoint, if it has them.
    next_checkpoint: Vec<BlockId>,
    /// Whether those hold the state after the last scheduled row of the answer.
    has_answer_state: bool,
    /// The planned checkpoints that steps in flight are writing, each after its row.
    being_written: VecDeque<(usize, Arc<[BlockId]>)>,
    /// The states to go back to, while a step verifies a draft.
    trial: Option<Box<Trial>>,
}

impl RequestBlocks {
    /// The blocks of a model with only a Full group.
    pub(crate) fn full(blocks: Vec<BlockId>) -> Self {
        let tables = Arc::new(BlockTables { full: blocks, ..BlockTables::default() });
        Self { tables, ..Self::default() }
    }

    /// Deals out `blocks`, which are as many as `start` asked for, with its resume set first.
    pub(crate) fn hybrid(start: HybridStart, blocks: Vec<BlockId>, limits: &Limits) -> Self {
        let (groups, mut blocks) = (limits.groups, blocks.into_iter());
        let mut take = |count: usize| blocks.by_ref().take(count).collect::<Vec<_>>();
        let [mut full, mut window, initial] = groups.resume_blocks(start.resumed).map(&mut take);
        let [more_full, more_window, state, next_checkpoint] = start.new_blocks.map(&mut take);
        full.extend(more_full);
        window.extend(more_window);
        let window_start = groups.tail(start.resumed).start;
        Self {
            tables: Arc::new(BlockTables { full, window, window_start, state }),
            resumed: start.resumed,
            initial_state: (!initial.is_empty()).then(|| initial.into()),
            planned: start.planned,
            answer_from: start.answer_from,
            next_checkpoint,
            ..Self::default()
        }
    }

    /// Says whose they are, also for those that came without an owner.
    pub(crate) fn set_owner(&mut self, owner: Owner, turn: TurnId, pool: &mut DevicePool) {
        (self.owner, self.turn) = (owner, turn);
        if owner != Owner::default() {
            self.holdings().for_each(|blocks| pool.cache.set_owner(pool.rank, blocks, owner));
        }
    }

    pub(crate) fn tables(&self) -> &Arc<BlockTables> {
        &self.tables
    }

    pub(crate) fn resumed(&self) -> usize {
        self.resumed
    }

    /// All that it holds, in the order in which to let go of them.
    pub(crate) fn holdings(&self) -> impl Iterator<Item = &[BlockId]> {
        let BlockTables { full, window, state, .. } = &*self.tables;
        let states = self.initial_state.iter().chain(self.being_written.iter().map(|it| &it.1));
        let own = [&self.next_checkpoint, state, window, full];
        let spare = self.trial.iter().flat_map(|trial| trial.holdings());
        states.map(|blocks| &blocks[..]).chain(spare).chain(own.map(Vec::as_slice))
    }

    pub(crate) fn count(&self) -> usize {
        self.holdings().map(<[_]>::len).sum()
    }

    /// Plans to keep the resume set after `row` too, and says whether it will. `scheduled` and
    /// `computed` count positions.
    pub(crate) fn plan(
        &mut self,
        row: usize,
        [computed, scheduled]: [usize; 2],
        limits: &Limits,
    ) -> bool {
        let Err(place) = self.planned.binary_search(&row) else { return true };
        let passed = if limits.groups.state_blocks > 0 { scheduled } else { computed };
        let is_ahead = row > self.resumed && row * limits.block_size > passed;
        let plans = is_ahead && self.planned.len() < MAX_PLANNED;
        if plans {
            self.planned.insert(place, row);
        }
        plans
    }

    /// Takes the blocks that one chunk needs for `positions`, as far as the pool has them, and says
    /// how many of the positions the chunk may have.
    pub(crate) fn reserve(&mut self, positions: Range<usize>, pool: &mut DevicePool) -> usize {
        let Limits { block_size, groups, .. } = *pool.limits;
        let mut end = positions.end;
        if groups.state_blocks > 0 {
            end = self.reserve_checkpoint(positions.clone(), pool);
        }
        let rows = end.div_ceil(block_size);
        while self.tables.rows(groups) < rows {
            let tables = Arc::make_mut(&mut self.tables);
            let (table, count) = match groups.full && tables.full.len() < rows {
                true => (&mut tables.full, 1),
                false => (&mut tables.window, groups.window_width),
            };
            if !pool.cache.grow(pool.rank, count, table) {
                break;
            }
        }
        end.min(self.tables.rows(groups).saturating_mul(block_size)) - positions.start
    }

    /// Takes blocks for the next checkpoint, and says where the chunk must end: it writes at most one.
    fn reserve_checkpoint(&mut self, positions: Range<usize>, pool: &mut DevicePool) -> usize {
        let Limits { block_size, groups, .. } = *pool.limits;
        let rows = self.planned.iter().chain(&self.answer_from);
        let mut ahead = rows.map(|row| row * block_size).filter(|&at| at > positions.start);
        let (first, second) = (ahead.next(), ahead.next());
        if self.next_checkpoint.is_empty() && (first.is_some() || self.answer_from.is_some()) {
            pool.cache.grow(pool.rank, groups.state_blocks, &mut self.next_checkpoint);
        }
        // The answer does without a checkpoint rather than take blocks from another request.
        let planned = first.filter(|&at| self.planned.contains(&(at / block_size)));
        match planned.filter(|&at| at <= positions.end) {
            Some(at) if self.next_checkpoint.is_empty() => at - 1,
            Some(at) if second.is_some_and(|second| second <= positions.end) => at,
            _ => positions.end,
        }
    }

    /// The cached state that a chunk at `start` begins with.
    pub(crate) fn initial_state(&self, start: usize, limits: &Limits) -> Option<Arc<[BlockId]>> {
        self.initial_state.clone().filter(|_| start == self.resumed * limits.block_size)
    }

    /// The checkpoint that a chunk writes, whose positions were [reserved](Self::reserve).
    pub(crate) fn take_checkpoint(
        &mut self,
        positions: Range<usize>,
        limits: &Limits,
    ) -> Option<StateCheckpoint> {
        if self.next_checkpoint.is_empty() {
            return None;
        }
        let block_size = limits.block_size;
        let ended = positions.start / block_size + 1..=positions.end / block_size;
        if let Some(&row) = self.planned.iter().find(|row| ended.contains(row)) {
            let blocks: Arc<[_]> = std::mem::take(&mut self.next_checkpoint).into();
            self.being_written.push_back((row, blocks.clone()));
            return Some(StateCheckpoint { position: row * block_size, blocks });
        }
        let row = ended.last().filter(|&row| self.answer_from.is_some_and(|from| from <= row))?;
        self.has_answer_state = true;
        Some(StateCheckpoint {
            position: row * block_size,
            blocks: self.next_checkpoint[..].into(),
        })
    }

    /// Notes that a step has computed these rows to their end. It publishes their blocks, and lets go
    /// of those that no later step reads. Says whether there were any.
    pub(crate) fn advance(
        &mut self,
        rows: Range<usize>,
        hashes: &[BlockHash],
        pool: &mut DevicePool,
    ) -> bool {
        self.publish(rows.clone(), hashes, pool);
        if !pool.limits.groups.is_hybrid() {
            return false;
        }
        let before = self.count();
        if let Some(blocks) = self.initial_state.take() {
            pool.cache.release(pool.rank, &blocks);
        }
        while let Some(&row) = self.planned.first().filter(|&&row| row <= rows.end) {
            self.planned.remove(0);
            let state =
                self.being_written.pop_front().map(|(_, blocks)| blocks).unwrap_or_default();
            self.keep(&hashes[..row], &state, pool);
            pool.cache.release(pool.rank, &state);
        }
        let groups = pool.limits.groups;
        let (first, start) = (groups.tail(rows.end).start, self.tables.window_start);
        if groups.window_width > 0 && first > start {
            let (tables, gone) = (Arc::make_mut(&mut self.tables), first - start);
            let gone = tables.window.drain(..gone * groups.window_width);
            pool.cache.tag_ending(pool.rank, self.turn, first, gone.as_slice());
            pool.cache.release(pool.rank, gone.as_slice());
            drop(gone);
            tables.window_start = first;
        }
        self.count() < before
    }

    /// Gives all its blocks back, after `rows` whole ones were computed.
    pub(crate) fn release(&mut self, rows: usize, hashes: &[BlockHash], pool: &mut DevicePool) {
        let groups = pool.limits.groups;
        let has_state = groups.state_blocks == 0 || self.has_answer_state;
        if groups.is_hybrid() && has_state && (self.resumed + 1..=hashes.len()).contains(&rows) {
            self.keep(&hashes[..rows], &self.next_checkpoint, pool);
        }
        pool.cache.tag_rows(pool.rank, self.turn, &self.tables.full);
        self.holdings().for_each(|blocks| pool.cache.release(pool.rank, blocks));
        *self = Self::default();
    }

    /// Makes the resume set after `rows` one that the cache keeps. `state` is its checkpoint.
    fn keep(&self, rows: &[BlockHash], state: &[BlockId], pool: &mut DevicePool) {
        // A block got no hash if another request held its twin, which may be gone by now.
        self.publish(0..rows.len(), rows, pool);
        let last = *rows.last().expect("a checkpoint follows a row");
        for (&block, hash) in state.iter().zip(pool.limits.groups.state_hashes(last)) {
            pool.cache.publish(pool.rank, block, hash, self.owner);
        }
        let [full, ..] = pool.limits.groups.resume_blocks(rows.len());
        pool.cache.keep_resume_set((pool.rank, self.turn), rows, &self.tables.full[..full]);
    }

    fn publish(&self, rows: Range<usize>, hashes: &[BlockHash], pool: &mut DevicePool) {
        let (groups, tables) = (pool.limits.groups, &self.tables);
        for (row, &hash) in hashes.iter().enumerate().take(rows.end).skip(rows.start) {
            if groups.full {
                pool.cache.publish(pool.rank, tables.full[row], hash, self.owner);
            }
            if groups.window_width == 0 || row < tables.window_start {
                continue;
            }
            for (column, hash) in groups.window_hashes(hash).enumerate() {
                let block = tables.window_block(groups, row, column);
                // Without a Full group nothing shows where prompts branch, so every row may be a tail.
                match groups.full {
                    true => pool.cache.publish_spare(pool.rank, block, hash, self.owner),
                    false => pool.cache.publish(pool.rank, block, hash, self.owner),
                }
            }
        }
    }
}

/// How a request of a hybrid model would start.
#[derive(Debug)]
pub(crate) struct HybridStart {
    resumed: usize,
    planned: Vec<usize>,
    answer_from: Option<usize>,
    /// Beside its resume set: full blocks, window blocks, its state and its first checkpoint.
    new_blocks: [usize; 4],
}

impl HybridStart {
    /// For `known` tokens, of which `resumed` rows are cached. `planned` may hold any rows.
    pub(crate) fn new(
        known: usize,
        resumed: usize,
        mut planned: Vec<usize>,
        answer_from: Option<usize>,
        limits: &Limits,
    ) -> Self {
        let Limits { block_size, groups, .. } = *limits;
        planned.retain(|&row| row > resumed);
        planned.dedup();
        let rows = known.div_ceil(block_size) - resumed;
        let full = usize::from(groups.full) * rows;
        let saves = !planned.is_empty() || answer_from.is_some();
        let checkpoint = usize::from(saves) * groups.state_blocks;
        // Window blocks for one step, or for as many rows as a request that is alone can have.
        let others = groups.resume_len(resumed) + full + groups.state_blocks;
        let room = (limits.device_blocks as usize).saturating_sub(others + checkpoint);
        let at_once = rows.min(limits.step_rows()).min(room / groups.window_width.max(1)).max(1);
        let new_blocks = [full, at_once * groups.window_width, groups.state_blocks, checkpoint];
        Self { resumed, planned, answer_from, new_blocks }
    }

    /// The blocks that it needs beside its resume set.
    pub(crate) fn new_blocks(&self) -> usize {
        self.new_blocks.iter().sum()
    }
}
