//! The Llama transformer, written once over [`Ops`].

use terrace_kvcache::Bytes;

use crate::weights::Role;
use crate::{FeedForward, Format, Heads, Matrix, Ops, Result, Weights};

/// What was loaded.
#[derive(Clone, Copy, Debug)]
pub struct WeightStats {
    /// The format of the layers' matrices.
    pub format: Format,
    /// The memory that all weights take in the backend.
    pub bytes: Bytes,
    /// The size of the layers' matrices with their scales, for each of their weights.
    pub bits_per_weight: f64,
    /// A hash of the shape and of every tensor as it is stored.
    pub digest: [u8; 32],
}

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
        let embedding = loader.linear("model.", &[("embed_tokens", Role::Embedding)])?;
        let head = (!shape.tied_embeddings).then(|| loader.linear("", &[("lm_head", Role::Head)]));
        Ok(Self {
            embedding,
            head: head.transpose()?,
            layers: (0..shape.layers).map(|index| loader.layer(index)).collect::<Result<_>>()?,
            final_norm: loader.norm("model.", "norm")?,
            stats: loader.stats()?,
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
        let Self { residual, normed, gated, .. } = self;
        ops.embed(step, &self.embedding, residual)?;
        for (index, layer) in self.layers.iter().enumerate() {
            let Layer { attention_norm, qkv, heads, output, mlp_norm, gate_up, down } = layer;
            ops.project_normed(rows, residual, attention_norm, normed, qkv, &self.qkv)?;
            ops.attend(step, cache, index, heads, &self.qkv, &self.attended)?;
            written(index + 1)?;
            ops.project_add(rows, &self.attended, output, residual)?;
            let block = FeedForward { norm: mlp_norm, gate_up, down, normed, gated };
            ops.feed_forward(rows, residual, block)?;
        }
        Ok(())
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

/// Moves tensors into a backend one at a time, and keeps count.
struct Loader<'a, O> {
    ops: &'a O,
    weights: &'a Weights,
    digest: blake3::Hasher,
    bytes: usize,
    layer_bytes: usize,
    layer_weights: usize,
}

impl<'a, O: Ops> Loader<'a, O> {
    fn new(ops: &'a O, weights: &'a Weights) -> Self {
        // What changes the output but is in no tensor.
        let shape = weights.shape();
        let mut digest = blake3::Hasher::new();
        digest.update(bytemuck::cast_slice(&shape.rope.frequencies(shape.head_dim)));
        digest.update(&shape.norm_eps.to_le_bytes());
        Self { ops, weights, digest, bytes: 0, layer_bytes: 0, layer_weights: 0 }
    }

    fn layer(&mut self, index: usize) -> Result<Layer<O>> {
        let layer = format!("model.layers.{index}.");
        let (attention, mlp) = (format!("{layer}self_attn."), format!("{layer}mlp."));
        let qkv = [("q_proj", Role::Query), ("k_proj", Role::Key), ("v_proj", Role::Value)];
        Ok(Layer {
            attention_norm: self.norm(&layer, "input_layernorm")?,
            qkv: self.linear(&attention, &qkv)?,
            heads: self.ops.load_heads(Heads::default())?,
            output: self.linear(&attention, &[("o_proj", Role::Output)])?,
            mlp_norm: self.norm(&layer, "post_attention_layernorm")?,
            gate_up: self.linear(&mlp, &[("gate_proj", Role::Gate), ("up_proj", Role::Up)])?,
            down: self.linear(&mlp, &[("down_proj", Role::Down)])?,
        })
    }

    fn linear(&mut self, prefix: &str, modules: &[(&str, Role)]) -> Result<O::Linear> {
        let mut parts = Vec::new();
        for &(module, role) in modules {
            let matrix = self.tensor(prefix, module, role)?;
            if !matches!(role, Role::Embedding | Role::Head) {
                self.layer_bytes += matrix.bytes();
                self.layer_weights += matrix.rows() * matrix.cols();
            }
            parts.push(matrix);
        }
        let (linear, bytes) = self.ops.load_linear(&parts)?;
        self.bytes += bytes;
        self.weights.release_pages();
        Ok(linear)
    }

    fn norm(&mut self, prefix: &str, module: &str) -> Result<O::Norm> {
        let values = self.tensor(prefix, module, Role::Norm)?.values();
        self.bytes += size_of_val(&values[..]);
        self.ops.load_norm(values)
    }

    fn tensor(&mut self, prefix: &str, module: &str, role: Role) -> Result<Matrix<'a>> {
        let stored = self.weights.stored(&format!("{prefix}{module}"), role)?;
        let header = format!("{} {} {}", stored.format().name(), stored.rows(), stored.cols());
        self.digest.update(header.as_bytes()).update_rayon(stored.codes());
        match self.weights.format_for(role) {
            Some(format) if format != stored.format() => {
                let converted = stored.convert(format);
                self.weights.release_pages();
                Ok(converted)
            }
            _ => Ok(stored),
        }
    }

    fn stats(&self) -> Result<WeightStats> {
        Ok(WeightStats {
            format: self.weights.format()?,
            bytes: Bytes(self.bytes as u64),
            bits_per_weight: 8.0 * self.layer_bytes as f64 / self.layer_weights as f64,
            digest: self.digest.finalize().into(),
        })
    }
}
