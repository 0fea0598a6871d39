//! Fills a step by how long it will take, for a device on which a full token budget takes seconds.
//!
//! Every stream gets its token. Prompts share an *allowance* of what time is left, the cheapest
//! first, so a short one does not queue behind a long one. The oldest keeps a part of each step, so
//! short ones cannot starve it. All costs are in the token times of [`Speed`].

use std::time::Duration;

use terrace_kvcache::{Cache, Tier};

use super::admission::Scan;
use super::room::Shortage;
use super::speed::{Speed, StepWork};
use super::{Rank, Shared};
use crate::Batch;
use crate::sequence::Sequence;

/// The most that a long prompt takes of a step, as a share of the token budget. With a budget of 512
/// that is under a tenth of a 4,000-token prefill, and it is what a new request may have to sit out.
const LONGEST: f64 = 0.75;
/// Prompts get at least this many times a step's fixed cost, or too much time would go to that.
/// It rises from the first figure to the second as prompts queue, since throughput then matters more.
const LEAST_OVER_FIXED: (usize, usize) = (4, 16);
/// The share of the allowance that a prompt gets while younger ones go before it.
const OVERTAKEN_SHARE: f64 = 0.25;
/// A prompt goes before the oldest only if it costs at most this share of what is left of that.
const SHORT: f64 = 0.5;
/// Prompts are cut at multiples of this many tokens, as matrix units pad their rows to it.
const CHUNK_UNIT: usize = 16;

/// What a running request has left of its prompt.
#[derive(Clone, Copy, Debug)]
struct Prompt {
    /// Its place among the running.
    index: usize,
    arrival: u64,
    start: usize,
    len: usize,
    cost: f64,
}

impl Rank {
    pub(super) fn fill_by_time(
        &mut self,
        max_step: Duration,
        admits: bool,
        shortage: &mut Shortage,
        shared: &mut Shared,
    ) -> Batch {
        let mut budget = self.limits.max_num_batched_tokens;
        // Each gets room for a token. The rest of a prompt takes only what is free.
        let (mut lens, mut prompts, mut decodes) = (Vec::new(), Vec::new(), 0.0);
        while let Some(seq) =
            self.running.get(lens.len()).filter(|_| !shortage.sits_out(lens.len()))
        {
            let (start, remaining) = (seq.scheduled(), seq.remaining());
            let room = self.make_room(lens.len(), remaining.min(budget).min(1), shortage, shared);
            let len = if remaining == 1 { room } else { 0 };
            decodes += self.speed.cost(StepWork::chunk(start, len));
            budget -= len;
            // One without room would take the allowance from those that can use it.
            prompts.extend(self.prompt(lens.len()).filter(|_| room > 0));
            lens.push(len);
        }

        let mut scan = Scan::default();
        while admits && budget > 0 && !shortage.bars_admission() {
            let allowance = self.allowance(max_step, decodes, &prompts);
            let (id, limits, speed) = (self.id, self.limits, self.speed);
            let is_due = |seq: &Sequence, cache: &Cache| {
                let cached = cache.lookup(id, &Tier::ALL, seq.reusable(&limits)).total();
                let start = cached * limits.block_size;
                let cost = speed.cost(StepWork::chunk(start, seq.known() - start));
                is_due(seq.arrival, cost, &prompts, allowance)
            };
            if !self.admit(&mut scan, shared, is_due) {
                break;
            }
            let seq = &self.running[lens.len()];
            let len = usize::from(seq.remaining() == 1);
            decodes += self.speed.cost(StepWork::chunk(seq.scheduled(), len));
            budget -= len;
            prompts.extend(self.prompt(lens.len()));
            lens.push(len);
        }

        let allowance = self.allowance(max_step, decodes, &prompts);
        share_out(&self.speed, prompts, (allowance, budget), &mut lens);
        let pool = &mut shared.pool(self.id, &self.limits);
        let chunk = |(seq, len): (&mut Sequence, usize)| match seq.reserve(len, pool) {
            0 => None,
            len => Some(seq.take(len, pool.limits)),
        };
        Batch { chunks: self.running.iter_mut().zip(lens).filter_map(chunk).collect() }
    }

    fn prompt(&self, index: usize) -> Option<Prompt> {
        let seq = &self.running[index];
        let (arrival, start, len) = (seq.arrival, seq.scheduled(), seq.remaining());
        let cost = self.speed.cost(StepWork::chunk(start, len));
        (len > 1).then_some(Prompt { index, arrival, start, len, cost })
    }

    /// What `prompts` may cost in a step whose streams cost `decodes`.
    fn allowance(&self, max_step: Duration, decodes: f64, prompts: &[Prompt]) -> f64 {
        let (budget, fixed) = (self.limits.max_num_batched_tokens, self.speed.fixed());
        // Cutting prompts that one step can take whole would only cost throughput.
        let most = match prompts.iter().all(|prompt| prompt.start + prompt.len <= budget) {
            true => self.speed.cost(StepWork::chunk(0, budget + 1)),
            false => LONGEST * budget as f64,
        };
        if !self.running.iter().any(Sequence::is_streaming) {
            return most;
        }
        let left = self.speed.within(max_step).map_or(0.0, |time| time - fixed - decodes);
        let (one, many) = LEAST_OVER_FIXED;
        let least = (one * (prompts.len() + self.waiting.len())).clamp(one, many) as f64 * fixed;
        // However slow the streams are by themselves, they get no more than half of the time.
        left.max(decodes).max(least).min(most)
    }
}

/// Whether a waiting prompt would get a part of this step, in its turn or as a short one. Any other
/// would hold blocks for nothing.
fn is_due(arrival: u64, cost: f64, prompts: &[Prompt], allowance: f64) -> bool {
    let leave_room = |before: &dyn Fn(&&Prompt) -> bool| {
        prompts.iter().filter(before).map(|prompt| prompt.cost).sum::<f64>() < allowance
    };
    leave_room(&|prompt| prompt.arrival < arrival)
        || prompts.iter().any(|prompt| cost <= SHORT * prompt.cost)
            && leave_room(&|prompt| prompt.cost <= cost)
}

/// Divides an allowance and a number of tokens among `prompts`, and writes the tokens to `lens`.
fn share_out(
    speed: &Speed,
    mut prompts: Vec<Prompt>,
    (allowance, mut tokens): (f64, usize),
    lens: &mut [usize],
) {
    let Some(&oldest) = prompts.iter().min_by_key(|prompt| prompt.arrival) else { return };
    let key = |p: &Prompt| if p.index == oldest.index { SHORT * p.cost } else { p.cost };
    prompts.sort_by(|a, b| key(a).total_cmp(&key(b)));
    let cut = |prompt: &Prompt, cost: f64| match cost >= prompt.cost {
        true => prompt.len,
        false => speed.tokens_for(cost, prompt.start) / CHUNK_UNIT * CHUNK_UNIT,
    };
    let cost_of = |prompt: &Prompt, len| speed.cost(StepWork::chunk(prompt.start, len));

    let overtaken = OVERTAKEN_SHARE * allowance;
    let kept = cut(&oldest, overtaken).max(CHUNK_UNIT).min(oldest.len).min(tokens.div_ceil(2));
    lens[oldest.index] = kept;
    tokens -= kept;
    // A prompt that goes first gets its share even if the oldest's least chunk costs more than planned.
    let mut left = allowance - cost_of(&oldest, kept).min(overtaken);
    let mut youngest_finished = None;
    for (place, prompt) in prompts.iter().enumerate() {
        let had = lens[prompt.index];
        if had > 0 {
            left += cost_of(prompt, had).min(overtaken);
        }
        // A prompt that ends in this step waits for all of the step, so a long one takes little of it.
        if youngest_finished > Some(prompt.arrival) && prompt.cost > left {
            left = left.min(overtaken);
        }
        let least = if place == 0 { CHUNK_UNIT.min(prompt.len) } else { 0 };
        let len = cut(prompt, left).max(least).clamp(had, had + tokens);
        lens[prompt.index] = len;
        tokens -= len - had;
        left -= cost_of(prompt, len);
        if len == prompt.len {
            youngest_finished = youngest_finished.max(Some(prompt.arrival));
        }
    }
}
