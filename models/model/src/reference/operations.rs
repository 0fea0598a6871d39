//! Each operation of a layer, in plain candle tensors.

use candle_core::{D, Device, Result, Tensor};
use terrace_spec::{Attention, Moe, Rope};

use crate::Matrix;

/// The values of a matrix.
pub fn dequantize(matrix: &Matrix) -> Result<Tensor> {
    Tensor::from_vec(matrix.values(), (matrix.rows(), matrix.cols()), &Device::Cpu)
}

/// `x Wᵀ`
pub fn linear(x: &Tensor, weights: &Tensor) -> Result<Tensor> {
    x.matmul(&weights.t()?)
}

/// Adds `bias` to each row.
pub fn add_bias(x: &Tensor, bias: &[f32]) -> Result<Tensor> {
    x.broadcast_add(&Tensor::new(bias, x.device())?)
}

/// The RMS norm over the last dimension.
pub fn rms_norm(x: &Tensor, weights: &[f32], eps: f32) -> Result<Tensor> {
    let root = (x.sqr()?.mean_keepdim(D::Minus1)? + f64::from(eps))?.sqrt()?;
    x.broadcast_div(&root)?.broadcast_mul(&Tensor::new(weights, x.device())?)
}

/// `silu(gate) * up`, where a row holds all gates and then all ups.
pub fn swiglu(gate_up: &Tensor) -> Result<Tensor> {
    let halves = gate_up.chunk(2, D::Minus1)?;
    halves[0].silu()? * &halves[1]
}

fn softmax(x: &Tensor) -> Result<Tensor> {
    let weights = x.broadcast_sub(&x.max_keepdim(D::Minus1)?)?.exp()?;
    weights.broadcast_div(&weights.sum_keepdim(D::Minus1)?)
}

/// The weight of every expert for each token, which is zero but for its `top_k` best.
pub fn route(logits: &Tensor, moe: Moe) -> Result<Tensor> {
    let best = logits.arg_sort_last_dim(false)?.narrow(1, 0, moe.top_k)?.contiguous()?;
    let mut weights = softmax(logits)?.gather(&best, 1)?;
    if moe.renormalize {
        weights = weights.broadcast_div(&weights.sum_keepdim(1)?)?;
    }
    logits.zeros_like()?.scatter_add(&best, &weights, 1)
}

/// The weighted sum of the experts' outputs. Each has its gates over its ups, and its down matrix.
pub fn experts(x: &Tensor, weights: &Tensor, experts: &[(Tensor, Tensor)]) -> Result<Tensor> {
    experts.iter().enumerate().try_fold(x.zeros_like()?, |sum, (index, (gate_up, down))| {
        let output = linear(&swiglu(&linear(x, gate_up)?)?, down)?;
        sum + output.broadcast_mul(&weights.narrow(1, index, 1)?)?
    })
}

/// Rotates `[head, token, dimension]` by each token's position, from 0.
fn rotate(x: &Tensor, rope: Rope) -> Result<Tensor> {
    let (_, tokens, dim) = x.dims3()?;
    let positions = Tensor::arange(0.0, tokens as f32, x.device())?.unsqueeze(1)?;
    let angles = positions.broadcast_mul(&Tensor::new(rope.frequencies(dim), x.device())?)?;
    let (cos, sin, halves) = (angles.cos()?, angles.sin()?, x.chunk(2, 2)?);
    let low = (halves[0].broadcast_mul(&cos)? - halves[1].broadcast_mul(&sin)?)?;
    let high = (halves[1].broadcast_mul(&cos)? + halves[0].broadcast_mul(&sin)?)?;
    Tensor::cat(&[low, high], 2)? * f64::from(rope.attention_factor())
}

/// Causal attention over one sequence from its start. A row holds queries, keys and values side by
/// side. `norms` are the weights and epsilon of the heads' norms, and `cached` is applied to the
/// keys and to the values, to round them as a cache would.
pub fn attention(
    qkv: &Tensor,
    spec: &Attention,
    norms: Option<(&[Vec<f32>; 2], f32)>,
    cached: impl Fn(Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    let (heads, tokens) = (spec.heads, qkv.dim(0)?);
    let all = qkv.reshape((tokens, (), heads.dim))?.transpose(0, 1)?;
    let turned = |first: usize, count: usize, norm: usize| {
        let x = all.narrow(0, first, count)?;
        let x = norms.map_or(Ok(x.clone()), |(weights, eps)| rms_norm(&x, &weights[norm], eps))?;
        spec.rope.map_or(Ok(x.clone()), |rope| rotate(&x, rope))?.contiguous()
    };
    let kv_head = (0..heads.query).map(|head| (head / heads.group()) as u32);
    let kv_head = Tensor::from_iter(kv_head, qkv.device())?;
    let keys = cached(turned(heads.query, heads.kv, 1)?)?.index_select(&kv_head, 0)?;
    let values = all.narrow(0, heads.query + heads.kv, heads.kv)?.contiguous()?;
    let values = cached(values)?.index_select(&kv_head, 0)?;

    let window = spec.window.unwrap_or(tokens);
    let sees = |query: usize, key: usize| key <= query && query - key < window;
    let mask = (0..tokens * tokens)
        .map(|at| if sees(at / tokens, at % tokens) { 0.0 } else { f32::NEG_INFINITY });
    let mask = Tensor::from_iter(mask, qkv.device())?.reshape((tokens, tokens))?;
    let scores = (turned(0, heads.query, 0)?.matmul(&keys.t()?)? * f64::from(spec.scale))?;
    softmax(&scores.broadcast_add(&mask)?)?.matmul(&values)?.transpose(0, 1)?.flatten_from(1)
}
