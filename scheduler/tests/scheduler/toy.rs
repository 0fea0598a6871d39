//! A toy model, and memories that notice every block that is read too early or written too late.

use std::collections::HashMap;
use std::ops::Range;

use terrace_kvcache::{
    BlockCopy, BlockHash, BlockId, CacheGroups, Namespace, PeerId, Place, RankId, Transfer,
};
use terrace_scheduler::{Chunk, Config, Content, Limits, Stopping, TokenId};

pub(crate) const VOCAB: TokenId = 7;
pub(crate) const LAYERS: usize = 3;

pub(crate) const WINDOW: CacheGroups =
    CacheGroups { window_width: 2, window_tail: 2, ..CacheGroups::FULL };
pub(crate) const WINDOW_ONLY: CacheGroups = CacheGroups { full: false, window_width: 1, ..WINDOW };
pub(crate) const STATE: CacheGroups = CacheGroups { state_blocks: 3, ..CacheGroups::FULL };
pub(crate) const ALL_GROUPS: CacheGroups = CacheGroups { state_blocks: 2, ..WINDOW };
pub(crate) const HYBRIDS: [CacheGroups; 4] = [WINDOW, WINDOW_ONLY, STATE, ALL_GROUPS];

/// The toy's "keys and values" at each position: a digest of the whole prefix.
fn digests(tokens: &[TokenId]) -> Vec<u64> {
    let next = |state: &mut u64, &token: &TokenId| {
        *state =
            (*state ^ u64::from(token)).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(23) ^ 1;
        Some(*state)
    };
    tokens.iter().scan(1, next).collect()
}

/// What the `part`th block of a row holds, counting those of the Full group, the Window group and
/// the checkpoint after it.
fn page(entries: &[u64], part: usize) -> Vec<u64> {
    entries.iter().map(|entry| entry.wrapping_add(part as u64)).collect()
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
    groups: CacheGroups,
    /// By rank: the id in its device pool of the first block that it lends.
    first_lent: Vec<u32>,
    pages: HashMap<(Place, BlockId, usize), Vec<u64>>,
    /// What a block of each hash must hold.
    truth: HashMap<BlockHash, Vec<u64>>,
}

impl Memories {
    pub(crate) fn new(config: &Config) -> Self {
        let Limits { block_size, groups, .. } = config.limits();
        let first_lent = config.ranks.iter().map(|rank| rank.limits.device_blocks).collect();
        Self { block_size, groups, first_lent, pages: HashMap::new(), truth: HashMap::new() }
    }

    /// What a rank lends is the end of its device memory.
    fn page_of(&self, place: Place, id: BlockId, layer: usize) -> (Place, BlockId, usize) {
        match place {
            Place::Lent(rank) => {
                (Place::Device(rank), BlockId(self.first_lent[rank.index()] + id.0), layer)
            }
            _ => (place, id, layer),
        }
    }

    pub(crate) fn learn(&mut self, tokens: &[TokenId]) {
        let (size, groups) = (self.block_size, self.groups);
        let (hashes, entries) = (content(tokens, size).block_hashes().clone(), digests(tokens));
        for (&row, entries) in hashes.iter().zip(entries.chunks(size)) {
            let attended = groups.full.then_some(row).into_iter().chain(groups.window_hashes(row));
            self.truth.extend(attended.zip((0..).map(|part| page(entries, part))));
            let state = vec![entries[size - 1]; size];
            let parts = (groups.row_blocks()..).map(|part| page(&state, part));
            self.truth.extend(groups.state_hashes(row).zip(parts));
        }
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
        let (groups, tables, device) = (self.groups, &chunk.block_tables, Place::Device(rank));
        for (row, entries) in entries.chunks(size).enumerate() {
            let is_seen = row >= groups.tail(chunk.start / size).start;
            let columns = (0..groups.window_width).filter(|_| is_seen);
            let window = columns.map(|column| tables.window_block(groups, row, column));
            let blocks = groups.full.then(|| tables.full[row]).into_iter().chain(window);
            for (part, block) in blocks.enumerate() {
                let right = page(entries, part);
                let page =
                    self.pages.entry((device, block, layer)).or_insert_with(|| vec![0; size]);
                let read = chunk.start.saturating_sub(row * size).min(size);
                assert_eq!(page[..read], right[..read], "{:?} reads a wrong block", chunk.request);
                page[..right.len()].copy_from_slice(&right);
            }
        }
        assert_eq!(tables.state.len(), groups.state_blocks);
        for (index, &own) in tables.state.iter().enumerate() {
            let after =
                |tokens: usize| page(&vec![entries[tokens - 1]; size], groups.row_blocks() + index);
            if chunk.start > 0 {
                let first = chunk.initial_state.as_ref().map_or(own, |blocks| blocks[index]);
                let found = &self.pages[&(device, first, layer)];
                assert_eq!(*found, after(chunk.start), "{:?} reads a wrong state", chunk.request);
            }
            self.pages.insert((device, own, layer), after(entries.len()));
            if let Some(checkpoint) = &chunk.checkpoint {
                assert!(checkpoint.position > chunk.start);
                self.pages
                    .insert((device, checkpoint.blocks[index], layer), after(checkpoint.position));
            }
        }
    }

    /// Checks that the sources are complete, and spoils the targets as a copy under way does.
    pub(crate) fn begin(&mut self, transfer: &Transfer) {
        self.readable(transfer);
        for (block, layer) in
            transfer.blocks.iter().flat_map(|b| layers(transfer).map(move |l| (b, l)))
        {
            let page = self.page_of(transfer.to, block.to, layer);
            self.pages.insert(page, vec![transfer.id.0; self.block_size]);
        }
    }

    /// Checks that nothing touched either end meanwhile, and copies up to `most` blocks.
    pub(crate) fn finish(&mut self, transfer: &Transfer, most: usize) -> usize {
        let copied = self.readable(transfer).min(most);
        for (index, block) in transfer.blocks.iter().enumerate() {
            for layer in layers(transfer) {
                // A lost peer's pages are gone, and what is written to them is lost too.
                let page = self.page_of(transfer.to, block.to, layer);
                let Some(page) = self.pages.get_mut(&page) else {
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
        let gone = [Place::Device(rank), Place::Host(rank)];
        self.pages.retain(|(place, ..), _| !gone.contains(place));
    }

    /// How many leading sources can be read. Only a lost peer may have gaps, which a real driver
    /// finds by their checksums.
    fn readable(&self, transfer: &Transfer) -> usize {
        let intact = |block: &&BlockCopy| {
            layers(transfer).all(|layer| {
                match self.pages.get(&self.page_of(transfer.from, block.from, layer)) {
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
