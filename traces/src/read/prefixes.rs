//! The prefixes that logged prompts share, as a tree over the token counts that the log records.
//!
//! A log's counts come from a tokenizer and a template that are not at hand. So text only says
//! which prompts start alike, and each piece of it gets its share of the first count that covers it.

use rustc_hash::FxHashMap;

use super::number::first_word;
use super::scan::Scan;
use crate::BlockId;

/// Text is compared in pieces of this size, which start again with each message.
const PIECE_BYTES: usize = 128;

/// A prefix: its parent's first `start` tokens, and its own up to `end`.
#[derive(Clone, Copy)]
struct Node {
    parent: Option<usize>,
    start: u32,
    end: u32,
}

#[derive(Default)]
pub(crate) struct Prefixes {
    nodes: Vec<Node>,
    by_piece: FxHashMap<(Option<usize>, u64), usize>,
}

impl Prefixes {
    /// The node of a prompt of `tokens` that has this text.
    pub(crate) fn of_text(&mut self, passages: &[String], tokens: u32) -> Option<usize> {
        let pieces = passages.iter().flat_map(|passage| passage.as_bytes().chunks(PIECE_BYTES));
        let mut bytes_left: usize = passages.iter().map(String::len).sum();
        let mut parent: Option<usize> = None;
        for piece in pieces {
            let start = parent.map_or(0, |parent| self.nodes[parent].end);
            let share = u64::from(tokens.saturating_sub(start)) * piece.len() as u64;
            let node = Node { parent, start, end: start + (share / bytes_left as u64) as u32 };
            let known = self.by_piece.entry((parent, first_word(blake3::hash(piece))));
            parent = Some(*known.or_insert_with(|| {
                self.nodes.push(node);
                self.nodes.len() - 1
            }));
            bytes_left -= piece.len();
        }
        parent
    }

    /// The node of a prompt of `tokens` that starts with `shared` tokens of the prompt `source`.
    pub(crate) fn branch(&mut self, source: Option<usize>, shared: u32, tokens: u32) -> usize {
        let start = source.map_or(0, |source| shared.min(self.nodes[source].end).min(tokens));
        let parent = self.lineage(source).find(|&node| self.nodes[node].start < start);
        self.nodes.push(Node { parent, start, end: tokens });
        self.nodes.len() - 1
    }

    /// `node` and its ancestors, the longest first.
    pub(crate) fn lineage(&self, node: Option<usize>) -> impl Iterator<Item = usize> {
        std::iter::successors(node, |&node| self.nodes[node].parent)
    }

    /// Gives ids to the blocks of `size` tokens. A block belongs to the node with its last token.
    pub(crate) fn into_blocks(self, size: u32, scan: &mut Scan) -> PrefixBlocks {
        let count = |node: &Node| (node.end / size - node.start / size) as usize;
        let first_ids = self.nodes.iter().map(|node| scan.new_blocks(count(node))).collect();
        PrefixBlocks { nodes: self.nodes, first_ids, size }
    }
}

/// The block ids of every prefix.
pub(crate) struct PrefixBlocks {
    nodes: Vec<Node>,
    first_ids: Vec<usize>,
    size: u32,
}

impl PrefixBlocks {
    /// The whole blocks in the first `tokens` of `node`.
    pub(crate) fn of(&self, mut node: Option<usize>, mut tokens: u32) -> Vec<BlockId> {
        let mut blocks = Vec::with_capacity((tokens / self.size) as usize);
        while let Some(at) = node {
            let Node { parent, start, end } = self.nodes[at];
            let count = (end.min(tokens) / self.size).saturating_sub(start / self.size) as usize;
            blocks.extend((0..count).rev().map(|block| BlockId::new(self.first_ids[at] + block)));
            (node, tokens) = (parent, tokens.min(start));
        }
        blocks.reverse();
        blocks
    }
}
