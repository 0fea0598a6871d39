//! The gated delta net over states in the cache, for a batch that mixes prefill and decode.
//!
//! A state goes through the tokens one by one, in prefill too, so its bits do not depend on where
//! chunks end. That is fast because a head's values do not affect each other: a *strip* of 32 of them
//! stays in the first-level cache for a whole chunk, and each token is one pass over it.
//!
//! A layer's state holds each head's strips, a key at a time, and then the convolution's earlier
//! inputs, oldest first.

use std::array::from_fn;
use std::cell::RefCell;
use std::ops::Range;

use terrace_kvcache::BlockId;
use terrace_model::{DeltaNetParams, exp};
use terrace_scheduler::Chunk;

use crate::activation::{sigmoid, silu};
use crate::cache::KvCache;
use crate::norm::{dot, inverse_rms};
use crate::simd::{LANES, Line, Simd};
use crate::threads::{Disjoint, Threads};

/// The vectors of a strip. Two give enough independent sums to keep a core busy.
const PANELS: usize = 2;
const STRIP: usize = PANELS * LANES;

#[derive(Default)]
struct Scratch {
    /// For each key, the values of a strip.
    strip: Vec<[Line; PANELS]>,
    /// The convolution's inputs from before the chunk.
    history: Vec<f32>,
    /// The decay and the strength of writing at each token.
    gates: Vec<(f32, f32)>,
}

thread_local! {
    static SCRATCH: RefCell<Scratch> = RefCell::default();
    /// The convolved queries, keys and values of a step: by head, then by token.
    static CONVOLVED: RefCell<Vec<f32>> = RefCell::default();
}

/// One layer in one step.
pub(crate) struct DeltaNet<'a> {
    pub(crate) cache: &'a KvCache,
    pub(crate) layer: usize,
    pub(crate) params: &'a DeltaNetParams,
    pub(crate) chunks: &'a [Chunk],
    /// The projections of the step's tokens, and nothing more.
    pub(crate) inputs: &'a [f32],
}

/// A chunk, and its tokens among those of the step.
struct Sequence<'a> {
    chunk: &'a Chunk,
    tokens: Range<usize>,
}

impl Sequence<'_> {
    /// The state to start from, unless that is zeros.
    fn source(&self) -> Option<&[BlockId]> {
        let own = (self.chunk.start > 0).then_some(&self.chunk.block_tables.state[..]);
        self.chunk.initial_state.as_deref().or(own)
    }

    /// Each place to save a state, in order, with how many of the chunk's tokens it comes after.
    fn saves(&self) -> impl Iterator<Item = (usize, &[BlockId])> {
        let Chunk { start, len, checkpoint, block_tables, .. } = self.chunk;
        let checkpoint = checkpoint.iter().map(move |it| (it.position - start, &*it.blocks));
        checkpoint.chain([(*len, &block_tables.state[..])])
    }
}

impl DeltaNet<'_> {
    pub(crate) fn run<S: Simd>(&self, simd: S, threads: &Threads, out: &mut [f32]) {
        let (spec, mut rows) = (self.params.spec, 0);
        let mut sequences = Vec::new();
        for chunk in self.chunks {
            sequences.push(Sequence { chunk, tokens: rows..rows + chunk.len });
            rows += chunk.len;
        }

        let mut convolved = CONVOLVED.take();
        convolved.resize(convolved.len().max(rows * spec.channels()), 0.0);
        let (heads, shared) =
            (2 * spec.key_heads + spec.value_heads, Disjoint::new(&mut convolved));
        threads.run(heads * sequences.len(), |task| {
            let (head, sequence) = (task / sequences.len(), &sequences[task % sequences.len()]);
            // SAFETY: only this task has this head of these tokens.
            let out = unsafe { shared.slice(self.convolved(head, sequence)) };
            SCRATCH.with_borrow_mut(|it| self.convolve(simd, head, sequence, &mut it.history, out));
        });
        let out = Disjoint::new(out);
        threads.run(spec.value_heads * sequences.len(), |task| {
            let (head, sequence) = (task / sequences.len(), &sequences[task % sequences.len()]);
            SCRATCH.with_borrow_mut(|it| self.recur(simd, head, sequence, &convolved, it, &out));
        });
        CONVOLVED.set(convolved);
    }

    /// The channels of a head, where key heads count after query heads, and value heads after those.
    fn channels(&self, head: usize) -> Range<usize> {
        let spec = self.params.spec;
        let (first, dim) = match head.checked_sub(2 * spec.key_heads) {
            None => (head * spec.key_dim, spec.key_dim),
            Some(value) => (2 * spec.key_width() + value * spec.value_dim, spec.value_dim),
        };
        first..first + dim
    }

    /// Where that head of a sequence lies in [`CONVOLVED`].
    fn convolved(&self, head: usize, Sequence { tokens, .. }: &Sequence) -> Range<usize> {
        let (channels, rows) =
            (self.channels(head), self.inputs.len() / self.params.spec.row_width());
        let place = |token: usize| channels.start * rows + token * channels.len();
        place(tokens.start)..place(tokens.end)
    }

    #[inline(always)]
    fn row(&self, token: usize) -> &[f32] {
        let width = self.params.spec.row_width();
        &self.inputs[token * width..][..width]
    }

    /// Convolves one head, gives queries and keys their length, and saves the latest inputs.
    fn convolve<S: Simd>(
        &self,
        simd: S,
        head: usize,
        sequence: &Sequence,
        history: &mut Vec<f32>,
        out: &mut [f32],
    ) {
        let (spec, channels) = (self.params.spec, self.channels(head));
        let (dim, earlier) = (channels.len(), spec.conv_kernel - 1);
        let place =
            |age: usize| spec.value_width() * spec.key_dim + age * spec.channels() + channels.start;
        history.clear();
        history.resize(earlier * dim, 0.0);
        if let Some(blocks) = sequence.source() {
            for (age, out) in history.chunks_mut(dim).enumerate() {
                // SAFETY: only this task has these channels of its request's blocks.
                unsafe { self.cache.read_state(blocks, self.layer, place(age), out) };
            }
        }
        // The history comes before the chunk's tokens.
        let input = |index: usize| match index.checked_sub(earlier) {
            None => &history[index * dim..][..dim],
            Some(token) => &self.row(sequence.tokens.start + token)[channels.clone()],
        };
        let length = if head < spec.key_heads { (dim as f32).sqrt().recip() } else { 1.0 };
        simd.enable(
            #[inline(always)]
            || {
                for (token, out) in out.chunks_exact_mut(dim).enumerate() {
                    out.fill(0.0);
                    for (tap, weights) in
                        self.params.convolution.chunks(spec.channels()).enumerate()
                    {
                        let terms = input(token + tap).iter().zip(&weights[channels.clone()]);
                        out.iter_mut().zip(terms).for_each(|(sum, (x, weight))| *sum += x * weight);
                    }
                    for x in out.iter_mut() {
                        *x = silu(*x);
                    }
                    if head < 2 * spec.key_heads {
                        let scale = length / (dot(out, out) + DeltaNetParams::LENGTH_EPS).sqrt();
                        out.iter_mut().for_each(|x| *x *= scale);
                    }
                }
            },
        );
        for (done, blocks) in sequence.saves() {
            for age in 0..earlier {
                // SAFETY: as above.
                unsafe {
                    self.cache.write_state(blocks, self.layer, place(age), input(done + age))
                };
            }
        }
    }

    /// Takes one value head's state through a sequence, and writes that head's outputs.
    fn recur<S: Simd>(
        &self,
        simd: S,
        head: usize,
        sequence: &Sequence,
        convolved: &[f32],
        Scratch { strip, gates, .. }: &mut Scratch,
        out: &Disjoint<f32>,
    ) {
        let DeltaNetParams { spec, norm, eps, .. } = self.params;
        let (key_dim, value_dim) = (spec.key_dim, spec.value_dim);
        let key_head = head / (spec.value_heads / spec.key_heads);
        let [queries, keys, values] =
            [key_head, spec.key_heads + key_head, 2 * spec.key_heads + head]
                .map(|head| &convolved[self.convolved(head, sequence)]);
        let output = |token: usize| {
            let start = (sequence.tokens.start + token) * spec.value_width() + head * value_dim;
            // SAFETY: only this task has this head of this token, and it holds one slice at a time.
            unsafe { out.slice(start..start + value_dim) }
        };
        gates.clear();
        gates.extend(sequence.tokens.clone().map(|token| self.gates(head, token)));

        for first in (0..value_dim).step_by(STRIP) {
            let (place, width) =
                ((head * value_dim + first) * key_dim, STRIP.min(value_dim - first));
            let source = sequence.source();
            if source.is_none() || width < STRIP {
                strip.clear();
            }
            strip.resize(key_dim, Default::default());
            if let Some(blocks) = source {
                for (offset, part) in stored_parts(strip, width) {
                    // SAFETY: only this task has this head of its request's blocks.
                    unsafe { self.cache.read_state(blocks, self.layer, place + offset, part) };
                }
            }
            let mut done = 0;
            for (end, blocks) in sequence.saves() {
                let tokens = Tokens { queries, keys, gates, range: done..end };
                let value = |token: usize| &values[token * value_dim + first..][..width];
                tokens.run(simd, strip, value, |token| &mut output(token)[first..][..width]);
                for (offset, part) in stored_parts(strip, width) {
                    // SAFETY: as above.
                    unsafe { self.cache.write_state(blocks, self.layer, place + offset, part) };
                }
                done = end;
            }
        }
        simd.enable(
            #[inline(always)]
            || {
                for (token, in_step) in sequence.tokens.clone().enumerate() {
                    let (out, gates) =
                        (output(token), &self.row(in_step)[spec.channels() + head * value_dim..]);
                    let scale = inverse_rms(out, *eps);
                    for ((x, weight), &gate) in out.iter_mut().zip(norm).zip(gates) {
                        *x *= scale * weight * silu(gate);
                    }
                }
            },
        );
    }

    /// What a head's state is multiplied by at a token, and how strongly that token writes to it.
    fn gates(&self, head: usize, token: usize) -> (f32, f32) {
        let DeltaNetParams { spec, decay_rates, dt_bias, .. } = self.params;
        let (strengths, steps) =
            self.row(token)[spec.channels() + spec.value_width()..].split_at(spec.value_heads);
        let step = steps[head] + dt_bias[head];
        let exponent = -decay_rates[head] * (step.max(0.0) + (-step.abs()).exp().ln_1p());
        // So little adds nothing, and its subnormal products are slow on some cores.
        (if exponent > -40.0 { exp(exponent) } else { 0.0 }, sigmoid(strengths[head]))
    }
}

/// The runs of a strip that the cache holds, each with its offset there. A head's last strip may have
/// fewer than [`STRIP`] values, and is stored without its padding.
fn stored_parts(
    strip: &mut [[Line; PANELS]],
    width: usize,
) -> impl Iterator<Item = (usize, &mut [f32])> {
    let keys = if width == STRIP { strip.len() } else { 1 };
    let runs = bytemuck::cast_slice_mut(strip).chunks_mut(keys * STRIP).enumerate();
    runs.map(move |(index, run)| (index * width, &mut run[..keys * width]))
}

/// Copies as many values as both have. A whole strip takes no call.
#[inline(always)]
fn copy_strip(from: &[f32], to: &mut [f32]) {
    match (from.first_chunk::<STRIP>(), to.first_chunk_mut()) {
        (Some(from), Some(to)) => *to = *from,
        _ => to.iter_mut().zip(from).for_each(|(to, from)| *to = *from),
    }
}

/// Some tokens of one head of a sequence.
struct Tokens<'a> {
    queries: &'a [f32],
    keys: &'a [f32],
    gates: &'a [(f32, f32)],
    range: Range<usize>,
}

impl Tokens<'_> {
    /// Takes a strip through them. The pass that updates it also reads it, with this token's query and
    /// with the next token's key.
    #[allow(clippy::needless_range_loop, reason = "the indices are unrolled into register names")]
    fn run<'a, S: Simd>(
        &self,
        simd: S,
        strip: &mut [[Line; PANELS]],
        value: impl Fn(usize) -> &'a [f32],
        output: impl Fn(usize) -> &'a mut [f32],
    ) {
        let (dim, Some(last)) = (strip.len(), self.range.clone().last()) else { return };
        let key = |token: usize| &self.keys[token * dim..][..dim];
        simd.enable(
            #[inline(always)]
            || {
                let mut recalled = [simd.splat(0.0); PANELS];
                for (lines, &key) in strip.iter().zip(key(self.range.start)) {
                    for p in 0..PANELS {
                        recalled[p] =
                            simd.mul_add(simd.load(&lines[p].0), simd.splat(key), recalled[p]);
                    }
                }
                let mut padded = [[0.0; LANES]; PANELS];
                for token in self.range.clone() {
                    let ((decay, strength), value) = (self.gates[token], value(token));
                    copy_strip(value, padded.as_flattened_mut());
                    let mut change = recalled;
                    for p in 0..PANELS {
                        let error =
                            simd.mul_add(recalled[p], simd.splat(-decay), simd.load(&padded[p]));
                        change[p] = simd.mul(error, simd.splat(strength));
                    }
                    let (decay, mut sums) = (simd.splat(decay), [simd.splat(0.0); PANELS]);
                    recalled = sums;
                    let reads = self.queries[token * dim..].iter().zip(key(last.min(token + 1)));
                    for ((lines, &key), (&query, &next)) in
                        strip.iter_mut().zip(key(token)).zip(reads)
                    {
                        for p in 0..PANELS {
                            let kept = simd.mul(simd.load(&lines[p].0), decay);
                            let state = simd.mul_add(change[p], simd.splat(key), kept);
                            lines[p].0 = simd.store(state);
                            sums[p] = simd.mul_add(state, simd.splat(query), sums[p]);
                            recalled[p] = simd.mul_add(state, simd.splat(next), recalled[p]);
                        }
                    }
                    let sums: [_; PANELS] = from_fn(|p| simd.store(sums[p]));
                    copy_strip(sums.as_flattened(), output(token));
                }
            },
        );
    }
}

#[cfg(test)]
mod tests;
