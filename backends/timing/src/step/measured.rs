//! The time of any step, from the steps that were timed on a real machine.
//!
//! Those had only decodes, or one chunk of a prompt. A mixed step multiplies all its tokens as one
//! chunk would, and each part attends as it would alone.

use super::load::Load;
use super::{Part, Parts};
use crate::profile::{Measured, Series};

/// The line through the two points around `x`, or through the nearest two. It never falls beyond them.
fn interpolate<T>(
    points: &[T],
    x: f64,
    x_of: impl Fn(&T) -> usize,
    y_of: impl Fn(&T) -> f64,
) -> f64 {
    let [_, _, ..] = points else { return y_of(&points[0]) };
    let next = points.partition_point(|point| (x_of(point) as f64) < x).clamp(1, points.len() - 1);
    let [(x0, y0), (x1, y1)] =
        [next - 1, next].map(|i| (x_of(&points[i]) as f64, y_of(&points[i])));
    let y = y0 + (y1 - y0) * (x - x0).max(0.0) / (x1 - x0);
    if x > x1 { y.max(y1) } else { y }
}

fn seconds(table: &[Series], size: f64, context: f64) -> f64 {
    let at_context =
        |series: &Series| interpolate(&series.ms_by_context, context, |p| p.0, |p| p.1) / 1e3;
    interpolate(table, size, |series| series.size, at_context)
}

/// What a context adds to a step.
fn attention(table: &[Series], size: f64, context: f64) -> f64 {
    seconds(table, size, context) - seconds(table, size, 0.0)
}

/// The parts of a step. A measurement cannot tell more of them apart.
pub(super) fn step(measured: &Measured, load: &Load) -> Parts {
    let Measured { decode: decodes, prefill: prefills, .. } = measured;
    let (prefill, decode, mut parts) = (load.prefill.all, load.decode.all, Parts::default());
    let tokens = prefill.queries + decode.queries;
    if decode.sequences > 0.0 {
        let context = (decode.keys - decode.queries) / decode.sequences;
        parts[Part::DecodeAttention] = attention(decodes, decode.sequences, context);
    }
    if tokens == decode.sequences {
        parts[Part::Weights] = seconds(decodes, tokens, 0.0);
        return parts;
    }
    // A chunk's tokens attend to each other as much as to a context of half their number.
    let alone = seconds(prefills, tokens, 0.0);
    parts[Part::Products] = (alone - attention(prefills, tokens, (tokens + 1.0) / 2.0)).max(0.0);
    if prefill.sequences > 0.0 {
        let (chunk, seen) = (prefill.queries / prefill.sequences, prefill.pairs / prefill.queries);
        parts[Part::PrefillAttention] = prefill.sequences * attention(prefills, chunk, seen);
    }
    // A timed chunk sampled one token, and so did each timed decode.
    if load.logits > 1.0 {
        let heads = seconds(decodes, load.logits, 0.0) - seconds(prefills, load.logits, 0.0);
        parts[Part::Sequences] = heads.max(0.0);
    }
    parts
}

/// The seconds that a request spends outside the scheduler before its first token.
pub(super) fn front_end(measured: &Measured, prompt: usize) -> f64 {
    measured.request_ms / 1e3 + measured.prompt_token_us / 1e6 * prompt as f64
}
