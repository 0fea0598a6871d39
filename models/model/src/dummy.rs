//! Seeded random weights for any model.
//!
//! They are scaled to make a useful test. Attention is peaked and carries much of the output, so a
//! wrong key or value shows in the logprobs. All layers together add about as much to the residual
//! stream as the embedding does, so rounding errors do not grow with depth.

use half::bf16;
use rayon::prelude::*;
use terrace_spec::ModelSpec;

use crate::modules::{Module, Role};
use crate::sampler::mix;
use crate::{Format, Matrix};

/// The standard deviation of attention scores.
const SCORE_SPREAD: f32 = 3.0;
/// The standard deviation of logits.
const LOGIT_SPREAD: f32 = 2.0;

/// The weights of a norm, or a bias. Random signs also keep a tied head from always predicting its
/// own input.
pub(crate) fn vector(name: &str, len: usize) -> Matrix<'static> {
    // Norms of heads replace the scale of queries and keys, and so set that of the scores.
    let of_heads = name.contains("q_norm") || name.contains("k_norm");
    // A bias that goes into the residual stream must not drown the embedding.
    let is_added = name.ends_with("o_proj.bias") || name.ends_with("down_proj.bias");
    let spread = if is_added { (len as f32).sqrt().recip() } else { 1.0 };
    random(name, 1, len, if of_heads { SCORE_SPREAD.sqrt() } else { spread })
}

/// A BF16 matrix that depends only on its name and the spec.
pub(crate) fn matrix(spec: &ModelSpec, module: &Module) -> Matrix<'static> {
    let unit = (module.cols as f32).sqrt().recip();
    let embedding = LOGIT_SPREAD / (spec.hidden as f32).sqrt();
    let branch = unit * embedding / (spec.layers.len() as f32).sqrt();
    let spread = match module.role {
        Role::Embedding | Role::Head => embedding,
        Role::Query | Role::Key => unit * SCORE_SPREAD.sqrt(),
        Role::Value | Role::GateOrUp | Role::Router => unit,
        Role::Output => 2.0 * branch,
        Role::Down => branch,
    };
    random(&format!("{}.weight", module.name), module.rows, module.cols, spread)
}

fn random(name: &str, rows: usize, cols: usize, spread: f32) -> Matrix<'static> {
    // A uniform distribution over all of i16 has this standard deviation.
    let step = spread / (32_768.0 / 3_f32.sqrt());
    let seed = name.bytes().fold(0, |seed, byte| mix(seed ^ u64::from(byte)));
    let mut codes = vec![0; 2 * rows * cols];
    codes.par_chunks_mut(2 * cols).enumerate().with_min_len(16).for_each(|(row, codes)| {
        let row_seed = mix(seed ^ row as u64);
        for (quad, counter) in codes.chunks_mut(8).zip(0..) {
            let bits = mix(row_seed.wrapping_add(counter));
            for (code, shift) in quad.as_chunks_mut().0.iter_mut().zip([0, 16, 32, 48]) {
                *code = bf16::from_f32(f32::from((bits >> shift) as i16) * step).to_le_bytes();
            }
        }
    });
    Matrix::plain(rows, cols, Format::Bf16, codes)
}
