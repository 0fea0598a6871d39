//! Block ids for prompts that start with the prompt of the turn before them.

use rustc_hash::FxHashMap;

use super::error::Problem;
use super::scan::Scan;
use crate::{BlockId, MAX_BLOCKS};

/// The size of the blocks that are made for a session's history.
const BLOCK_SIZE: u32 = 16;
/// Blocks are made larger until the trace needs no more ids than this, which take 200 MB.
const USUAL_BLOCKS: u64 = 50_000_000;

/// The size of the blocks to make for prompts of `tokens` in all. It divides the size of those that
/// the file names.
pub(crate) fn block_size(tokens: u64, named: Option<u32>, scan: &mut Scan) -> Result<u32, Problem> {
    let usual = (tokens.div_ceil(USUAL_BLOCKS).next_power_of_two() as u32).max(BLOCK_SIZE);
    let size = match named {
        Some(named) if scan.has_blocks() || !named.is_multiple_of(usual) => named,
        Some(_) => usual,
        None => scan.options.block_size.unwrap_or(usual),
    };
    if tokens / u64::from(size) > MAX_BLOCKS as u64 {
        return Err(Problem::Format(format!(
            "with their history, the prompts have {tokens} tokens, which need over {MAX_BLOCKS} \
             blocks of {size}"
        )));
    }
    Ok(size)
}

/// Gives ids to the whole blocks of a series of rows.
pub(crate) struct HistoryBlocks {
    size: u32,
    /// How many of these blocks make one that the file names.
    parts: usize,
    /// The turn before each row.
    before: Vec<Option<usize>>,
    /// How many turns have yet to continue each row.
    followers: Vec<u32>,
    /// The blocks of the rows that have such turns.
    open: FxHashMap<usize, Vec<BlockId>>,
}

impl HistoryBlocks {
    pub(crate) fn new(size: u32, named_size: Option<u32>, before: Vec<Option<usize>>) -> Self {
        let mut followers = vec![0; before.len()];
        before.iter().flatten().for_each(|&at| followers[at] += 1);
        let parts = (named_size.unwrap_or(size) / size) as usize;
        Self { size, parts, before, followers, open: FxHashMap::default() }
    }

    /// The blocks of the row `at`, whose `prompt` keeps `prefix` tokens of its conversation. The
    /// turn before it must have had its own.
    pub(crate) fn of_row(
        &mut self,
        at: usize,
        prefix: u32,
        prompt: u32,
        names: &[u64],
        scan: &mut Scan,
    ) -> Vec<BlockId> {
        let count = (prompt / self.size) as usize;
        let mut blocks = match self.before[at] {
            Some(before) => self.kept(before, prefix),
            // Only an opening can be shared with other sessions: the names of a later turn follow
            // an answer, which is the session's own.
            None => {
                let split = names.iter().flat_map(|&name| std::iter::repeat_n(name, self.parts));
                scan.chain(0, split.take(count).collect())
            }
        };
        blocks.resize_with(count, || scan.new_block());
        if self.followers[at] > 0 {
            self.open.insert(at, blocks.clone());
        }
        blocks
    }

    /// The blocks of the row `before` that lie within its first `prefix` tokens.
    fn kept(&mut self, before: usize, prefix: u32) -> Vec<BlockId> {
        self.followers[before] -= 1;
        let blocks = match self.followers[before] {
            0 => self.open.remove(&before),
            _ => self.open.get(&before).cloned(),
        };
        let mut blocks = blocks.unwrap_or_default();
        blocks.truncate((prefix / self.size) as usize);
        blocks
    }
}
