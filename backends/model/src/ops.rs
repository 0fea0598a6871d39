//! The operations that a backend supplies for the transformer to be written over.

use crate::{Matrix, Result};

/// Kernels and memory. Buffers hold one row for each token; an operation touches the first `rows`.
pub trait Ops {
    /// Matrices that read the same input, with their outputs side by side. Each keeps its own
    /// format and scales.
    type Linear;
    /// The weights of a norm.
    type Norm;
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
    /// Allocates a buffer.
    fn new_sums(&self, rows: usize, width: usize) -> Result<Self::Sums>;
    /// Allocates a buffer.
    fn new_inputs(&self, rows: usize, width: usize) -> Result<Self::Inputs>;

    /// Looks up the row of each token.
    fn embed(&self, step: &Self::Step<'_>, table: &Self::Linear, out: &Self::Sums) -> Result<()>;
    /// Copies the selected rows to the top of `out`.
    fn select(&self, rows: Self::Rows<'_>, x: &Self::Sums, out: &Self::Sums) -> Result<()>;
    /// RMS norm.
    fn norm(&self, rows: usize, x: &Self::Sums, w: &Self::Norm, out: &Self::Inputs) -> Result<()>;
    /// `out = x Wᵀ`
    fn project(
        &self,
        rows: usize,
        x: &Self::Inputs,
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
    /// `out = silu(x Gᵀ) * (x Uᵀ)`, where `w` is G and U.
    fn project_gated(
        &self,
        rows: usize,
        x: &Self::Inputs,
        w: &Self::Linear,
        out: &Self::Inputs,
    ) -> Result<()>;
    /// Rotates queries and keys, stores keys and values, and attends causally over the cache.
    /// `qkv` may be overwritten.
    fn attend(
        &self,
        step: &Self::Step<'_>,
        cache: &mut Self::Cache,
        layer: usize,
        qkv: &Self::Sums,
        out: &Self::Inputs,
    ) -> Result<()>;
}
