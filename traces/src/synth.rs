//! Seeded chat, RAG and agent workloads, with shared prefixes and think time.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::str::FromStr;
use std::time::Duration;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::{Distribution, StandardNormal, Zipf};
use rustc_hash::FxHashMap;

use crate::{Arrivals, BlockId, Follows, Invalid, Request, Trace};
use crate::{MAX_BLOCKS, MAX_REQUESTS, MAX_SPAN, MAX_TOKENS};

/// The time per output token that a turn's recorded arrival assumes. A replay waits for the real
/// answer instead.
const NOMINAL_TPOT: Duration = Duration::from_millis(20);
/// The standard deviation of the logarithm of lengths and think times.
const SIGMA: f64 = 0.6;

/// A kind of workload, which sets the defaults of [`Synth`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// A few turns with a person's think time.
    Chat,
    /// One question about one of many documents, some more popular than others.
    Rag,
    /// Many quick turns after a long prompt of tools, each adding a tool's result.
    Agent,
}

impl FromStr for Kind {
    type Err = Invalid;

    fn from_str(word: &str) -> Result<Self, Invalid> {
        match word {
            "chat" => Ok(Self::Chat),
            "rag" => Ok(Self::Rag),
            "agent" => Ok(Self::Agent),
            _ => Err(Invalid(format!("{word:?} is none of chat, rag, agent"))),
        }
    }
}

/// A workload. A prompt is a system prompt, perhaps a document, the turns so far and a message.
#[derive(Debug, Clone, PartialEq)]
pub struct Synth {
    /// How many requests to make.
    pub requests: usize,
    /// Requests a second, once as many conversations end as start.
    pub rate: f64,
    /// The gamma shape of the gaps between conversations. See [`Arrivals::new`].
    pub burstiness: f64,
    /// The mean number of turns in a conversation, which is geometric.
    pub turns: f64,
    /// The mean pause between an answer and the next turn.
    pub think_s: f64,
    /// The number of different system prompts.
    pub systems: u32,
    /// The length of a system prompt.
    pub system_tokens: u32,
    /// The number of different documents, whose popularity follows Zipf's law.
    pub documents: u32,
    /// The length of a document.
    pub document_tokens: u32,
    /// The mean length of a message.
    pub message_tokens: u32,
    /// The mean length of an answer.
    pub output_tokens: u32,
    /// A conversation ends before it outgrows this.
    pub context: u32,
    /// The tokens in a block.
    pub block_size: u32,
    /// The same seed gives the same trace.
    pub seed: u64,
}

impl Synth {
    /// The usual shape of `kind`.
    pub fn new(kind: Kind) -> Self {
        let chat = Self {
            requests: 1000,
            rate: 1.0,
            burstiness: 1.0,
            turns: 4.0,
            think_s: 15.0,
            systems: 4,
            system_tokens: 256,
            documents: 0,
            document_tokens: 2048,
            message_tokens: 80,
            output_tokens: 200,
            context: 131_072,
            block_size: 16,
            seed: 0,
        };
        match kind {
            Kind::Chat => chat,
            Kind::Rag => {
                Self { turns: 1.0, systems: 1, documents: 200, message_tokens: 40, ..chat }
            }
            Kind::Agent => Self {
                turns: 20.0,
                think_s: 2.0,
                systems: 1,
                system_tokens: 8192,
                message_tokens: 800,
                block_size: 64,
                ..chat
            },
        }
    }

    /// Makes the trace.
    pub fn generate(&self) -> Result<Trace, Invalid> {
        self.check()?;
        let mut starts =
            Arrivals::new(self.rate, self.burstiness, self.seed)?.of_conversations(self.turns);
        let mut maker = Maker {
            shape: self,
            rng: ChaCha8Rng::seed_from_u64(!self.seed),
            openings: FxHashMap::default(),
            blocks: 0,
        };
        let mut requests: Vec<Request> = Vec::with_capacity(self.requests);
        // The turns to come: when, after which request, and after how long a pause.
        let mut waiting: BinaryHeap<Reverse<(Duration, usize, Duration)>> = BinaryHeap::new();
        let mut next_start = starts.draw();
        while requests.len() < self.requests {
            let request = match waiting.peek() {
                Some(&Reverse((arrival, before, think))) if arrival <= next_start => {
                    waiting.pop();
                    let Request { input_tokens, output_tokens, blocks, .. } = &requests[before];
                    let follows = Some(Follows { request: before, think: Some(think) });
                    let turn = maker.turn(input_tokens + output_tokens, blocks.clone());
                    Request { arrival, follows, ..turn }
                }
                _ => {
                    let arrival = std::mem::replace(&mut next_start, starts.draw());
                    Request { arrival, ..maker.first_turn() }
                }
            };
            if let Some(think) = maker.think_after(&request) {
                let arrival = request.arrival + NOMINAL_TPOT * request.output_tokens + think;
                waiting.push(Reverse((arrival.min(MAX_SPAN), requests.len(), think)));
            }
            requests.push(request);
        }
        Ok(Trace::new(requests, Some(self.block_size), true))
    }

    fn opening_tokens(&self) -> u32 {
        self.system_tokens + if self.documents > 0 { self.document_tokens } else { 0 }
    }

    fn check(&self) -> Result<(), Invalid> {
        Invalid::unless_in("--turns", self.turns, 1.0..=1e6)?;
        Invalid::unless_in("--think", self.think_s, 0.0..=1e6)?;
        for (flag, count, least) in [
            ("--systems", self.systems, 1),
            ("--system-tokens", self.system_tokens, 0),
            ("--documents", self.documents, 0),
            ("--document-tokens", self.document_tokens, 0),
            ("--message-tokens", self.message_tokens, 1),
            ("--output-tokens", self.output_tokens, 1),
            ("--trace-block-size", self.block_size, 1),
        ] {
            Invalid::unless_in(flag, count, least..=MAX_TOKENS)?;
        }
        let turn = self.message_tokens + self.output_tokens;
        Invalid::unless_in("--context", self.context, self.opening_tokens() + turn..=MAX_TOKENS)?;
        let prompt = f64::from(self.opening_tokens()) + f64::from(turn) * self.turns;
        let blocks = (prompt.min(f64::from(self.context)) / f64::from(self.block_size)).max(1.0);
        let most = MAX_REQUESTS.min(MAX_BLOCKS / blocks as usize);
        Invalid::unless_in("--requests", self.requests, 1..=most).map(drop)
    }
}

struct Maker<'a> {
    shape: &'a Synth,
    rng: ChaCha8Rng,
    /// The whole blocks of each system prompt, alone or with a document after it.
    openings: FxHashMap<(u32, Option<u32>), Vec<BlockId>>,
    blocks: usize,
}

impl Maker<'_> {
    fn first_turn(&mut self) -> Request {
        let Synth { systems, system_tokens, documents, .. } = *self.shape;
        let system = self.rng.random_range(0..systems);
        let mut blocks = self.opening((system, None), system_tokens, Vec::new());
        // Zipf's law refuses zero documents.
        if let Ok(popularity) = Zipf::new(f64::from(documents), 1.0) {
            let document = popularity.sample(&mut self.rng) as u32;
            blocks = self.opening((system, Some(document)), self.shape.opening_tokens(), blocks);
        }
        self.turn(self.shape.opening_tokens(), blocks)
    }

    /// The blocks of the opening `key`, which is `tokens` long and starts with `blocks`.
    fn opening(
        &mut self,
        key: (u32, Option<u32>),
        tokens: u32,
        blocks: Vec<BlockId>,
    ) -> Vec<BlockId> {
        if !self.openings.contains_key(&key) {
            let blocks = self.extended(blocks, tokens);
            self.openings.insert(key, blocks);
        }
        self.openings[&key].clone()
    }

    /// A request that adds a message to `history` tokens, of which `blocks` are known.
    fn turn(&mut self, history: u32, blocks: Vec<BlockId>) -> Request {
        let room = self.shape.context - history;
        let message = self.length(self.shape.message_tokens).min(room - 1);
        let output_tokens = self.length(self.shape.output_tokens).min(room - message);
        let input_tokens = history + message;
        let blocks = self.extended(blocks, input_tokens);
        Request { input_tokens, output_tokens, blocks, ..Request::default() }
    }

    /// The pause before the next turn, if the conversation goes on.
    fn think_after(&mut self, request: &Request) -> Option<Duration> {
        let Synth { turns, think_s, message_tokens, output_tokens, context, .. } = *self.shape;
        let needed = request.input_tokens + request.output_tokens + message_tokens + output_tokens;
        let goes_on = needed <= context && self.rng.random_bool(1.0 - 1.0 / turns);
        goes_on.then(|| Duration::from_millis((1e3 * self.log_normal(think_s)).round() as u64))
    }

    /// `blocks`, and new ones up to the last whole block of `tokens`.
    fn extended(&mut self, mut blocks: Vec<BlockId>, tokens: u32) -> Vec<BlockId> {
        blocks.resize_with((tokens / self.shape.block_size) as usize, || {
            self.blocks += 1;
            BlockId::new(self.blocks - 1)
        });
        blocks
    }

    fn length(&mut self, mean: u32) -> u32 {
        (self.log_normal(f64::from(mean)).round() as u32).max(1)
    }

    fn log_normal(&mut self, mean: f64) -> f64 {
        let normal: f64 = StandardNormal.sample(&mut self.rng);
        mean * (SIGMA * normal - SIGMA * SIGMA / 2.0).exp()
    }
}
