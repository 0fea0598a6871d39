//! What calibration asks of a backend.

use terrace_scheduler::TokenId;

use crate::{Matrix, Projection, Result};

/// One sequence from its start, on its way through the layers.
pub struct Stream {
    /// Its tokens.
    pub tokens: Vec<TokenId>,
    /// The residual stream, a row for each token.
    pub residual: Vec<f32>,
    /// Each layer so far whose keys and values a later one reads, with the rows that entered it.
    pub kv_sources: Vec<(usize, Vec<f32>)>,
}

/// An unquantized model that runs a layer at a time.
pub trait Probe {
    /// The stream that enters the first layer.
    fn embed(&mut self, tokens: &[TokenId]) -> Result<Stream>;

    /// Takes a stream through one layer, and shows `observe` the inputs of each projection,
    /// with the index of the expert for those of `ExpertsDown`, and otherwise 0.
    fn advance(
        &mut self,
        layer: usize,
        stream: &mut Stream,
        observe: &mut dyn FnMut(Projection, usize, &[f32]),
    ) -> Result<()>;

    /// Takes streams from `layer` to the end, and returns the logits of all their tokens. With a
    /// `trial`, those matrices stand in for a projection of `layer`.
    fn finish(
        &mut self,
        layer: usize,
        trial: Option<(Projection, &[Matrix])>,
        streams: &[Stream],
    ) -> Result<Vec<f32>>;
}
