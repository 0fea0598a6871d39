//! The operations that a backend supplies for the decoder to be written over. Each has a plain
//! version in [`reference`](crate::reference).

use terrace_spec::{Attention, Moe};

use crate::{Matrix, Result};

/// From this many tokens in a step, the CUDA backend rounds the inputs of a dense MLP in FP8 to E4M3
/// as well, with a scale for each token, and multiplies on the FP8 tensor cores.
pub const FP8_INPUT_TOKENS: usize = 33;

/// What a layer's attention has beside its matrices.
#[derive(Clone, Debug)]
pub struct AttentionParams {
    /// Its heads, RoPE, window and scale.
    pub spec: Attention,
    /// Added to the queries, keys and values, which lie side by side.
    pub bias: Option<Vec<f32>>,
    /// The weights of an RMS norm over each query head, and over each key head, before rotation.
    pub norms: Option<[Vec<f32>; 2]>,
    /// What each key head, and then each value head, is divided by in the cache. All are 1 unless
    /// the cache is in FP8.
    pub kv_scales: Vec<f32>,
}

/// An RMS norm.
pub struct Norm<O: Ops + ?Sized> {
    /// Multiplies the result.
    pub weights: O::Vector,
    /// Added to the mean square.
    pub eps: f32,
}

/// The weights of a dense MLP, or of the shared experts.
pub struct MlpWeights<O: Ops + ?Sized> {
    /// The gate and up projections.
    pub gate_up: O::Linear,
    /// Their biases, side by side.
    pub gate_up_bias: Option<O::Vector>,
    /// The down projection. The decoder adds its bias.
    pub down: O::Linear,
}

/// The weights of a layer's routed experts.
pub struct MoeWeights<O: Ops + ?Sized> {
    /// Their number and size.
    pub spec: Moe,
    /// Gives a logit for each.
    pub router: O::Linear,
    /// The gate and then the up projection of each in turn, all in one format.
    pub gate_up: O::Linear,
    /// The down projection of each, all in one format.
    pub down: O::Linear,
}

/// The buffers between the steps of an MLP.
pub struct MlpBuffers<O: Ops + ?Sized> {
    /// Room for the result of the norm.
    pub normed: O::LinearInput,
    /// Room for the input of a dense down projection.
    pub gated: O::LinearInput,
}

/// Kernels and memory. Buffers hold one row for each token; an operation touches the first `rows`.
pub trait Ops {
    /// Matrices with inputs of the same width. Each keeps its own format and scales.
    type Linear;
    /// The weights of a norm, or a bias.
    type Vector;
    /// A layer's [`AttentionParams`].
    type Attention;
    /// Rows of `f32`: the residual stream and the outputs of linear operations.
    type Activations;
    /// Rows that feed a linear operation, in whatever precision the backend multiplies.
    type LinearInput;
    /// The tokens of a step with their positions and block tables.
    type Batch<'a>;
    /// A selection of rows.
    type Rows<'a>: Copy;
    /// The keys and values of all blocks.
    type Cache;

    /// Packs matrices, and returns them with the bytes that they take.
    fn load_linear(&self, parts: &[Matrix<'_>]) -> Result<(Self::Linear, usize)>;
    /// Stores a vector.
    fn load_vector(&self, values: Vec<f32>) -> Result<Self::Vector>;
    /// Stores what a layer's attention needs.
    fn load_attention(&self, params: AttentionParams) -> Result<Self::Attention>;
    /// Allocates a buffer.
    fn new_activations(&self, rows: usize, width: usize) -> Result<Self::Activations>;
    /// Allocates a buffer.
    fn new_linear_input(&self, rows: usize, width: usize) -> Result<Self::LinearInput>;

    /// Looks up the row of each token, and multiplies it by `scale`.
    fn embed(
        &self,
        batch: &Self::Batch<'_>,
        table: &Self::Linear,
        scale: f32,
        out: &Self::Activations,
    ) -> Result<()>;
    /// Copies the selected rows to the top of `out`.
    fn select(
        &self,
        rows: Self::Rows<'_>,
        x: &Self::Activations,
        out: &Self::Activations,
    ) -> Result<()>;
    /// `out = norm(x) Wᵀ`, with the outputs of the matrices side by side. It may fill `normed`.
    fn norm_linear(
        &self,
        rows: usize,
        x: &Self::Activations,
        norm: &Norm<Self>,
        normed: &Self::LinearInput,
        w: &Self::Linear,
        out: &Self::Activations,
    ) -> Result<()>;
    /// `out += x Wᵀ`
    fn linear_add(
        &self,
        rows: usize,
        x: &Self::LinearInput,
        w: &Self::Linear,
        out: &Self::Activations,
    ) -> Result<()>;
    /// Adds `bias` to each row of the residual stream.
    fn add_bias(&self, rows: usize, bias: &Self::Vector, x: &Self::Activations) -> Result<()>;
    /// `x += mlp(norm(x))`
    fn mlp(
        &self,
        rows: usize,
        x: &Self::Activations,
        norm: &Norm<Self>,
        mlp: &MlpWeights<Self>,
        buffers: &MlpBuffers<Self>,
    ) -> Result<()>;
    /// Routes `norm(x)` and runs each token's experts. It leaves `x` alone, for the shared experts
    /// to read, and keeps the results for [`add_experts`](Self::add_experts).
    fn run_experts(
        &self,
        batch: &Self::Batch<'_>,
        x: &Self::Activations,
        norm: &Norm<Self>,
        moe: &MoeWeights<Self>,
        buffers: &MlpBuffers<Self>,
    ) -> Result<()>;
    /// Adds those results to `x`, each times its weight.
    fn add_experts(&self, rows: usize, x: &Self::Activations) -> Result<()>;
    /// Rotates queries and keys, stores keys and values, and attends causally over the cache.
    /// `qkv` may be overwritten.
    fn attend(
        &self,
        batch: &Self::Batch<'_>,
        cache: &mut Self::Cache,
        layer: usize,
        params: &Self::Attention,
        qkv: &Self::Activations,
        out: &Self::LinearInput,
    ) -> Result<()>;
}
