//! A driver and a toy backend that check the invariants after every call.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;

use terrace_kvcache::Namespace;
use terrace_scheduler::{
    Batch, ChunkOutput, Content, Event, FinishReason, Input, Limits, Pick, Request, RequestId,
    Sampling, Scheduler, Stopping, TokenId,
};

pub(crate) const VOCAB: TokenId = 7;

/// The toy's "key and value" at a position: a digest of the whole prefix.
fn digest(before: u64, token: TokenId) -> u64 {
    (before ^ u64::from(token)).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(23) ^ 1
}

/// The toy's next token, from the keys and values of all positions.
fn predict(entries: impl Iterator<Item = u64>, banned: &[TokenId]) -> TokenId {
    let first = (entries.fold(0, u64::wrapping_add) % u64::from(VOCAB)) as TokenId;
    (first..).map(|token| token % VOCAB).find(|token| !banned.contains(token)).unwrap()
}

/// What the toy answers with no scheduler, batch or cache.
pub(crate) fn expected(prompt: &[TokenId], stopping: &Stopping) -> Vec<TokenId> {
    let mut tokens = prompt.to_vec();
    for drawn in 0..stopping.max_tokens {
        let entries = tokens.iter().scan(0, |state, &token| {
            *state = digest(*state, token);
            Some(*state)
        });
        let banned: &[_] = if drawn < stopping.min_tokens { &stopping.stop_tokens } else { &[] };
        let token = predict(entries, banned);
        tokens.push(token);
        if stopping.stop_tokens.contains(&token) {
            break;
        }
    }
    tokens.split_off(prompt.len())
}

#[derive(Debug, Default)]
pub(crate) struct Outcome {
    pub(crate) cached_tokens: Option<usize>,
    pub(crate) scored: Vec<TokenId>,
    pub(crate) tokens: Vec<TokenId>,
    pub(crate) finish: Option<FinishReason>,
}

pub(crate) struct Rig {
    pub(crate) scheduler: Scheduler,
    pub(crate) limits: Limits,
    pub(crate) outcomes: BTreeMap<RequestId, Outcome>,
    pub(crate) computed_tokens: usize,
    /// Steps run only when they complete, so a block that is reused too early gets overwritten.
    in_flight: VecDeque<Batch>,
    memory: Vec<u64>,
    last_drawn: HashMap<RequestId, TokenId>,
}

pub(crate) fn limits(block_size: usize, device_blocks: u32) -> Limits {
    Limits {
        block_size,
        device_blocks,
        max_model_len: 200,
        max_num_seqs: 4,
        max_num_batched_tokens: 16,
        max_queued: 64,
    }
}

impl Rig {
    pub(crate) fn new(limits: Limits) -> Self {
        Self {
            scheduler: Scheduler::new(limits),
            limits,
            outcomes: BTreeMap::new(),
            computed_tokens: 0,
            in_flight: VecDeque::new(),
            memory: vec![0; limits.cache_tokens()],
            last_drawn: HashMap::new(),
        }
    }

    pub(crate) fn request(&self, id: u64, prompt: &[TokenId], stopping: Stopping) -> Request {
        let namer = Namespace::new(b"toy", "", "", self.limits.block_size).namer(None);
        Request {
            id: RequestId(id),
            content: Content::from_tokens(prompt.to_vec(), namer),
            sampling: Arc::new(Sampling::default()),
            stopping,
        }
    }

    pub(crate) fn add(&mut self, id: u64, prompt: &[TokenId], max_tokens: usize) {
        let request = self.request(id, prompt, Stopping::after(max_tokens));
        self.scheduler.add(request).unwrap();
    }

    pub(crate) fn outcome(&self, id: u64) -> &Outcome {
        &self.outcomes[&RequestId(id)]
    }

    pub(crate) fn cancel(&mut self, id: u64) {
        self.scheduler.cancel(RequestId(id));
        self.check();
    }

    pub(crate) fn schedule(&mut self) -> Option<Batch> {
        let batch = self.scheduler.schedule();
        self.check();
        let batch = batch?;
        assert!(batch.tokens() <= self.limits.max_num_batched_tokens, "over the token budget");
        assert!(batch.chunks.len() <= self.limits.max_num_seqs, "too many requests");
        for chunk in &batch.chunks {
            assert!(chunk.len > 0);
            assert_eq!(self.outcomes[&chunk.request].finish, None, "work for an ended request");
        }
        self.in_flight.push_back(batch.clone());
        Some(batch)
    }

    pub(crate) fn complete(&mut self) -> bool {
        let Some(batch) = self.in_flight.pop_front() else { return false };
        self.computed_tokens += batch.tokens();
        let outputs = self.run(&batch);
        self.scheduler.complete(outputs);
        self.check();
        true
    }

    /// Runs to the end with up to `depth` steps in flight.
    pub(crate) fn drain(&mut self, depth: usize) {
        for _ in 0..100_000 {
            while self.in_flight.len() < depth && self.schedule().is_some() {}
            if !self.complete() {
                break;
            }
        }
        assert!(self.scheduler.is_idle(), "stuck at {:?}", self.scheduler.stats());
        assert_eq!(self.scheduler.stats().blocks.held, 0);
    }

    fn run(&mut self, batch: &Batch) -> Vec<ChunkOutput> {
        let size = self.limits.block_size;
        let before = std::mem::take(&mut self.last_drawn);
        let mut outputs = Vec::new();
        for chunk in &batch.chunks {
            let slot = |at: usize| chunk.blocks[at / size].index() * size + at % size;
            let tokens = match &chunk.input {
                Input::Tokens(tokens) => tokens.clone(),
                Input::Drawn => vec![before[&chunk.request]],
                Input::Opaque => vec![0; chunk.len],
            };
            assert_eq!(tokens.len(), chunk.len);
            for (at, token) in (chunk.start..).zip(tokens) {
                let before = at.checked_sub(1).map_or(0, |at| self.memory[slot(at)]);
                self.memory[slot(at)] = digest(before, token);
            }
            let end = chunk.start + chunk.len;
            let mut output = ChunkOutput::default();
            if let Some(score) = &chunk.score {
                assert!(chunk.start <= score.start && score.start + score.targets.len() <= end);
                output
                    .scored
                    .extend(score.targets.iter().map(|&token| Pick { token, logprobs: None }));
            }
            if let Some(draw) = &chunk.draw {
                let banned: Vec<_> = draw.mask.iter().flat_map(|mask| mask.banned()).collect();
                let token = predict((0..end).map(|at| self.memory[slot(at)]), &banned);
                self.last_drawn.insert(chunk.request, token);
                output.drawn = Some(Pick { token, logprobs: None });
            }
            outputs.push(output);
        }
        outputs
    }

    fn check(&mut self) {
        self.scheduler.audit().unwrap();
        assert!(self.scheduler.stats().running <= self.limits.max_num_seqs);
        for (id, event) in self.scheduler.events() {
            let outcome = self.outcomes.entry(id).or_default();
            assert_eq!(outcome.finish, None, "{event:?} after the end");
            match event {
                Event::Started { cached_tokens } => {
                    assert_eq!(outcome.cached_tokens.replace(cached_tokens), None);
                }
                Event::Scored(picks) => outcome.scored.extend(picks.iter().map(|pick| pick.token)),
                Event::Token(pick) => outcome.tokens.push(pick.token),
                Event::Finished(reason) => outcome.finish = Some(reason),
            }
        }
    }
}
