//! A toy model, and memories that notice every block that is read too early or written too late.

use std::collections::HashMap;
use std::ops::Range;

use terrace_kvcache::{BlockCopy, BlockHash, BlockId, Namespace, PeerId, Place, RankId, Transfer};
use terrace_scheduler::{Chunk, Content, Stopping, TokenId};

pub(crate) const VOCAB: TokenId = 7;
pub(crate) const LAYERS: usize = 3;

/// The toy's "keys and values" at each position: a digest of the whole prefix.
fn digests(tokens: &[TokenId]) -> Vec<u64> {
    let next = |state: &mut u64, &token: &TokenId| {
        *state =
            (*state ^ u64::from(token)).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(23) ^ 1;
        Some(*state)
    };
    tokens.iter().scan(1, next).collect()
}

/// The toy's next token.
pub(crate) fn predict(tokens: &[TokenId], banned: &[TokenId]) -> TokenId {
    let first = (digests(tokens).into_iter().fold(0, u64::wrapping_add) % u64::from(VOCAB)) as u32;
    (first..).map(|token| token % VOCAB).find(|token| !banned.contains(token)).unwrap()
}

/// What the toy answers with no scheduler, batch or cache.
pub(crate) fn expected(prompt: &[TokenId], stopping: &Stopping) -> Vec<TokenId> {
    let mut tokens = prompt.to_vec();
    for sampled in 0..stopping.max_tokens.min(200) {
        let banned: &[_] = if sampled < stopping.min_tokens { &stopping.stop_tokens } else { &[] };
        tokens.push(predict(&tokens, banned));
        if stopping.stop_tokens.contains(&tokens[tokens.len() - 1]) {
            break;
        }
    }
    tokens.split_off(prompt.len())
}

pub(crate) fn content(tokens: &[TokenId], block_size: usize) -> Content {
    Content::from_tokens(tokens.to_vec(), Namespace::new(b"toy", "", "", block_size).hasher(None))
}

/// Every place's blocks, layer by layer.
pub(crate) struct Memories {
    block_size: usize,
    pages: HashMap<(Place, BlockId, usize), Vec<u64>>,
    /// What a block of each hash must hold.
    truth: HashMap<BlockHash, Vec<u64>>,
}

impl Memories {
    pub(crate) fn new(block_size: usize) -> Self {
        Self { block_size, pages: HashMap::new(), truth: HashMap::new() }
    }

    pub(crate) fn learn(&mut self, tokens: &[TokenId]) {
        let (hashes, entries) =
            (content(tokens, self.block_size).block_hashes().clone(), digests(tokens));
        self.truth
            .extend(hashes.iter().copied().zip(entries.chunks(self.block_size).map(Vec::from)));
    }

    /// Computes one layer of a chunk of the sequence `tokens`, after checking all that it reads.
    pub(crate) fn compute(
        &mut self,
        rank: RankId,
        chunk: &Chunk,
        tokens: &[TokenId],
        layer: usize,
    ) {
        let (size, entries) = (self.block_size, digests(&tokens[..chunk.start + chunk.len]));
        for (index, entries) in entries.chunks(size).enumerate() {
            let key = (Place::Device(rank), chunk.block_table[index], layer);
            let page = self.pages.entry(key).or_insert_with(|| vec![0; size]);
            let read = chunk.start.saturating_sub(index * size).min(size);
            assert_eq!(page[..read], entries[..read], "{:?} reads a wrong block", chunk.request);
            page[..entries.len()].copy_from_slice(entries);
        }
    }

    /// Checks that the sources are complete, and spoils the targets as a copy under way does.
    pub(crate) fn begin(&mut self, transfer: &Transfer) {
        self.readable(transfer);
        for (block, layer) in
            transfer.blocks.iter().flat_map(|b| layers(transfer).map(move |l| (b, l)))
        {
            self.pages.insert((transfer.to, block.to, layer), vec![transfer.id.0; self.block_size]);
        }
    }

    /// Checks that nothing touched either end meanwhile, and copies up to `most` blocks.
    pub(crate) fn finish(&mut self, transfer: &Transfer, most: usize) -> usize {
        let copied = self.readable(transfer).min(most);
        for (index, block) in transfer.blocks.iter().enumerate() {
            for layer in layers(transfer) {
                // A lost peer's pages are gone, and what is written to them is lost too.
                let Some(page) = self.pages.get_mut(&(transfer.to, block.to, layer)) else {
                    continue;
                };
                assert_eq!(*page, vec![transfer.id.0; self.block_size], "a target was reused");
                if index < copied {
                    page.clone_from(&self.truth[&block.hash]);
                }
            }
        }
        copied
    }

    pub(crate) fn lose(&mut self, peer: PeerId) {
        self.pages.retain(|(place, ..), _| *place != Place::Borrowed(peer));
    }

    /// Empties all memory of a rank but its disk.
    pub(crate) fn replace(&mut self, rank: RankId) {
        let gone = [Place::Device(rank), Place::Host(rank), Place::Lent(rank)];
        self.pages.retain(|(place, ..), _| !gone.contains(place));
    }

    /// How many leading sources can be read. Only a lost peer may have gaps, which a real driver
    /// finds by their checksums.
    fn readable(&self, transfer: &Transfer) -> usize {
        let intact = |block: &&BlockCopy| {
            layers(transfer).all(|layer| {
                match self.pages.get(&(transfer.from, block.from, layer)) {
                    None => matches!(transfer.from, Place::Peer(_)),
                    Some(page) => {
                        assert_eq!(
                            *page, self.truth[&block.hash],
                            "a wrong source in {transfer:?}"
                        );
                        true
                    }
                }
            })
        };
        let count = transfer.blocks.iter().take_while(intact).count();
        assert!(count == transfer.blocks.len() || matches!(transfer.from, Place::Borrowed(_)));
        count
    }
}

fn layers(transfer: &Transfer) -> Range<usize> {
    transfer.layers.clone().unwrap_or(0..LAYERS)
}
