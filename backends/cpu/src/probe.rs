//! Runs a model a layer at a time, for calibration.

use std::ops::Range;
use std::sync::Arc;

use candle_core::Tensor;
use terrace_kvcache::Size;
use terrace_model::{
    BackendError, CALIBRATION_WINDOW, Capacity, KvDtype, Matrix, Ops, Probe, Projection, Result,
    Weights,
};
use terrace_scheduler::{Batch, BlockTables, Chunk, TokenId};

use crate::attention::AttentionBatch;
use crate::custom_op::update;
use crate::ops::CpuBatch;
use crate::{CpuBackend, CpuOptions};

const BLOCK_SIZE: usize = 16;
/// The most sequences in a step.
const SEQUENCES: usize = 8;

/// A model in main memory, with room for [`CALIBRATION_WINDOW`] tokens at once.
pub struct CpuProbe(CpuBackend);

impl CpuProbe {
    /// Loads the weights.
    pub fn load(weights: &Weights, options: CpuOptions) -> Result<Self> {
        let capacity = Capacity {
            block_size: BLOCK_SIZE,
            kv_device: Some(Size::Tokens((CALIBRATION_WINDOW + SEQUENCES * BLOCK_SIZE) as u64)),
            kv_dtype: KvDtype::Auto,
            max_tokens: CALIBRATION_WINDOW,
            max_seqs: SEQUENCES,
        };
        CpuBackend::load(weights, &capacity, options).map(Self)
    }

    /// A step in which each of `sequences` starts from nothing.
    fn batch(&self, sequences: impl Iterator<Item = Vec<TokenId>>) -> Result<Batch> {
        let mut free = 0..;
        let chunk = |tokens: Vec<TokenId>| {
            let rows = tokens.len().div_ceil(BLOCK_SIZE);
            Chunk::of_tokens(
                0,
                tokens,
                Arc::new(BlockTables::take(self.0.info.groups, rows, &mut free)),
            )
        };
        let batch = Batch { chunks: sequences.map(chunk).collect() };
        self.0.info.check(&batch, &self.0.capacity)?;
        Ok(batch)
    }

    /// Takes `streams` through `layers` in the decoder's own buffer, and returns their rows.
    fn run(
        &mut self,
        layers: Range<usize>,
        streams: &[&[f32]],
        observe: &mut dyn FnMut(Projection, usize, &[f32]),
    ) -> Result<usize> {
        let hidden = self.0.info.spec.hidden;
        let batch = self.batch(streams.iter().map(|stream| vec![0; stream.len() / hidden]))?;
        let (CpuBackend { info, ops, decoder, cache, .. }, rows) = (&mut self.0, batch.tokens());
        with_rows(rows, decoder.residual(), |out| out.copy_from_slice(&streams.concat()))?;
        let attention = AttentionBatch::new(&info.spec, &batch.chunks, false);
        let step = CpuBatch { tokens: vec![0; rows], attention };
        for layer in layers {
            decoder.run_layer(ops, &step, rows, cache, layer, |projection, inputs| {
                if let Some(moe) =
                    info.spec.moe().filter(|_| projection == Projection::ExpertsGateUp)
                {
                    for (expert, inputs) in ops.experts.borrow().down_inputs(moe.intermediate) {
                        observe(Projection::ExpertsDown, expert, inputs);
                    }
                }
                with_rows(rows, inputs, |inputs| observe(projection, 0, inputs))
            })?;
        }
        Ok(rows)
    }
}

fn with_rows(rows: usize, tensor: &Tensor, access: impl FnOnce(&mut [f32])) -> Result<()> {
    update("probe", rows, tensor, access).map_err(BackendError::new)
}

impl Probe for CpuProbe {
    fn embed(&mut self, tokens: &[TokenId]) -> Result<Vec<f32>> {
        let batch = self.batch([tokens.to_vec()].into_iter())?;
        let CpuBackend { info, ops, decoder, .. } = &self.0;
        let attention = AttentionBatch::new(&info.spec, &batch.chunks, false);
        decoder.embed(ops, &CpuBatch { tokens: tokens.to_vec(), attention })?;
        let mut stream = Vec::new();
        with_rows(tokens.len(), decoder.residual(), |rows| stream.extend_from_slice(rows))?;
        Ok(stream)
    }

    fn advance(
        &mut self,
        layer: usize,
        stream: &mut [f32],
        observe: &mut dyn FnMut(Projection, usize, &[f32]),
    ) -> Result<()> {
        let rows = self.run(layer..layer + 1, &[stream], observe)?;
        with_rows(rows, self.0.decoder.residual(), |rows| stream.copy_from_slice(rows))
    }

    fn finish(
        &mut self,
        layer: usize,
        trial: Option<(Projection, &[Matrix])>,
        streams: &[Vec<f32>],
    ) -> Result<Vec<f32>> {
        let mut other = None;
        if let Some((projection, matrices)) = trial {
            let (_, linear) = other.insert((projection, self.0.ops.load_linear(matrices)?.0));
            self.0.decoder.swap(layer, projection, linear);
        }
        let streams: Vec<_> = streams.iter().map(Vec::as_slice).collect();
        let rows = self.run(layer..self.0.info.spec.layers.len(), &streams, &mut |_, _, _| {});
        if let Some((projection, own)) = &mut other {
            self.0.decoder.swap(layer, *projection, own);
        }
        self.0.all_logits(rows?)
    }
}
