//! The time of one step of a worker.
//!
//! The ranks of a worker meet in every layer, so a step takes as long as its slowest rank's own
//! work, plus the experts that they share.

mod collectives;
mod layers;
mod parts;

use rustc_hash::FxHashMap;
use terrace_shape::{Architecture, Formats, Mixer};

use layers::{Bill, Layers};
pub use parts::{Part, Parts};

use crate::links::Wiring;
use crate::work::Attended;
use crate::{KvFormat, Layout, Profile, TimingError};

// The units of the parts that no kernel table measures. A stack's fitted factors scale them.
const HOST_S: f64 = 300e-6;
const SEQUENCE_S: f64 = 4e-6;
const EAGER_LAYER_S: f64 = 500e-6;
const REQUEST_S: f64 = 10e-3;
const TOKENIZE_S: f64 = 2e-6;
const LAG_STEPS: f64 = 2.0;
/// The most sizes of a step that are remembered.
const MEMO_LIMIT: usize = 1 << 15;

/// Speculative decoding, with a draft layer like DeepSeek's multi-token prediction.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Speculation {
    /// The tokens that are drafted for each step.
    pub draft_tokens: usize,
    /// The tokens that a step is assumed to yield on average, from 1 to `draft_tokens + 1`.
    pub acceptance_length: f64,
}

/// What decides the time of a worker's steps.
#[derive(Clone, Copy, Debug)]
pub struct Setup<'a> {
    /// The machine.
    pub profile: &'a Profile,
    /// How it is wired.
    pub wiring: Wiring,
    /// The model.
    pub model: &'a Architecture,
    /// The formats of its weights.
    pub formats: Formats,
    /// The format of its cache.
    pub kv: KvFormat,
    /// How the worker is spread.
    pub layout: Layout,
    /// Whether it speculates.
    pub speculation: Option<Speculation>,
    /// The factors of its serving stack.
    pub factors: Parts,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Phase {
    all: Attended,
    /// The same, as layers with a sliding window see it.
    windowed: Attended,
}

/// What one rank computes in a step. A [`StepModel`] fills it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Load {
    prefill: Phase,
    decode: Phase,
    logits: f64,
}

impl Load {
    /// The tokens of prompts.
    pub fn prefill_tokens(&self) -> usize {
        self.prefill.all.queries as usize
    }

    /// The sequences that decode.
    pub fn decoding(&self) -> usize {
        self.decode.all.sequences as usize
    }

    /// The mean context of those that decode.
    pub fn mean_context(&self) -> usize {
        (self.decode.all.keys / self.decode.all.sequences.max(1.0)) as usize
    }

    /// Moves the sequences that decode on by `tokens` each.
    pub fn advance(&mut self, tokens: f64) {
        let all = &mut self.decode.all;
        all.keys += tokens * all.sequences;
        all.pairs += tokens * all.queries;
    }

    fn tokens(&self) -> usize {
        (self.prefill.all.queries + self.decode.all.queries) as usize
    }
}

/// Times the steps of the workers of one pool.
#[derive(Clone, Debug)]
pub struct StepModel {
    layers: Layers,
    depth: f64,
    window: Option<f64>,
    drafts: f64,
    /// The smallest bucket, and the step between large ones.
    buckets: Option<(usize, usize)>,
    factors: Parts,
    per_token: FxHashMap<usize, Bill>,
    head: FxHashMap<usize, Bill>,
    routed: FxHashMap<(usize, usize), Bill>,
}

impl StepModel {
    /// Fails if the profile lacks a kernel or a network that the setup needs.
    pub fn new(setup: &Setup) -> Result<Self, TimingError> {
        let window = setup.model.mixers.iter().find_map(|(mixer, _)| match *mixer {
            Mixer::Grouped { window, .. } => window,
            _ => None,
        });
        let padding = setup.profile.padding.as_ref();
        Ok(Self {
            layers: Layers::new(setup)?,
            depth: setup.model.layers() as f64,
            window: window.map(|window| window as f64),
            drafts: setup.speculation.map_or(0.0, |s| s.draft_tokens as f64),
            buckets: padding.map(|p| (p.smallest_bucket.count(), p.bucket_step.count())),
            factors: setup.factors,
            per_token: FxHashMap::default(),
            head: FxHashMap::default(),
            routed: FxHashMap::default(),
        })
    }

    /// Adds `len` tokens of a prompt after `start` cached ones. `draws` if they end the prompt.
    pub fn add_prefill(&self, load: &mut Load, start: usize, len: usize, draws: bool) {
        self.add(&mut load.prefill, start as f64, len as f64);
        load.logits += f64::from(u8::from(draws));
    }

    /// Adds a sequence that decodes after `context` tokens.
    pub fn add_decode(&self, load: &mut Load, context: usize) {
        self.add(&mut load.decode, context as f64, 1.0 + self.drafts);
        load.logits += 1.0 + self.drafts;
    }

    /// Adds the last `len` tokens of a prompt whose other blocks were handed over. They are few
    /// enough to run as a decode does.
    pub fn add_tail(&self, load: &mut Load, start: usize, len: usize) {
        self.add(&mut load.decode, start as f64, len as f64);
        load.logits += 1.0;
    }

    fn add(&self, phase: &mut Phase, start: f64, len: f64) {
        phase.all.add(1.0, start, len, f64::INFINITY);
        if let Some(window) = self.window {
            phase.windowed.add(1.0, start, len, window);
        }
    }

    /// The tokens that a step is padded to. On a machine that compiles ahead, each is a program.
    pub fn bucket(&self, ranks: &[Load]) -> usize {
        self.padded(ranks.iter().map(Load::tokens).max().unwrap_or(0))
    }

    fn padded(&self, tokens: usize) -> usize {
        match self.buckets {
            None => tokens,
            Some((_, step)) if tokens > step => tokens.next_multiple_of(step),
            Some((smallest, step)) => tokens.next_power_of_two().min(step).max(smallest),
        }
    }

    /// The seconds of a step with one load for each rank.
    pub fn seconds(&mut self, ranks: &[Load]) -> f64 {
        self.itemized(ranks).0
    }

    /// The seconds of a step, and its parts before the stack's factors. Whatever those factors are,
    /// no operation is faster than the datasheet allows.
    pub fn itemized(&mut self, ranks: &[Load]) -> (f64, Parts) {
        let (mut bill, mut slowest, mut tokens) = (Bill::default(), 0.0, 0);
        for load in ranks.iter().filter(|load| load.tokens() > 0) {
            let own = self.rank(load);
            let seconds = own.parts.seconds(&self.factors).max(own.floor);
            if seconds > slowest {
                (bill, slowest) = (own, seconds);
            }
            tokens += load.tokens();
        }
        if tokens == 0 {
            return (0.0, Parts::default());
        }
        let most = self.bucket(ranks);
        let routed = || self.layers.routed(tokens as f64, most as f64);
        bill.add(remembered(&mut self.routed, (tokens, most), routed), 1.0);
        if ranks.iter().any(|load| load.decoding() > 0) && self.drafts > 0.0 {
            // Each draft is one more layer and the head.
            let rows = ranks.iter().map(Load::decoding).max().unwrap_or(1);
            let mut draft = *remembered(&mut self.head, rows, || self.layers.head(rows as f64));
            draft.add(&bill, self.depth.recip());
            bill.add(&draft, self.drafts);
        }
        bill.parts[Part::Host] = HOST_S;
        if self.buckets.is_none() && ranks.iter().any(|load| load.prefill_tokens() > 0) {
            bill.parts[Part::Eager] = EAGER_LAYER_S * self.depth;
        }
        (bill.parts.seconds(&self.factors).max(bill.floor), bill.parts)
    }

    fn rank(&mut self, load: &Load) -> Bill {
        let (tokens, rows) = (self.padded(load.tokens()), load.logits as usize);
        let per_token = || self.layers.per_token(tokens as f64);
        let mut bill = *remembered(&mut self.per_token, tokens, per_token);
        // The head runs in every step, on one row if no prompt ends there.
        let head = || self.layers.head(rows.max(1) as f64);
        bill.add(remembered(&mut self.head, rows, head), 1.0);
        self.layers.attention(load, &mut bill);
        bill.parts[Part::Sequences] = SEQUENCE_S * load.logits;
        bill
    }

    /// The parts of the time that a request spends outside the scheduler before its first token,
    /// while decode steps take `pace` seconds.
    pub fn front_end_parts(prompt: f64, pace: f64) -> Parts {
        let mut parts = Parts::default();
        parts[Part::Request] = REQUEST_S;
        parts[Part::Tokenize] = TOKENIZE_S * prompt;
        parts[Part::Lag] = LAG_STEPS * pace;
        parts
    }

    /// That time in seconds.
    pub fn front_end(&self, prompt: usize, pace: f64) -> f64 {
        Self::front_end_parts(prompt as f64, pace).seconds(&self.factors)
    }
}

fn remembered<K: std::hash::Hash + Eq>(
    memo: &mut FxHashMap<K, Bill>,
    key: K,
    compute: impl FnOnce() -> Bill,
) -> &Bill {
    if memo.len() == MEMO_LIMIT {
        memo.clear();
    }
    memo.entry(key).or_insert_with(compute)
}
