//! Chooses the steps whose prefills read their keys from a copy, which `staged_keys.cu` makes.

use bytemuck::{Pod, Zeroable};
use terrace_scheduler::Chunk;

/// Staging the keys of a step's prefills pays once each is read by this many rows of queries, on average.
const LEAST_STAGED_READS: usize = 1536;

/// `StagedTile` in `staged_keys.cu`.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct StagedTile {
    token: i32,
    first: i32,
    end: i32,
}

/// The room for `staged_keys.cu`.
#[derive(Clone, Copy)]
pub(crate) struct Staging {
    /// In a tile.
    pub(crate) keys: usize,
    pub(crate) tiles: usize,
}

impl Staging {
    /// Whether the keys of these prefills fit, and are read often enough.
    pub(crate) fn pays<'a>(self, prefills: impl Iterator<Item = &'a Chunk>, group: usize) -> bool {
        let (mut tiles, mut reads) = (0, 0);
        for chunk in prefills {
            tiles += (chunk.start + chunk.len).div_ceil(self.keys);
            reads += chunk.len * group * (chunk.start + chunk.len / 2);
        }
        tiles <= self.tiles && reads >= LEAST_STAGED_READS * tiles * self.keys
    }

    /// Those of a chunk that starts at this `token` of its step.
    pub(crate) fn tiles_of(self, chunk: &Chunk, token: i32) -> impl Iterator<Item = StagedTile> {
        let end = (chunk.start + chunk.len) as i32;
        (0..end).step_by(self.keys).map(move |first| StagedTile { token, first, end })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_staged_if_they_fit_and_many_queries_read_them() {
        let pays = |chunks: &[(usize, usize)]| {
            let chunk = |&(start, len)| Chunk::of_tokens(start, vec![0; len], Default::default());
            let chunks: Vec<_> = chunks.iter().map(chunk).collect();
            Staging { keys: 128, tiles: 100 }.pays(chunks.iter(), 4)
        };
        assert!(pays(&[(0, 2048)]));
        assert!(pays(&[(12_288, 512)]));
        assert!(!pays(&[(12_288, 513)]), "one key too many");
        assert!(!pays(&[(0, 128); 16]), "short prompts");
        assert!(!pays(&[(10_000, 8)]), "a returning conversation");
    }
}
