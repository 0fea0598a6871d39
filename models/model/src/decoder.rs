//! The decoder, which walks a [`ModelSpec`](terrace_spec::ModelSpec) over a backend's [`Ops`].
//!
//! A model's multipliers cost no kernel. The stream is kept divided by the residual scale, which an
//! RMS norm does not notice once its epsilon is scaled to match; and the logit scale goes into the
//! weights of the last norm.
//!
//! Each half of a layer adds its result to the stream. Where a norm comes between, it adds to a
//! *branch* of zeros instead, which [`Ops::add_normed`] then empties into the stream.

use crate::layer::{DecoderLayer, MixerParams};
use crate::loader::Loader;
use crate::{
    KvDtype, MlpBuffers, MlpWeights, Norm, Ops, PerLayerEmbedding, Projection, Result, WeightStats,
    Weights,
};

/// Whether a backend reports that it has written this many of all `layers`. A handoff sends them in
/// at most eight groups, as small copies waste the link.
pub fn is_reported(written: usize, layers: usize) -> bool {
    written < layers && written.is_multiple_of(layers.div_ceil(8))
}

/// Empties `rows` of a branch into a stream, through the norm between them. Without one, the branch is
/// that stream already.
fn join<O: Ops>(
    ops: &O,
    rows: usize,
    from: &O::Activations,
    norm: &Option<Norm<O>>,
    scale: f32,
    to: &O::Activations,
) -> Result<()> {
    norm.iter().try_for_each(|norm| ops.add_normed(rows, from, norm, scale, to))
}

/// When the last layer's MLP runs. No later token reads its result, so only rows with logits need it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LastMlp {
    /// With the rest of its layer, for every token.
    InPlace,
    /// With the head, for the rows that are selected. Only a dense MLP that adds straight to the
    /// stream waits for that.
    Deferred,
}

/// A model's weights in a backend, and the buffers of a step.
pub struct Decoder<O: Ops> {
    embedding: O::Linear,
    embedding_scale: f32,
    /// With the buffer of the inputs that it gives.
    per_layer: Option<(PerLayerEmbedding<O>, O::Activations)>,
    layers: Vec<DecoderLayer<O>>,
    final_norm: Norm<O>,
    /// `None` if the embedding serves as the head.
    head: Option<O::Linear>,
    logit_cap: Option<f32>,
    stats: WeightStats,
    residual: O::Activations,
    /// Only if the model has post-norms.
    branch: Option<O::Activations>,
    /// Only if its shared and its routed experts are normed apart, on their way to `branch`.
    inner_branch: Option<O::Activations>,
    projected: O::Activations,
    mixed: O::LinearInput,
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
        let buffer = |width| ops.new_activations(max_tokens, width);
        let branch = |is_needed: bool| is_needed.then(|| buffer(spec.hidden)).transpose();
        let (projected, mixed) = spec.mixer_widths();
        let gated = spec.dense_width().max(spec.per_layer_input);
        Ok(Self {
            // The largest tensors go first, while there is little else for their copies to add to.
            per_layer: match loader.per_layer_embedding()? {
                Some(weights) => Some((weights, buffer(spec.layers.len() * spec.per_layer_input)?)),
                None => None,
            },
            embedding: loader.linear(&[weights.embedding()])?,
            embedding_scale: spec.embedding_scale / spec.residual_scale,
            head: weights.head().map(|head| loader.linear(&[head])).transpose()?,
            layers: (0..spec.layers.len())
                .map(|index| DecoderLayer::load(&mut loader, index, kv_dtype))
                .collect::<Result<_>>()?,
            final_norm: loader.final_norm()?,
            logit_cap: spec.logit_cap,
            stats: loader.stats(),
            residual: buffer(spec.hidden)?,
            branch: branch(spec.post_norms)?,
            inner_branch: branch(spec.moe().is_some_and(|moe| moe.own_norms))?,
            projected: buffer(projected)?,
            mixed: ops.new_linear_input(max_tokens, mixed)?,
            buffers: MlpBuffers {
                normed: ops.new_linear_input(max_tokens.max(logit_rows), spec.hidden)?,
                gated: ops.new_linear_input(max_tokens, gated)?,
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
    /// another layer's keys and values, or its states, are stored.
    pub fn forward(
        &self,
        ops: &O,
        batch: &O::Batch<'_>,
        rows: usize,
        cache: &mut O::Cache,
        last_mlp: LastMlp,
        mut written: impl FnMut(usize) -> Result<()>,
    ) -> Result<()> {
        self.embed(ops, batch)?;
        for index in 0..self.layers.len() {
            self.run_mixer(ops, batch, rows, cache, index, |projection, _| match projection {
                Projection::Output => written(index + 1),
                _ => Ok(()),
            })?;
            if index + 1 < self.layers.len() || self.deferred(last_mlp).is_none() {
                self.run_mlp(ops, batch, rows, index, |_, _| Ok(()))?;
            }
        }
        Ok(())
    }

    /// The last MLP and its norm, if they are left to [`logits`](Self::logits).
    fn deferred(&self, last_mlp: LastMlp) -> Option<(&Norm<O>, &MlpWeights<O>)> {
        let last = self.layers.last().filter(|_| last_mlp == LastMlp::Deferred)?;
        let is_plain = last.moe.is_none() && last.per_layer.is_none() && self.branch.is_none();
        last.mlp.as_ref().filter(|_| is_plain).map(|mlp| (&last.mlp_norm, mlp))
    }

    /// Starts the [`residual`](Self::residual) stream from the tokens of a step.
    pub fn embed(&self, ops: &O, batch: &O::Batch<'_>) -> Result<()> {
        ops.embed(batch, &self.embedding, self.embedding_scale, &self.residual)?;
        self.per_layer.iter().try_for_each(|(weights, inputs)| {
            ops.embed_per_layer(batch, &self.residual, weights, &self.buffers, inputs)
        })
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
        self.run_mixer(ops, batch, rows, cache, index, &mut observe)?;
        self.run_mlp(ops, batch, rows, index, observe)
    }

    /// The first half of a layer.
    fn run_mixer(
        &self,
        ops: &O,
        batch: &O::Batch<'_>,
        rows: usize,
        cache: &mut O::Cache,
        index: usize,
        mut observe: impl FnMut(Projection, &O::LinearInput) -> Result<()>,
    ) -> Result<()> {
        let (Self { residual, projected, mixed, buffers, .. }, layer) = (self, &self.layers[index]);
        let branch = self.branch.as_ref().unwrap_or(residual);
        ops.norm_linear(
            rows,
            residual,
            &layer.mixer_norm,
            &buffers.normed,
            &layer.input,
            projected,
        )?;
        observe(Projection::Qkv, &buffers.normed)?;
        match &layer.mixer {
            MixerParams::Attention(it) => ops.attend(batch, cache, index, it, projected, mixed)?,
            MixerParams::DeltaNet(it) => {
                ops.delta_net(batch, cache, index, it, projected, mixed)?
            }
        }
        observe(Projection::Output, mixed)?;
        ops.linear_add(rows, mixed, &layer.output, layer.output_bias.as_ref(), branch)?;
        join(ops, rows, branch, &layer.post_mixer_norm, 1.0, residual)
    }

    /// The second half.
    fn run_mlp(
        &self,
        ops: &O,
        batch: &O::Batch<'_>,
        rows: usize,
        index: usize,
        mut observe: impl FnMut(Projection, &O::LinearInput) -> Result<()>,
    ) -> Result<()> {
        let (Self { residual, buffers, .. }, layer) = (self, &self.layers[index]);
        let branch = self.branch.as_ref().unwrap_or(residual);
        let inner_branch = self.inner_branch.as_ref().unwrap_or(branch);

        if let Some(moe) = &layer.moe {
            let norm = layer.experts_norm.as_ref().unwrap_or(&layer.mlp_norm);
            ops.run_experts(batch, residual, norm, moe, buffers)?;
            observe(Projection::ExpertsGateUp, &buffers.normed)?;
        }
        if let Some(mlp) = &layer.mlp {
            ops.mlp(rows, residual, &layer.mlp_norm, mlp, buffers, inner_branch)?;
            observe(Projection::GateUp, &buffers.normed)?;
            observe(Projection::Down, &buffers.gated)?;
            join(ops, rows, inner_branch, &layer.post_shared_norm, 1.0, branch)?;
        }
        if layer.moe.is_some() {
            ops.add_experts(rows, inner_branch)?;
            join(ops, rows, inner_branch, &layer.post_experts_norm, 1.0, branch)?;
        }

        let Some((weights, (_, inputs))) = layer.per_layer.as_ref().zip(self.per_layer.as_ref())
        else {
            return join(ops, rows, branch, &layer.post_mlp_norm, layer.scalar, residual);
        };
        join(ops, rows, branch, &layer.post_mlp_norm, 1.0, residual)?;
        ops.add_per_layer_input(rows, residual, (inputs, index), weights, buffers, branch)?;
        join(ops, rows, branch, &layer.post_per_layer_norm, layer.scalar, residual)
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
        let DecoderLayer { input, output, mlp, moe, .. } = &mut self.layers[layer];
        let own = match projection {
            Projection::Qkv => Some(input),
            Projection::Output => Some(output),
            Projection::GateUp => mlp.as_mut().map(|mlp| &mut mlp.gate_up),
            Projection::Down => mlp.as_mut().map(|mlp| &mut mlp.down),
            Projection::ExpertsGateUp => moe.as_mut().map(|moe| &mut moe.gate_up),
            Projection::ExpertsDown => moe.as_mut().map(|moe| &mut moe.down),
        };
        std::mem::swap(own.expect("the layer has the projection"), other);
    }

    /// The logits of `count` selected rows of the last [`forward`](Self::forward), which was given
    /// `last_mlp`.
    pub fn logits(
        &self,
        ops: &O,
        rows: O::Rows<'_>,
        count: usize,
        last_mlp: LastMlp,
    ) -> Result<&O::Activations> {
        let Self { selected, final_norm, buffers, logits, .. } = self;
        ops.select(rows, &self.residual, selected)?;
        if let Some((norm, mlp)) = self.deferred(last_mlp) {
            ops.mlp(count, selected, norm, mlp, buffers, selected)?;
        }
        let head = self.head.as_ref().unwrap_or(&self.embedding);
        ops.norm_linear(count, selected, final_norm, &buffers.normed, head, logits)?;
        self.logit_cap.iter().try_for_each(|&cap| ops.cap_logits(count, cap, logits))?;
        Ok(logits)
    }
}
