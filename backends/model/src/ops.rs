//! The operations that a backend supplies for the transformer to be written over.

use crate::{Matrix, Result};

/// What a layer's attention has beside its matrices.
#[derive(Clone, Debug, Default)]
pub struct Heads {
    /// Added to the queries, keys and values, which lie side by side.
    pub bias: Option<Vec<f32>>,
    /// The weights of an RMS norm over each query head, and over each key head, before rotation.
    pub norms: Option<[Vec<f32>; 2]>,
    /// A token sees this many keys at most, its own included.
    pub window: Option<usize>,
}

/// The weights of a layer's feed-forward block, and the buffers between its steps.
pub struct FeedForward<'a, O: Ops + ?Sized> {
    /// The norm before it.
    pub norm: &'a O::Norm,
    /// G and U.
    pub gate_up: &'a O::Linear,
    /// D.
    pub down: &'a O::Linear,
    /// Room for the result of the norm.
    pub normed: &'a O::Inputs,
    /// Room for the input of D.
    pub gated: &'a O::Inputs,
}

/// From this many tokens in a step, the CUDA backend rounds the inputs of a feed-forward block in
/// FP8 to E4M3 as well, with a scale for each token, and multiplies on the FP8 tensor cores.
pub const FP8_INPUT_TOKENS: usize = 33;

/// Kernels and memory. Buffers hold one row for each token; an operation touches the first `rows`.
pub trait Ops {
    /// Matrices that read the same input, with their outputs side by side. Each keeps its own
    /// format and scales.
    type Linear;
    /// The weights of a norm.
    type Norm;
    /// A layer's [`Heads`].
    type Heads;
    /// Rows of `f32`: the residual stream and the results of products.
    type Sums;
    /// Rows that feed a product, in whatever precision the backend multiplies.
    type Inputs;
    /// The tokens of a batch with their positions and blocks.
    type Step<'a>;
    /// A selection of rows.
    type Rows<'a>: Copy;
    /// The keys and values of all blocks.
    type Cache;

    /// Packs matrices, and returns them with the bytes that they take.
    fn load_linear(&self, parts: &[Matrix<'_>]) -> Result<(Self::Linear, usize)>;
    /// Stores the weights of a norm.
    fn load_norm(&self, weights: Vec<f32>) -> Result<Self::Norm>;
    /// Stores what a layer's attention needs.
    fn load_heads(&self, heads: Heads) -> Result<Self::Heads>;
    /// Allocates a buffer.
    fn new_sums(&self, rows: usize, width: usize) -> Result<Self::Sums>;
    /// Allocates a buffer.
    fn new_inputs(&self, rows: usize, width: usize) -> Result<Self::Inputs>;

    /// Looks up the row of each token.
    fn embed(&self, step: &Self::Step<'_>, table: &Self::Linear, out: &Self::Sums) -> Result<()>;
    /// Copies the selected rows to the top of `out`.
    fn select(&self, rows: Self::Rows<'_>, x: &Self::Sums, out: &Self::Sums) -> Result<()>;
    /// `out = n Wᵀ`, where `n` is the RMS norm of `x`, and may be put in `normed`.
    fn project_normed(
        &self,
        rows: usize,
        x: &Self::Sums,
        norm: &Self::Norm,
        normed: &Self::Inputs,
        w: &Self::Linear,
        out: &Self::Sums,
    ) -> Result<()>;
    /// `out += x Wᵀ`
    fn project_add(
        &self,
        rows: usize,
        x: &Self::Inputs,
        w: &Self::Linear,
        out: &Self::Sums,
    ) -> Result<()>;
    /// `x += (silu(n Gᵀ) * (n Uᵀ)) Dᵀ`, where `n` is the RMS norm of `x`.
    fn feed_forward(&self, rows: usize, x: &Self::Sums, block: FeedForward<Self>) -> Result<()>;
    /// Rotates queries and keys, stores keys and values, and attends causally over the cache.
    /// `qkv` may be overwritten.
    fn attend(
        &self,
        step: &Self::Step<'_>,
        cache: &mut Self::Cache,
        layer: usize,
        heads: &Self::Heads,
        qkv: &Self::Sums,
        out: &Self::Inputs,
    ) -> Result<()>;
}
