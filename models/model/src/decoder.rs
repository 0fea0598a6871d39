//! The decoder, which walks a [`ModelSpec`](terrace_spec::ModelSpec) over a backend's [`Ops`].
//!
//! A model's multipliers cost no kernel. The stream is kept divided by the residual scale, which an
//! RMS norm does not notice once its epsilon is scaled to match; and the logit scale goes into the
//! weights of the last norm.

use crate::loader::Loader;
use crate::{
    KvDtype, MlpBuffers, MlpWeights, MoeWeights, Norm, Ops, Projection, Result, WeightStats,
    Weights,
};

/// Whether a backend reports that it has written this many of all `layers`. A handoff sends them in
/// at most eight groups, as small copies waste the link.
pub fn is_reported(written: usize, layers: usize) -> bool {
    written < layers && written.is_multiple_of(layers.div_ceil(8))
}

struct DecoderLayer<O: Ops> {
    attention_norm: Norm<O>,
    qkv: O::Linear,
    attention: O::Attention,
    output: O::Linear,
    output_bias: Option<O::Vector>,
    mlp_norm: Norm<O>,
    /// The dense MLP, or the shared experts.
    mlp: Option<MlpWeights<O>>,
    down_bias: Option<O::Vector>,
    moe: Option<MoeWeights<O>>,
}

impl<O: Ops> DecoderLayer<O> {
    /// The order of loading is that of the weights' digest, on which block hashes rest.
    fn load(loader: &mut Loader<O>, index: usize, kv_dtype: KvDtype) -> Result<Self> {
        let (attention_norm, qkv, attention) = loader.attention(index, kv_dtype)?;
        Ok(Self {
            attention_norm,
            qkv,
            attention,
            output: loader.projection(index, Projection::Output)?,
            output_bias: loader.bias(index, Projection::Output)?,
            mlp_norm: loader.mlp_norm(index)?,
            mlp: loader.mlp(index)?,
            down_bias: loader.bias(index, Projection::Down)?,
            moe: loader.moe(index)?,
        })
    }
}

/// A model's weights in a backend, and the buffers of a step.
pub struct Decoder<O: Ops> {
    embedding: O::Linear,
    embedding_scale: f32,
    layers: Vec<DecoderLayer<O>>,
    final_norm: Norm<O>,
    /// `None` if the embedding serves as the head.
    head: Option<O::Linear>,
    stats: WeightStats,
    residual: O::Activations,
    qkv: O::Activations,
    attended: O::LinearInput,
    buffers: MlpBuffers<O>,
    selected: O::Activations,
    logits: O::Activations,
}

impl<O: Ops> Decoder<O> {
    /// Loads weights, with buffers for `max_tokens` in a step and `logit_rows` rows of logits.
    pub fn load(
        ops: &O,
        weights: &Weights,
        kv_dtype: KvDtype,
        max_tokens: usize,
        logit_rows: usize,
    ) -> Result<Self> {
        let (spec, mut loader) = (weights.spec(), Loader::new(ops, weights));
        Ok(Self {
            // The largest tensors go first, while there is little else for their copies to add to.
            embedding: loader.linear(&[weights.embedding()])?,
            embedding_scale: spec.embedding_scale / spec.residual_scale,
            head: weights.head().map(|head| loader.linear(&[head])).transpose()?,
            layers: (0..spec.layers.len())
                .map(|index| DecoderLayer::load(&mut loader, index, kv_dtype))
                .collect::<Result<_>>()?,
            final_norm: loader.final_norm()?,
            stats: loader.stats(),
            residual: ops.new_activations(max_tokens, spec.hidden)?,
            qkv: ops.new_activations(max_tokens, spec.heads().qkv_width())?,
            attended: ops.new_linear_input(max_tokens, spec.heads().q_width())?,
            buffers: MlpBuffers {
                normed: ops.new_linear_input(max_tokens.max(logit_rows), spec.hidden)?,
                gated: ops.new_linear_input(max_tokens, spec.dense_width())?,
            },
            selected: ops.new_activations(logit_rows, spec.hidden)?,
            logits: ops.new_activations(logit_rows, spec.vocab)?,
        })
    }

    /// What was loaded.
    pub fn stats(&self) -> WeightStats {
        self.stats
    }

    /// Runs the `rows` tokens of a step through every layer, and tells `written` each time that
    /// another layer's keys and values are stored.
    pub fn forward(
        &self,
        ops: &O,
        batch: &O::Batch<'_>,
        rows: usize,
        cache: &mut O::Cache,
        mut written: impl FnMut(usize) -> Result<()>,
    ) -> Result<()> {
        self.embed(ops, batch)?;
        for index in 0..self.layers.len() {
            self.run_layer(ops, batch, rows, cache, index, |projection, _| match projection {
                Projection::Output => written(index + 1),
                _ => Ok(()),
            })?;
        }
        Ok(())
    }

    /// Starts the [`residual`](Self::residual) stream from the tokens of a step.
    pub fn embed(&self, ops: &O, batch: &O::Batch<'_>) -> Result<()> {
        ops.embed(batch, &self.embedding, self.embedding_scale, &self.residual)
    }

    /// Takes that stream through one layer. `observe` is given the buffer of each projection's
    /// inputs, which a backend that fuses operations may not have filled. Those of the experts' down
    /// projections are the backend's own.
    pub fn run_layer(
        &self,
        ops: &O,
        batch: &O::Batch<'_>,
        rows: usize,
        cache: &mut O::Cache,
        index: usize,
        mut observe: impl FnMut(Projection, &O::LinearInput) -> Result<()>,
    ) -> Result<()> {
        let (Self { residual, qkv, attended, buffers, .. }, layer) = (self, &self.layers[index]);
        let add_bias =
            |bias: &Option<_>| bias.iter().try_for_each(|it| ops.add_bias(rows, it, residual));
        ops.norm_linear(rows, residual, &layer.attention_norm, &buffers.normed, &layer.qkv, qkv)?;
        observe(Projection::Qkv, &buffers.normed)?;
        ops.attend(batch, cache, index, &layer.attention, qkv, attended)?;
        observe(Projection::Output, attended)?;
        ops.linear_add(rows, attended, &layer.output, residual)?;
        add_bias(&layer.output_bias)?;

        if let Some(moe) = &layer.moe {
            ops.run_experts(batch, residual, &layer.mlp_norm, moe, buffers)?;
            observe(Projection::ExpertsGateUp, &buffers.normed)?;
        }
        if let Some(mlp) = &layer.mlp {
            ops.mlp(rows, residual, &layer.mlp_norm, mlp, buffers)?;
            add_bias(&layer.down_bias)?;
            observe(Projection::GateUp, &buffers.normed)?;
            observe(Projection::Down, &buffers.gated)?;
        }
        layer.moe.iter().try_for_each(|_| ops.add_experts(rows, residual))
    }

    /// The stream between layers, a row for each token.
    pub fn residual(&self) -> &O::Activations {
        &self.residual
    }

    /// Exchanges the matrices of a projection with `other`.
    ///
    /// # Panics
    /// If the layer has no such projection.
    pub fn swap(&mut self, layer: usize, projection: Projection, other: &mut O::Linear) {
        let DecoderLayer { qkv, output, mlp, moe, .. } = &mut self.layers[layer];
        let own = match projection {
            Projection::Qkv => Some(qkv),
            Projection::Output => Some(output),
            Projection::GateUp => mlp.as_mut().map(|mlp| &mut mlp.gate_up),
            Projection::Down => mlp.as_mut().map(|mlp| &mut mlp.down),
            Projection::ExpertsGateUp => moe.as_mut().map(|moe| &mut moe.gate_up),
            Projection::ExpertsDown => moe.as_mut().map(|moe| &mut moe.down),
        };
        std::mem::swap(own.expect("the layer has the projection"), other);
    }

    /// The logits of `count` selected rows of the last [`forward`](Self::forward).
    pub fn logits(&self, ops: &O, rows: O::Rows<'_>, count: usize) -> Result<&O::Activations> {
        let Self { selected, final_norm, buffers, logits, .. } = self;
        ops.select(rows, &self.residual, selected)?;
        let head = self.head.as_ref().unwrap_or(&self.embedding);
        ops.norm_linear(count, selected, final_norm, &buffers.normed, head, logits)?;
        Ok(logits)
    }
}
