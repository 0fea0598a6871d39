//! Joins the hashes that the pools have with the tokens that requests bring, and makes the events.
//!
//! A block is *published* in a pool exactly while it is complete there and its tokens are known.
//! Tokens are kept while a request or any pool has the block, as it may move down long after it was
//! computed. A block that was found on disk has none until a request or a hint names it.

use std::collections::HashMap;

use terrace_kvcache::{BlockHash, Presence, Residency, Tier, TokenId};
use terrace_scheduler::{Content, RankId, RequestId};

use super::event::{GROUP, KvEvent, Stored, medium, short_hash};
use super::update::{Note, Update};

struct Row {
    index: usize,
    parent: Option<u64>,
    tokens: Box<[TokenId]>,
}

struct Place {
    rank: RankId,
    tier: Tier,
    presence: Presence,
    published: bool,
}

#[derive(Default)]
struct Block {
    row: Option<Row>,
    requests: u32,
    places: Vec<Place>,
}

/// Blocks, each with its medium.
type Blocks = Vec<(BlockHash, &'static str)>;

pub(super) struct Catalog {
    block_size: usize,
    blocks: HashMap<BlockHash, Block>,
    requests: HashMap<RequestId, Content>,
    /// How many blocks each rank has published.
    published: Vec<usize>,
    /// The blocks that the update in hand may have changed.
    touched: Vec<BlockHash>,
}

impl Catalog {
    pub(super) fn new(block_size: usize, ranks: usize) -> Self {
        Self {
            block_size,
            blocks: HashMap::new(),
            requests: HashMap::new(),
            published: vec![0; ranks],
            touched: Vec::new(),
        }
    }

    /// The events of each rank.
    pub(super) fn apply(&mut self, Update { notes, journal }: Update) -> Vec<Vec<KvEvent>> {
        notes.into_iter().for_each(|note| self.note(note));
        journal.into_iter().for_each(|residency| self.place(residency));
        let changes = self.settle();
        let events = |(rank, [gained, lost]): (usize, [Blocks; 2])| {
            self.published[rank] = self.published[rank] + gained.len() - lost.len();
            // Gains go first, as a consumer may need a parent that is leaving to place its child.
            let mut events = self.stored(gained);
            events.extend(removed(&lost));
            if self.published[rank] == 0 && !lost.is_empty() {
                events.push(KvEvent::AllBlocksCleared);
            }
            events
        };
        changes.into_iter().enumerate().map(events).collect()
    }

    /// Events that lead from any state to what a rank has published.
    pub(super) fn snapshot(&self, rank: usize) -> Vec<KvEvent> {
        let blocks = self.blocks.iter().flat_map(|(&hash, block)| {
            let places =
                block.places.iter().filter(move |it| it.published && it.rank.index() == rank);
            places.filter_map(move |place| Some((hash, medium(place.tier)?)))
        });
        let mut events = self.stored(blocks.collect());
        events.insert(0, KvEvent::AllBlocksCleared);
        events
    }

    /// How many blocks and requests it keeps anything of.
    #[cfg(test)]
    pub(super) fn size(&self) -> usize {
        self.blocks.len() + self.requests.len()
    }

    fn note(&mut self, note: Note) {
        match note {
            Note::Arrived(id, content) => {
                self.learn(&content, 0, 1);
                self.requests.insert(id, content);
            }
            Note::Sampled(id, token) => {
                let mut content = self.requests.remove(&id).expect("it has arrived");
                let known = content.block_hashes().len();
                content.push(token);
                self.learn(&content, known, 1);
                self.requests.insert(id, content);
            }
            Note::Left(id) => {
                for hash in self.requests.remove(&id).expect("it has arrived").block_hashes().iter()
                {
                    self.blocks.get_mut(hash).expect("a request keeps its blocks").requests -= 1;
                    self.touched.push(*hash);
                }
            }
            Note::Named(content) => self.learn(&content, 0, 0),
        }
    }

    /// Keeps the tokens of the rows from `first` on, for this many more requests.
    fn learn(&mut self, content: &Content, first: usize, requests: u32) {
        let (hashes, tokens) = (content.block_hashes(), content.tokens().expect("it is unsalted"));
        let rows = hashes.iter().zip(tokens.chunks_exact(self.block_size)).enumerate();
        for (index, (&hash, tokens)) in rows.skip(first) {
            let block = self.blocks.entry(hash).or_default();
            block.requests += requests;
            if block.row.is_none() {
                let parent = hashes[..index].last().copied().map(short_hash);
                block.row = Some(Row { index, parent, tokens: tokens.into() });
                self.touched.push(hash);
            }
        }
    }

    fn place(&mut self, Residency { rank, tier, hash, presence }: Residency) {
        let places = &mut self.blocks.entry(hash).or_default().places;
        match places.iter_mut().find(|place| (place.rank, place.tier) == (rank, tier)) {
            Some(place) => place.presence = presence,
            None => places.push(Place { rank, tier, presence, published: false }),
        }
        self.touched.push(hash);
    }

    /// Brings the touched blocks up to date, and gives what each rank has gained and lost.
    fn settle(&mut self) -> Vec<[Blocks; 2]> {
        let mut changes = vec![<[Blocks; 2]>::default(); self.published.len()];
        for hash in std::mem::take(&mut self.touched) {
            let Some(block) = self.blocks.get_mut(&hash) else { continue };
            for place in &mut block.places {
                let is_due = block.row.is_some() && place.presence == Presence::Present;
                if let Some(medium) = medium(place.tier).filter(|_| is_due != place.published) {
                    let [gained, lost] = &mut changes[place.rank.index()];
                    if is_due { gained } else { lost }.push((hash, medium));
                    place.published = is_due;
                }
            }
            block.places.retain(|place| place.presence != Presence::Absent);
            if block.places.is_empty() && block.requests == 0 {
                self.blocks.remove(&hash);
            }
        }
        changes
    }

    /// Joins blocks into runs, in an order in which each parent comes before its children.
    fn stored(&self, blocks: Blocks) -> Vec<KvEvent> {
        let row = |hash| self.blocks[&hash].row.as_ref().expect("a published block has tokens");
        let mut rows: Vec<_> = blocks
            .into_iter()
            .map(|(hash, medium)| (row(hash), short_hash(hash), medium))
            .collect();
        rows.sort_by_key(|(row, ..)| row.index);
        let (mut runs, mut by_last) = (Vec::new(), HashMap::new());
        for (row, hash, medium) in rows {
            let run = by_last.remove(&(row.parent, medium)).unwrap_or_else(|| {
                runs.push(Stored {
                    parent_block_hash: row.parent,
                    block_size: self.block_size,
                    medium,
                    group_idx: GROUP,
                    ..Stored::default()
                });
                runs.len() - 1
            });
            runs[run].block_hashes.push(hash);
            runs[run].token_ids.extend(&row.tokens);
            by_last.insert((Some(hash), medium), run);
        }
        runs.into_iter().map(KvEvent::BlockStored).collect()
    }
}

fn removed(blocks: &Blocks) -> impl Iterator<Item = KvEvent> {
    Tier::ALL.into_iter().filter_map(medium).filter_map(|medium| {
        let own = blocks.iter().filter(|block| block.1 == medium);
        let block_hashes: Vec<_> = own.map(|block| short_hash(block.0)).collect();
        let is_empty = block_hashes.is_empty();
        (!is_empty).then_some(KvEvent::BlockRemoved { block_hashes, medium, group_idx: GROUP })
    })
}
