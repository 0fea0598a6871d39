//! Moves tensors into a backend one at a time, and keeps count of them.

use terrace_kvcache::Bytes;

use crate::roles::{Role, biases, head_norms};
use crate::{Format, Heads, Matrix, Ops, Result, Weights};

/// What was loaded.
#[derive(Clone, Copy, Debug)]
pub struct WeightStats {
    /// The format of most weights of the layers' matrices.
    pub format: Format,
    /// Whether some of them have another.
    pub mixed: bool,
    /// The memory that all weights take in the backend.
    pub bytes: Bytes,
    /// The size of the layers' matrices with their scales, for each of their weights.
    pub bits_per_weight: f64,
    /// A hash of the shape and of every tensor as the backend was given it.
    pub digest: [u8; 32],
}

impl WeightStats {
    /// The name of the layers' format, or `mixed`.
    pub fn name(&self) -> &'static str {
        if self.mixed { "mixed" } else { self.format.name() }
    }
}

pub(crate) struct Loader<'a, O> {
    ops: &'a O,
    weights: &'a Weights,
    digest: blake3::Hasher,
    bytes: usize,
    layer_bytes: usize,
    /// The weights of the layers' matrices in each format.
    layer_weights: Vec<(Format, usize)>,
}

impl<'a, O: Ops> Loader<'a, O> {
    pub(crate) fn new(ops: &'a O, weights: &'a Weights) -> Self {
        // What changes the output but is in no tensor.
        let shape = weights.shape();
        let mut digest = blake3::Hasher::new();
        digest.update(bytemuck::cast_slice(&shape.rope.frequencies(shape.head_dim)));
        digest.update(&shape.norm_eps.to_le_bytes());
        for window in &shape.windows {
            digest.update(&(window.unwrap_or(0) as u64).to_le_bytes());
        }
        Self { ops, weights, digest, bytes: 0, layer_bytes: 0, layer_weights: Vec::new() }
    }

    pub(crate) fn linear(&mut self, modules: &[(String, Role)]) -> Result<O::Linear> {
        let parts = self.weights.matrices(modules)?;
        parts
            .iter()
            .zip(modules)
            .for_each(|(matrix, (name, role))| self.count(name, *role, matrix));
        let (linear, bytes) = self.ops.load_linear(&parts)?;
        self.bytes += bytes;
        self.weights.release_pages();
        Ok(linear)
    }

    pub(crate) fn norm(&mut self, name: &str) -> Result<O::Norm> {
        let values = self.vector(name, self.weights.shape().hidden)?;
        self.ops.load_norm(values)
    }

    pub(crate) fn heads(&mut self, layer: usize) -> Result<O::Heads> {
        let shape = self.weights.shape();
        let mut heads = Heads { window: shape.windows[layer], ..Heads::default() };
        for (name, len) in biases(shape, layer) {
            heads.bias.get_or_insert_default().extend(self.vector(&name, len)?);
        }
        if let Some([queries, keys]) = head_norms(shape, layer) {
            let len = shape.head_dim;
            heads.norms = Some([self.vector(&queries, len)?, self.vector(&keys, len)?]);
        }
        self.ops.load_heads(heads)
    }

    fn vector(&mut self, name: &str, len: usize) -> Result<Vec<f32>> {
        let values = self.weights.vector(name, len)?.values();
        self.digest.update(name.as_bytes()).update(bytemuck::cast_slice(&values));
        self.bytes += size_of_val(&values[..]);
        Ok(values)
    }

    fn count(&mut self, name: &str, role: Role, matrix: &Matrix) {
        let (format, rows, cols) = (matrix.format(), matrix.rows(), matrix.cols());
        let header = format!("{name} {} {rows} {cols} {} ", format.name(), matrix.scales().len());
        self.digest.update(header.as_bytes()).update_rayon(matrix.codes());
        self.digest.update(matrix.block_scales()).update(bytemuck::cast_slice(matrix.scales()));
        if !role.is_table() {
            self.layer_bytes += matrix.bytes();
            match self.layer_weights.iter_mut().find(|(known, _)| *known == format) {
                Some((_, weights)) => *weights += rows * cols,
                None => self.layer_weights.push((format, rows * cols)),
            }
        }
    }

    pub(crate) fn stats(&self) -> WeightStats {
        let weights: usize = self.layer_weights.iter().map(|(_, weights)| weights).sum();
        let most = self.layer_weights.iter().max_by_key(|(_, weights)| weights);
        WeightStats {
            format: most.expect("a model has a layer").0,
            mixed: self.layer_weights.len() > 1,
            bytes: Bytes(self.bytes as u64),
            bits_per_weight: 8.0 * self.layer_bytes as f64 / weights as f64,
            digest: self.digest.finalize().into(),
        }
    }
}
