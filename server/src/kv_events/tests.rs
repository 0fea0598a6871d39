//! Drives a scheduler at random, and compares a consumer's mirror with its pools after every call.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use terrace_kvcache::{
    CacheGroups, Namespace, PerTier, Presence, RankTiers, Selection, Tier, TokenId, Transfer,
};
use terrace_scheduler::{
    Batch, ChunkOutput, Command, Config, Content, Event, Limits, RankConfig, RankId, Request,
    RequestId, Role, SampledToken, Scheduler, Stopping, Strategy,
};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::catalog::Catalog;
use super::event::{KvEvent, medium, short_hash};
use super::tap::Tap;
use super::update::Update;

const BLOCK: usize = 4;
const RANKS: usize = 2;
const HYBRID: CacheGroups =
    CacheGroups { full: true, window_width: 1, window_tail: 1, state_blocks: 2 };

/// What a consumer knows of one rank.
#[derive(Default)]
struct Mirror(HashSet<(&'static str, u64)>);

struct Run {
    random: StdRng,
    namespace: Namespace,
    scheduler: Scheduler,
    tap: Tap,
    updates: UnboundedReceiver<Update>,
    catalog: Catalog,
    steps: [VecDeque<Batch>; RANKS],
    copies: Vec<Transfer>,
    /// The tokens of each request, and whether it is salted.
    sequences: Vec<(Vec<TokenId>, bool)>,
    /// The parent and tokens of each block that an unsalted request has had.
    rows: HashMap<u64, (Option<u64>, Vec<TokenId>)>,
    mirrors: [Mirror; RANKS],
    stored: HashSet<&'static str>,
}

impl Mirror {
    fn apply(&mut self, event: &KvEvent, rows: &HashMap<u64, (Option<u64>, Vec<TokenId>)>) {
        match event {
            KvEvent::BlockStored(run) => {
                assert_eq!(run.token_ids.len(), run.block_hashes.len() * BLOCK);
                let mut parent = run.parent_block_hash;
                for (&hash, tokens) in run.block_hashes.iter().zip(run.token_ids.chunks(BLOCK)) {
                    assert_eq!(rows[&hash], (parent.replace(hash), tokens.to_vec()));
                    assert!(self.0.insert((run.medium, hash)), "stored twice");
                }
            }
            KvEvent::BlockRemoved { block_hashes, medium, .. } => {
                assert!(block_hashes.iter().all(|&hash| self.0.remove(&(*medium, hash))));
            }
            KvEvent::AllBlocksCleared => assert!(self.0.is_empty()),
        }
    }
}

impl Run {
    fn new(seed: u64) -> Self {
        let limits = Limits {
            block_size: BLOCK,
            groups: if seed.is_multiple_of(3) { HYBRID } else { CacheGroups::FULL },
            device_blocks: 32,
            max_model_len: 64,
            max_num_seqs: 3,
            max_num_batched_tokens: 12,
            max_queued: 8,
        };
        let load_time = PerTier([0, 1, 2, 3].map(Duration::from_nanos));
        let tiers = RankTiers {
            takes_back: true,
            host_blocks: 24,
            disk_blocks: 48,
            lent_blocks: 4,
            load_time,
        };
        let roles =
            if seed.is_multiple_of(2) { [Role::Both; 2] } else { [Role::Prefill, Role::Decode] };
        let mut scheduler = Scheduler::new(Config {
            ranks: roles.map(|role| RankConfig { role, limits, tiers }).into(),
            layers: 1,
            strategy: Strategy { min_prefill_tokens: 8, ..Strategy::default() },
        });
        scheduler.keep_journal();
        let (sender, updates) = unbounded_channel();
        Self {
            random: StdRng::seed_from_u64(seed),
            namespace: Namespace::new(b"model", "", "", BLOCK),
            scheduler,
            tap: Tap::new(sender),
            updates,
            catalog: Catalog::new(BLOCK, RANKS),
            steps: Default::default(),
            copies: Vec::new(),
            sequences: Vec::new(),
            rows: HashMap::new(),
            mirrors: Default::default(),
            stored: HashSet::new(),
        }
    }

    fn act(&mut self) {
        let (rank, request) = (
            self.random.random_range(0..RANKS),
            self.random.random_range(0..=self.sequences.len()),
        );
        match self.random.random_range(0..400) {
            0..30 => self.add(request),
            30..36 => {
                self.scheduler.cancel(RequestId(self.sequences.len().saturating_sub(2) as u64))
            }
            36..38 if let Some((tokens, _)) = self.sequences.get(request) => {
                let content = Content::from_tokens(tokens.clone(), self.namespace.hasher(None));
                self.scheduler.delete(&Selection::rows(content.block_hashes()), &Tier::ALL);
            }
            38 => _ = self.scheduler.delete(&Selection::Tenant(0), &[Tier::Device, Tier::Host]),
            39..160 => self.schedule(rank),
            160..280 => self.complete(rank),
            _ => self.copy(),
        }
        self.check();
    }

    /// Adds a request that begins like an earlier one.
    fn add(&mut self, like: usize) {
        let mut tokens = self.sequences.get(like).map(|it| it.0.clone()).unwrap_or_default();
        tokens.truncate(self.random.random_range(0..32));
        tokens
            .extend((0..self.random.random_range(1..12)).map(|_| self.random.random_range(0..50)));
        let (id, salted) = (RequestId(self.sequences.len() as u64), self.random.random_bool(0.2));
        let hasher = self.namespace.hasher(salted.then_some("salt"));
        let content = Content::from_tokens(tokens.clone(), hasher);
        let stopping = Stopping { stop_tokens: vec![0], ..Stopping::after(12) };
        let (sampling, parent) = (Arc::default(), None);
        let request = Request { id, parent, content: content.clone(), sampling, stopping };
        if self.scheduler.add(request).is_ok() {
            self.tap.arrived(id, content);
            self.sequences.push((tokens, salted));
            self.learn(id);
        }
    }

    fn learn(&mut self, id: RequestId) {
        let (tokens, false) = &self.sequences[id.0 as usize] else { return };
        let (mut hashes, mut parent) = (Vec::new(), None);
        self.namespace.hasher(None).extend(&mut hashes, tokens);
        for (hash, tokens) in hashes.into_iter().map(short_hash).zip(tokens.chunks(BLOCK)) {
            self.rows.insert(hash, (parent.replace(hash), tokens.into()));
        }
    }

    fn schedule(&mut self, rank: usize) {
        self.steps[rank].extend(self.scheduler.schedule(RankId(rank as u32)));
    }

    fn complete(&mut self, rank: usize) {
        let Some(batch) = self.steps[rank].pop_front() else { return };
        let outputs = batch.chunks.iter().map(|chunk| {
            let token = self.random.random_range(0..8);
            let sampled = chunk.sample.as_ref().map(|_| SampledToken { token, logprobs: None });
            ChunkOutput { sampled, ..ChunkOutput::default() }
        });
        self.scheduler.complete(RankId(rank as u32), outputs.collect());
    }

    fn copy(&mut self) {
        if !self.copies.is_empty() {
            let copy = self.copies.remove(self.random.random_range(0..self.copies.len()));
            let copied = copy.blocks.len() - usize::from(self.random.random_bool(0.02));
            self.scheduler.transfer_done(copy.id, copied, Duration::ZERO);
        }
    }

    fn check(&mut self) {
        self.copies.extend(self.scheduler.commands().filter_map(|command| match command {
            Command::Copy(transfer) => Some(transfer),
            _ => None,
        }));
        for (id, event) in self.scheduler.events().collect::<Vec<_>>() {
            self.tap.happened(id, &event);
            if let Event::Token(sampled) = event {
                self.sequences[id.0 as usize].0.push(sampled.token);
                self.learn(id);
            }
        }
        self.tap.flush(&mut self.scheduler);
        while let Ok(update) = self.updates.try_recv() {
            for (mirror, events) in self.mirrors.iter_mut().zip(self.catalog.apply(update)) {
                assert_parents_come_first(&events, mirror);
                events.iter().for_each(|event| mirror.apply(event, &self.rows));
                self.stored.extend(mirror.0.iter().map(|block| block.0));
            }
        }
        for (rank, mirror) in self.mirrors.iter().enumerate() {
            let cached = self.scheduler.cache().contents().filter_map(|it| {
                let (hash, is_own) = (short_hash(it.hash), it.rank.index() == rank);
                let counts = it.presence == Presence::Present && self.rows.contains_key(&hash);
                Some((medium(it.tier).filter(|_| is_own && counts)?, hash))
            });
            assert_eq!(mirror.0, cached.collect());
        }
    }
}

/// A parent that the consumer lacks must not come later in the batch than its child.
fn assert_parents_come_first(events: &[KvEvent], mirror: &Mirror) {
    let (mut known, mut missed): (HashSet<_>, _) =
        (mirror.0.iter().map(|block| block.1).collect(), HashSet::new());
    for event in events {
        if let KvEvent::BlockStored(run) = event {
            missed.extend(run.parent_block_hash.filter(|parent| !known.contains(parent)));
            assert!(run.block_hashes.iter().all(|hash| !missed.contains(hash)));
            known.extend(&run.block_hashes);
        }
    }
}

#[test]
fn a_mirror_of_the_events_has_the_unsalted_blocks_of_every_pool_and_no_tokens_are_left_behind() {
    let mut media = HashSet::<&str>::new();
    for seed in 0..18 {
        let mut run = Run::new(seed);
        (0..1500).for_each(|_| run.act());
        for (rank, mirror) in run.mirrors.iter().enumerate() {
            let (snapshot, mut late) = (run.catalog.snapshot(rank), Mirror::default());
            assert_parents_come_first(&snapshot, &late);
            snapshot.iter().for_each(|event| late.apply(event, &run.rows));
            assert_eq!(late.0, mirror.0);
        }
        (0..run.sequences.len() as u64).for_each(|id| run.scheduler.cancel(RequestId(id)));
        for turn in 0..1000 {
            run.complete(turn % RANKS);
            run.copy();
            run.check();
        }
        run.scheduler.delete(&Selection::Tenant(0), &Tier::ALL);
        run.check();
        assert_eq!(run.catalog.size(), 0, "seed {seed}");
        media.extend(run.stored);
    }
    assert_eq!(media, ["GPU", "CPU", "STORAGE"].into());
}
