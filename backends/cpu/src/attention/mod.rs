//! Causal attention over the paged cache, for a batch that mixes prefill and decode.
//!
//! The query heads that share a key head count as rows of one matmul, so a decode step reads each
//! cached value once.

use std::cell::RefCell;
use std::ops::Range;

use half::f16;
use terrace_model::sampler::{maximum, total};
use terrace_model::{AttentionParams, KvDtype, exp};
use terrace_scheduler::Chunk;
use terrace_spec::{Heads, ModelSpec};

use crate::cache::KvCache;
use crate::norm::rms_norm;
use crate::simd::{FP8_DIVISOR, LANES, Line, Simd};
use crate::threads::{Disjoint, Threads};
use crate::tile::{F16, Fp8, Matmul, Packing, TILE_ROWS};

/// Query rows in one task.
const TASK_ROWS: usize = 2 * TILE_ROWS;
/// Pages lie far apart, where the processor would not look, so they are prefetched this many ahead.
const PAGES_AHEAD: usize = 4;

#[derive(Default)]
struct Scratch {
    pages: Vec<usize>,
    queries: Vec<f32>,
    scores: Vec<Line>,
    sums: Vec<Line>,
}

thread_local! {
    static SCRATCH: RefCell<Scratch> = RefCell::default();
}

/// Some query rows of a chunk: row `r` is head `r % group` of its group, at token `r / group`.
struct Task<'a> {
    chunk: &'a Chunk,
    /// The chunk's first token in the batch.
    first_token: usize,
    rows: Range<usize>,
}

/// The keys and values that a layer attends to.
#[derive(Clone, Copy)]
pub(crate) struct CachedLayer<'a> {
    pub(crate) cache: &'a KvCache,
    pub(crate) index: usize,
    pub(crate) params: &'a AttentionParams,
}

/// What all layers of a step share.
pub(crate) struct AttentionBatch<'a> {
    heads: Heads,
    norm_eps: f32,
    chunks: &'a [Chunk],
    /// For each token, the sine and cosine of each pair of dimensions.
    angles: Vec<(f32, f32)>,
    tasks: Vec<Task<'a>>,
    /// Round queries and attention weights to `f16`, as the CUDA kernel does.
    round_like_cuda: bool,
}

impl<'a> AttentionBatch<'a> {
    pub(crate) fn new(spec: &ModelSpec, chunks: &'a [Chunk], round_like_cuda: bool) -> Self {
        let heads = spec.heads();
        let frequencies = spec.rope().map(|rope| rope.frequencies(heads.dim)).unwrap_or_default();
        let (mut angles, mut tasks, mut first_token) = (Vec::new(), Vec::new(), 0);
        for chunk in chunks {
            for position in chunk.start..chunk.start + chunk.len {
                angles.extend(frequencies.iter().map(|f| (position as f32 * f).sin_cos()));
            }
            let rows = chunk.len * heads.group();
            // Later rows see more keys. They go first, so that threads finish together.
            for first in (0..rows).step_by(TASK_ROWS).rev() {
                tasks.push(Task { chunk, first_token, rows: first..rows.min(first + TASK_ROWS) });
            }
            first_token += chunk.len;
        }
        Self { heads, norm_eps: spec.norm_eps, chunks, angles, tasks, round_like_cuda }
    }

    /// Adds the bias to `qkv`, norms and rotates its queries and keys, and stores its keys and values.
    pub(crate) fn store(
        &self,
        cache: &mut KvCache,
        layer: usize,
        params: &AttentionParams,
        qkv: &mut [f32],
    ) {
        let (heads, pairs) = (self.heads, self.heads.dim / 2);
        let mut tokens = qkv.chunks_mut(heads.qkv_width()).enumerate();
        for chunk in self.chunks {
            for (position, (token, row)) in (chunk.start..chunk.start + chunk.len).zip(&mut tokens)
            {
                if let Some(bias) = &params.bias {
                    row.iter_mut().zip(bias).for_each(|(x, bias)| *x += bias);
                }
                for (index, head) in
                    row.chunks_mut(heads.dim).take(heads.query + heads.kv).enumerate()
                {
                    if let Some([queries, keys]) = &params.norms {
                        let weights = if index < heads.query { queries } else { keys };
                        rms_norm(head, weights, self.norm_eps);
                    }
                    if params.spec.rope.is_some() {
                        rotate(head, &self.angles[token * pairs..][..pairs]);
                    }
                }
                let cached = &mut row[heads.q_width()..];
                let scaled = cached.chunks_mut(heads.dim).zip(&params.kv_scales);
                for (head, scale) in scaled.filter(|(_, scale)| **scale != 1.0) {
                    head.iter_mut().for_each(|x| *x /= scale);
                }
                let (keys, values) = cached.split_at_mut(heads.kv_width());
                cache.write(&chunk.block_tables.full, layer, position, keys, values);
            }
        }
    }

    /// Attends with the queries that [`store`](Self::store) left in `qkv`.
    pub(crate) fn attend<S: Simd>(
        &self,
        simd: S,
        threads: &Threads,
        layer: CachedLayer,
        qkv: &[f32],
        out: &mut [f32],
    ) {
        let out = Disjoint::new(out);
        threads.run(self.heads.kv * self.tasks.len(), |index| {
            let (head, task) = (index / self.tasks.len(), &self.tasks[index % self.tasks.len()]);
            let work = HeadTask { attention: self, task, layer, head };
            SCRATCH.with_borrow_mut(|scratch| match layer.cache.layout.dtype {
                KvDtype::Auto => work.run::<S, F16>(simd, qkv, scratch, &out),
                KvDtype::Fp8 => work.run::<S, Fp8>(simd, qkv, scratch, &out),
            });
        });
    }
}

/// One task for one key head of one layer.
struct HeadTask<'a> {
    attention: &'a AttentionBatch<'a>,
    task: &'a Task<'a>,
    layer: CachedLayer<'a>,
    head: usize,
}

impl HeadTask<'_> {
    fn run<S: Simd, W: Packing>(
        &self,
        simd: S,
        qkv: &[f32],
        scratch: &mut Scratch,
        out: &Disjoint<f32>,
    ) {
        let Self { task, layer: CachedLayer { cache, index: layer, .. }, .. } = *self;
        let Scratch { pages, queries, scores, sums } = scratch;
        let (heads, layout) = (self.attention.heads, &cache.layout);
        let (rows, dim) = (task.rows.len(), heads.dim);

        // Blocks that lie wholly before the window are not read.
        let first_block = self.earliest(task.rows.start) / layout.block_size;
        let (blocks, skipped) =
            (&task.chunk.block_tables.full[first_block..], first_block * layout.block_size);
        let page_count = layout.slot(self.position(task.rows.end - 1) - skipped) / LANES + 1;
        let page_start = |page| layout.page_start(blocks, layer, self.head, page);
        pages.clear();
        pages.extend((0..page_count).map(page_start));
        let pages = &pages[..];
        queries.clear();
        for row in task.rows.clone() {
            queries.extend(&qkv[self.offset(row, heads.qkv_width())..][..dim]);
        }
        self.round(queries);

        zeroed(scores, rows * page_count);
        let matmul = Matmul {
            x: queries,
            x_stride: dim,
            rows,
            panels: page_count,
            segments: 1,
            depth: dim,
            out: scores,
            row_stride: page_count,
            panel_stride: 1,
        };
        // After the last keys come the first values.
        let later = |page: usize, offset: usize| match pages.get(page + PAGES_AHEAD) {
            Some(&start) => cache.page(start).as_ptr().wrapping_add(offset),
            None => {
                let start = pages[(page + PAGES_AHEAD - page_count).min(page_count - 1)];
                cache.page(start).as_ptr().wrapping_add(layout.value_offset(0))
            }
        };
        matmul.run::<S, W>(simd, |page, _| (cache.page(pages[page]), later(page, 0)));

        let weights: &mut [f32] = bytemuck::cast_slice_mut(scores);
        let mut totals = [0.0; TASK_ROWS];
        let scale = self.layer.params.spec.score_scale() * self.shortfall(self.head);
        simd.enable(
            #[inline(always)]
            || {
                for (index, scores) in weights.chunks_exact_mut(page_count * LANES).enumerate() {
                    let row = task.rows.start + index;
                    let (first, last) = (self.earliest(row), self.position(row));
                    totals[index] = self.soften(scores, scale, first - skipped, last - skipped);
                }
            },
        );
        self.round(weights);

        zeroed(sums, rows * layout.value_panels);
        let matmul = Matmul {
            x: weights,
            x_stride: page_count * LANES,
            rows,
            panels: layout.value_panels,
            segments: page_count,
            depth: LANES,
            out: sums,
            row_stride: layout.value_panels,
            panel_stride: 1,
        };
        matmul.run::<S, W>(simd, |panel, page| {
            let offset = layout.value_offset(panel);
            (&cache.page(pages[page])[offset..], later(page, offset))
        });

        let shortfall = self.shortfall(heads.kv + self.head);
        for ((row, sums), total) in
            task.rows.clone().zip(sums.chunks(layout.value_panels)).zip(totals)
        {
            let start = self.offset(row, heads.q_width());
            // SAFETY: only this task has this head of this token.
            let out = unsafe { out.slice(start..start + dim) };
            let sums: &[f32] = bytemuck::cast_slice(sums);
            out.iter_mut().zip(sums).for_each(|(out, sum)| *out = sum / total * shortfall);
        }
    }

    /// Turns scores into weights that are zero but for the tokens `first` to `last`, and returns
    /// their total.
    #[inline(always)]
    fn soften(&self, scores: &mut [f32], scale: f32, first: usize, last: usize) -> f32 {
        let layout = &self.layer.cache.layout;
        scores[..layout.slot(first)].fill(f32::NEG_INFINITY);
        scores[layout.slot(last) + 1..].fill(f32::NEG_INFINITY);
        if !layout.block_size.is_multiple_of(LANES) {
            for block in scores.chunks_exact_mut(layout.block_pages * LANES) {
                block[layout.block_size..].fill(f32::NEG_INFINITY);
            }
        }
        let best = maximum(scores);
        for score in scores.iter_mut() {
            // A weight this small adds nothing, and its subnormal products are slow on some cores.
            let exponent = (*score - best) * scale;
            *score = if exponent > -60.0 { exp(exponent) } else { 0.0 };
        }
        total(scores)
    }

    /// What a matmul with a cached head comes out short by. Value heads count after key heads.
    fn shortfall(&self, head: usize) -> f32 {
        let is_fp8 = self.layer.cache.layout.dtype == KvDtype::Fp8;
        self.layer.params.kv_scales[head] * if is_fp8 { FP8_DIVISOR } else { 1.0 }
    }

    fn round(&self, values: &mut [f32]) {
        if self.attention.round_like_cuda {
            values.iter_mut().for_each(|value| *value = f16::from_f32(*value).to_f32());
        }
    }

    #[inline(always)]
    fn group(&self) -> usize {
        self.attention.heads.group()
    }

    #[inline(always)]
    fn position(&self, row: usize) -> usize {
        self.task.chunk.start + row / self.group()
    }

    /// The first position that a row sees.
    #[inline(always)]
    fn earliest(&self, row: usize) -> usize {
        self.layer
            .params
            .spec
            .window
            .map_or(0, |window| (self.position(row) + 1).saturating_sub(window))
    }

    /// Where a row's head lies in a buffer whose tokens are `width` apart.
    fn offset(&self, row: usize, width: usize) -> usize {
        let (token, head) = (row / self.group(), self.head * self.group() + row % self.group());
        (self.task.first_token + token) * width + head * self.attention.heads.dim
    }
}

fn rotate(head: &mut [f32], angles: &[(f32, f32)]) {
    let (low, high) = head.split_at_mut(angles.len());
    for ((x, y), (sin, cos)) in low.iter_mut().zip(high).zip(angles) {
        (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
    }
}

fn zeroed(lines: &mut Vec<Line>, len: usize) {
    lines.clear();
    lines.resize(len, Line::default());
}

#[cfg(test)]
mod tests;
