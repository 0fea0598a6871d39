//! Perplexity, and divergence from the unquantized model, over windows of text.

use std::sync::Arc;

use rayon::prelude::*;
use terrace_scheduler::{Batch, BlockTables, Chunk, TokenId};

use crate::sampler::log_sum_exp;
use crate::{Model, Result, exp};

/// Positions computed at once, which bounds the logits held in memory.
const CHUNK: usize = 256;

/// How well a model predicts a text.
#[derive(Clone, Copy, Debug)]
pub struct Quality {
    /// The tokens that were predicted: all but the first of each window.
    pub tokens: usize,
    /// Its perplexity.
    pub perplexity: f64,
    /// The reference's perplexity.
    pub reference_perplexity: f64,
    /// The mean of KL(reference ‖ model), in nats.
    pub kl: f64,
}

/// Scores each window from an empty context. With no `reference`, the model is its own.
///
/// Both models need room for a window in their KV pool, and for a window in one step.
pub fn evaluate(
    model: &mut dyn Model,
    mut reference: Option<&mut dyn Model>,
    windows: &[&[TokenId]],
) -> Result<Quality> {
    let (vocab, block_size) = (model.info().spec.vocab, model.info().block_size);
    let (mut tokens, mut sums) = (0, [0.0; 3]);
    for window in windows {
        let rows = window.len().div_ceil(block_size);
        // The two may cache in different precisions, and so take different blocks.
        let logits_of = |model: &mut dyn Model, start: usize, len: usize| {
            let tables = Arc::new(BlockTables::take(model.info().groups, rows, &mut (0..)));
            let chunk = Chunk::of_tokens(start, window[start..][..len].to_vec(), tables);
            model.logits(&Batch { chunks: vec![chunk] })
        };
        for (targets, start) in window[1..].chunks(CHUNK).zip((0..).step_by(CHUNK)) {
            let logits = logits_of(model, start, targets.len())?;
            let exact =
                reference.as_mut().map(|it| logits_of(*it, start, targets.len())).transpose()?;
            let rows =
                logits.par_chunks(vocab).zip(exact.as_ref().unwrap_or(&logits).par_chunks(vocab));
            let scores: Vec<_> = rows.zip(targets).map(|((q, p), &t)| compare(q, p, t)).collect();
            for score in scores {
                sums = std::array::from_fn(|index| sums[index] + score[index]);
            }
            tokens += targets.len();
        }
    }
    let [loss, reference_loss, kl] = sums.map(|sum| sum / tokens as f64);
    Ok(Quality { tokens, perplexity: loss.exp(), reference_perplexity: reference_loss.exp(), kl })
}

/// The mean of KL(reference ‖ model) over rows of logits.
pub(crate) fn divergence(model: &[f32], reference: &[f32], vocab: usize) -> f64 {
    let rows = model.par_chunks(vocab).zip(reference.par_chunks(vocab));
    let each: Vec<f64> = rows.map(|(q, p)| compare(q, p, 0)[2]).collect();
    each.iter().sum::<f64>() / each.len() as f64
}

/// The model's loss, the reference's loss, and the divergence at one position.
fn compare(model: &[f32], reference: &[f32], target: TokenId) -> [f64; 3] {
    let (model_offset, reference_offset) = (log_sum_exp(model), log_sum_exp(reference));
    // Sums in lanes vectorize.
    let mut lanes = [0.0; 16];
    for (model, reference) in model.chunks(lanes.len()).zip(reference.chunks(lanes.len())) {
        for ((sum, q), p) in lanes.iter_mut().zip(model).zip(reference) {
            let (log_q, log_p) = (q - model_offset, p - reference_offset);
            *sum += exp(log_p) * (log_p - log_q);
        }
    }
    let target = target as usize;
    [
        (model_offset - model[target]).into(),
        (reference_offset - reference[target]).into(),
        lanes.into_iter().map(f64::from).sum(),
    ]
}

#[cfg(test)]
mod tests {
    use super::compare;

    #[test]
    fn the_divergence_is_weighted_by_the_reference() {
        let (model, reference) = ([0.9_f32, 0.1].map(f32::ln), [3.0, 3.0]);
        let expected = [-0.1_f64.ln(), 2_f64.ln(), 0.5 * (25_f64 / 9.0).ln()];
        for (found, expected) in compare(&model, &reference, 1).into_iter().zip(expected) {
            assert!((found - expected).abs() < 1e-5, "{found} is not {expected}");
        }
    }
}
