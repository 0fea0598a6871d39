//! What calibration asks of a backend.

use terrace_scheduler::TokenId;

use crate::{Matrix, Projection, Result};

/// An unquantized model that runs a layer at a time. A *stream* is the residual stream of one
/// sequence from its start, a row for each token.
pub trait Probe {
    /// The stream that enters the first layer.
    fn embed(&mut self, tokens: &[TokenId]) -> Result<Vec<f32>>;

    /// Takes a stream through one layer, and shows `observe` the inputs of each projection,
    /// with the index of the expert for those of `ExpertsDown`, and otherwise 0.
    fn advance(
        &mut self,
        layer: usize,
        stream: &mut [f32],
        observe: &mut dyn FnMut(Projection, usize, &[f32]),
    ) -> Result<()>;

    /// Takes streams from `layer` to the end, and returns the logits of all their tokens. With a
    /// `trial`, those matrices stand in for a projection of `layer`.
    fn finish(
        &mut self,
        layer: usize,
        trial: Option<(Projection, &[Matrix])>,
        streams: &[Vec<f32>],
    ) -> Result<Vec<f32>>;
}
