//! Seeded random weights for any model.
//!
//! They are scaled to make a useful test. Attention is peaked and carries much of the output, so a
//! wrong key or value shows in the logprobs. All layers together add about as much to the residual
//! stream as the embedding does, so rounding errors do not grow with depth.

use half::bf16;
use rayon::prelude::*;
use terrace_spec::{ModelSpec, Scheme};

use crate::modules::{Module, Role};
use crate::sampler::mix;
use crate::vectors::{Vector, VectorRole};
use crate::{Format, MXFP4_BLOCK, Matrix, Projection};

/// The standard deviation of attention scores.
const SCORE_SPREAD: f32 = 3.0;
/// The standard deviation of logits.
const LOGIT_SPREAD: f32 = 2.0;

/// The values to compute with. Random signs in the norms also keep a tied head from always predicting
/// its own input.
pub(crate) fn vector(spec: &ModelSpec, vector: &Vector) -> Matrix<'static> {
    use VectorRole::*;
    let len = vector.dims.iter().product();
    let unit = (spec.hidden as f32).sqrt().recip();
    let (mean, spread) = match vector.role {
        // Norms of heads replace the scale of queries and keys, and so set that of the scores.
        QueryNorm | KeyNorm if spec.post_norms => {
            (0.0, (SCORE_SPREAD / (len as f32).sqrt()).sqrt())
        }
        QueryNorm | KeyNorm => (0.0, SCORE_SPREAD.sqrt()),
        // What goes into the residual stream must not drown the embedding.
        Bias(Projection::Output | Projection::Down) | SharedGate => (0.0, unit),
        Bias(Projection::ExpertsDown) => (0.0, unit / (spec.layers.len() as f32).sqrt()),
        PostMixerNorm | PostMlpNorm | PostPerLayerNorm => (
            0.0,
            LOGIT_SPREAD * unit * spec.embedding_scale / (3.0 * spec.layers.len() as f32).sqrt(),
        ),
        Scalar | ExpertScales => (1.0, 0.05),
        // Every expert is to be used.
        RouterBias => (0.0, 0.1),
        RouterNorm => (0.0, unit.recip()),
        // States last from a few tokens to a thousand.
        LogDecayRates => (-4.0, 1.5),
        _ => (0.0, 1.0),
    };
    random(&vector.name, 1, len, mean, spread)
}

/// A matrix that depends only on its name and the spec.
pub(crate) fn matrix(spec: &ModelSpec, module: &Module) -> Matrix<'static> {
    let unit = (module.cols as f32).sqrt().recip();
    let embedding = LOGIT_SPREAD / (spec.hidden as f32).sqrt();
    let branch = unit * embedding / (spec.layers.len() as f32).sqrt();
    let spread = match module.role {
        Role::Embedding | Role::Head | Role::LayerEmbedding => embedding,
        Role::Query | Role::Key => unit * SCORE_SPREAD.sqrt(),
        Role::Value | Role::GateOrUp | Role::Small => unit,
        Role::Output => 2.0 * branch,
        Role::Down => branch,
    };
    let name = format!("{}.weight", module.name);
    match module.interleaved && spec.quantized == Some(Scheme::Mxfp4) {
        true => random_mxfp4(&name, module.rows, module.cols, spread),
        false => random(&name, module.rows, module.cols, 0.0, spread),
    }
}

fn seed_of(name: &str) -> u64 {
    name.bytes().fold(0, |seed, byte| mix(seed ^ u64::from(byte)))
}

/// Random codes. Rounding the experts of gpt-oss from BF16 would take minutes.
fn random_mxfp4(name: &str, rows: usize, cols: usize, spread: f32) -> Matrix<'static> {
    // A uniform code times one of two neighbouring scales, over the smaller, has this deviation.
    const CODE_SPREAD: f32 = 4.63;
    let (seed, least) = (seed_of(name), (127.0 + (spread / CODE_SPREAD).log2()).round() as u8);
    let mut codes = vec![0; rows * cols / 2];
    codes.as_chunks_mut().0.par_iter_mut().enumerate().for_each(|(index, codes)| {
        *codes = mix(seed.wrapping_add(index as u64)).to_le_bytes();
    });
    let scale = |block: usize| least + (mix(!seed ^ block as u64) & 1) as u8;
    let scales = (0..rows * cols / MXFP4_BLOCK).into_par_iter().map(scale).collect();
    Matrix::scaled(rows, cols, Format::Mxfp4, codes, scales, vec![1.0])
}

pub(crate) fn random(
    name: &str,
    rows: usize,
    cols: usize,
    mean: f32,
    spread: f32,
) -> Matrix<'static> {
    // A uniform distribution over all of i16 has this standard deviation.
    let step = spread / (32_768.0 / 3_f32.sqrt());
    let seed = seed_of(name);
    let mut codes = vec![0; 2 * rows * cols];
    codes.par_chunks_mut(2 * cols).enumerate().with_min_len(16).for_each(|(row, codes)| {
        let row_seed = mix(seed ^ row as u64);
        for (quad, counter) in codes.chunks_mut(8).zip(0..) {
            let bits = mix(row_seed.wrapping_add(counter));
            for (code, shift) in quad.as_chunks_mut().0.iter_mut().zip([0, 16, 32, 48]) {
                *code =
                    bf16::from_f32(mean + f32::from((bits >> shift) as i16) * step).to_le_bytes();
            }
        }
    });
    Matrix::plain(rows, cols, Format::Bf16, codes)
}
