//! The transformer, written once over [`Ops`].

use crate::loader::Loader;
use crate::roles::{EMBEDDING, FINAL_NORM, HEAD, Role, layer_norms};
use crate::{FeedForward, Ops, Product, Result, WeightStats, Weights};

/// Whether a backend reports that it has written this many of all `layers`. A handoff sends them in
/// at most eight groups, as small copies waste the link.
pub fn is_reported(written: usize, layers: usize) -> bool {
    written < layers && written.is_multiple_of(layers.div_ceil(8))
}

struct Layer<O: Ops> {
    attention_norm: O::Norm,
    qkv: O::Linear,
    heads: O::Heads,
    output: O::Linear,
    mlp_norm: O::Norm,
    gate_up: O::Linear,
    down: O::Linear,
}

impl<O: Ops> Layer<O> {
    fn load(loader: &mut Loader<O>, index: usize) -> Result<Self> {
        let [attention_norm, mlp_norm] = layer_norms(index);
        Ok(Self {
            attention_norm: loader.norm(&attention_norm)?,
            qkv: loader.linear(&Product::Qkv.modules(index))?,
            heads: loader.heads(index)?,
            output: loader.linear(&Product::Output.modules(index))?,
            mlp_norm: loader.norm(&mlp_norm)?,
            gate_up: loader.linear(&Product::GateUp.modules(index))?,
            down: loader.linear(&Product::Down.modules(index))?,
        })
    }
}

/// A model's weights in a backend, and the buffers of a step.
pub struct Transformer<O: Ops> {
    embedding: O::Linear,
    layers: Vec<Layer<O>>,
    final_norm: O::Norm,
    /// `None` if the embedding serves as the head.
    head: Option<O::Linear>,
    stats: WeightStats,
    residual: O::Sums,
    normed: O::Inputs,
    qkv: O::Sums,
    attended: O::Inputs,
    gated: O::Inputs,
    selected: O::Sums,
    logits: O::Sums,
}

impl<O: Ops> Transformer<O> {
    /// Loads weights, with buffers for `max_tokens` in a step and `logit_rows` rows of logits.
    pub fn load(ops: &O, weights: &Weights, max_tokens: usize, logit_rows: usize) -> Result<Self> {
        let shape = weights.shape();
        let mut loader = Loader::new(ops, weights);
        // The largest tensors go first, while there is little else for their copies to add to.
        let embedding = loader.linear(&[(EMBEDDING.into(), Role::Embedding)])?;
        let head = (!shape.tied_embeddings).then(|| loader.linear(&[(HEAD.into(), Role::Head)]));
        Ok(Self {
            embedding,
            head: head.transpose()?,
            layers: (0..shape.layers)
                .map(|index| Layer::load(&mut loader, index))
                .collect::<Result<_>>()?,
            final_norm: loader.norm(FINAL_NORM)?,
            stats: loader.stats(),
            residual: ops.new_sums(max_tokens, shape.hidden)?,
            normed: ops.new_inputs(max_tokens.max(logit_rows), shape.hidden)?,
            qkv: ops.new_sums(max_tokens, shape.qkv_width())?,
            attended: ops.new_inputs(max_tokens, shape.q_width())?,
            gated: ops.new_inputs(max_tokens, shape.intermediate)?,
            selected: ops.new_sums(logit_rows, shape.hidden)?,
            logits: ops.new_sums(logit_rows, shape.vocab)?,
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
        step: &O::Step<'_>,
        rows: usize,
        cache: &mut O::Cache,
        mut written: impl FnMut(usize) -> Result<()>,
    ) -> Result<()> {
        self.embed(ops, step)?;
        for index in 0..self.layers.len() {
            self.run_layer(ops, step, rows, cache, index, |product, _| match product {
                Product::Output => written(index + 1),
                _ => Ok(()),
            })?;
        }
        Ok(())
    }

    /// Starts the [`residual`](Self::residual) stream from the tokens of a step.
    pub fn embed(&self, ops: &O, step: &O::Step<'_>) -> Result<()> {
        ops.embed(step, &self.embedding, &self.residual)
    }

    /// Takes that stream through one layer. `observe` is given the buffer of each product's inputs,
    /// which a backend that fuses operations may not have filled.
    pub fn run_layer(
        &self,
        ops: &O,
        step: &O::Step<'_>,
        rows: usize,
        cache: &mut O::Cache,
        index: usize,
        mut observe: impl FnMut(Product, &O::Inputs) -> Result<()>,
    ) -> Result<()> {
        let Self { residual, normed, gated, .. } = self;
        let Layer { attention_norm, qkv, heads, output, mlp_norm, gate_up, down } =
            &self.layers[index];
        ops.project_normed(rows, residual, attention_norm, normed, qkv, &self.qkv)?;
        observe(Product::Qkv, normed)?;
        ops.attend(step, cache, index, heads, &self.qkv, &self.attended)?;
        observe(Product::Output, &self.attended)?;
        ops.project_add(rows, &self.attended, output, residual)?;
        ops.feed_forward(
            rows,
            residual,
            FeedForward { norm: mlp_norm, gate_up, down, normed, gated },
        )?;
        observe(Product::GateUp, normed)?;
        observe(Product::Down, gated)
    }

    /// The stream between layers, a row for each token.
    pub fn residual(&self) -> &O::Sums {
        &self.residual
    }

    /// Exchanges the matrices of a product with `other`.
    pub fn swap(&mut self, layer: usize, product: Product, other: &mut O::Linear) {
        let layer = &mut self.layers[layer];
        let own = match product {
            Product::Qkv => &mut layer.qkv,
            Product::Output => &mut layer.output,
            Product::GateUp => &mut layer.gate_up,
            Product::Down => &mut layer.down,
        };
        std::mem::swap(own, other);
    }

    /// The logits of `count` selected rows of the last [`forward`](Self::forward).
    pub fn logits(&self, ops: &O, rows: O::Rows<'_>, count: usize) -> Result<&O::Sums> {
        ops.select(rows, &self.residual, &self.selected)?;
        let head = self.head.as_ref().unwrap_or(&self.embedding);
        ops.project_normed(
            count,
            &self.selected,
            &self.final_norm,
            &self.normed,
            head,
            &self.logits,
        )?;
        Ok(&self.logits)
    }
}
