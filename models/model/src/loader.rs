//! Moves tensors into a backend one at a time, and keeps count of them.

use std::collections::HashMap;
use std::f32::consts::FRAC_1_SQRT_2;

use terrace_kvcache::Bytes;

use crate::digest::{digest_of, hash_unless_one};
use crate::modules::Module;
use crate::vectors::{Vector, VectorRole};
use crate::weight_stats::WeightStats;
use crate::weights::split;
use crate::{Format, Matrix, Norm, Ops, PerLayerEmbedding, Projection, Result, Weights};

pub(crate) struct Loader<'a, O> {
    pub(crate) ops: &'a O,
    pub(crate) weights: &'a Weights,
    /// Those of each layer so far, for the layers that read its keys and values.
    kv_scales: HashMap<usize, Vec<f32>>,
    digest: blake3::Hasher,
    bytes: usize,
    layer_bytes: usize,
    /// The weights of the layers' matrices in each format.
    layer_weights: Vec<(Format, usize)>,
}

impl<'a, O: Ops> Loader<'a, O> {
    pub(crate) fn new(ops: &'a O, weights: &'a Weights) -> Self {
        let digest = digest_of(weights.spec());
        Self {
            ops,
            weights,
            kv_scales: HashMap::new(),
            digest,
            bytes: 0,
            layer_bytes: 0,
            layer_weights: Vec::new(),
        }
    }

    pub(crate) fn linear(&mut self, modules: &[Module]) -> Result<O::Linear> {
        self.pack(modules, &self.weights.matrices(modules)?)
    }

    pub(crate) fn projection(&mut self, layer: usize, projection: Projection) -> Result<O::Linear> {
        let (modules, matrices) = self.weights.of_projection(layer, projection)?;
        self.pack(&modules, &matrices)
    }

    pub(crate) fn pack(&mut self, modules: &[Module], matrices: &[Matrix]) -> Result<O::Linear> {
        modules.iter().zip(matrices).for_each(|(module, matrix)| self.count(module, matrix));
        let (linear, bytes) = self.ops.load_linear(&split(modules, matrices))?;
        self.bytes += bytes;
        self.weights.release_pages();
        Ok(linear)
    }

    pub(crate) fn kv_scales(&self, layer: usize) -> Vec<f32> {
        self.kv_scales[&layer].clone()
    }

    pub(crate) fn set_kv_scales(&mut self, layer: usize, scales: Vec<f32>) -> Vec<f32> {
        hash_unless_one(&mut self.digest, "KV scales", &scales);
        self.kv_scales.insert(layer, scales.clone());
        scales
    }

    /// The model's is `(norm(x Wᵀ / √hidden) + √width * table[token]) / √2`.
    pub(crate) fn per_layer_embedding(&mut self) -> Result<Option<PerLayerEmbedding<O>>> {
        let (spec, modules) = (self.weights.spec(), self.weights.modules());
        let Some([table, projection]) = modules.per_layer_embedding() else { return Ok(None) };
        let halved = self.read(&modules.per_layer_norm())?.into_iter().map(|w| w * FRAC_1_SQRT_2);
        Ok(Some(PerLayerEmbedding {
            table: self.linear(&[table])?,
            scale: (spec.per_layer_input as f32).sqrt() * FRAC_1_SQRT_2,
            projection: self.linear(&[projection])?,
            norm: Norm {
                weights: self.ops.load_vector(halved.collect())?,
                eps: spec.norm_eps * spec.hidden as f32,
            },
        }))
    }

    pub(crate) fn final_norm(&mut self) -> Result<Norm<O>> {
        let (weights, spec) =
            (self.read(&self.weights.modules().final_norm())?, self.weights.spec());
        self.stream_norm(weights.into_iter().map(|weight| weight * spec.logit_scale).collect())
    }

    /// A norm of the residual stream, which the decoder keeps divided by the residual scale.
    pub(crate) fn stream_norm(&self, weights: Vec<f32>) -> Result<Norm<O>> {
        let spec = self.weights.spec();
        let eps = spec.norm_eps / spec.residual_scale.powi(2);
        Ok(Norm { weights: self.ops.load_vector(weights)?, eps })
    }

    pub(crate) fn norm(&mut self, layer: usize, role: VectorRole) -> Result<Option<Norm<O>>> {
        self.values(layer, role)?.map(|weights| self.stream_norm(weights)).transpose()
    }

    pub(crate) fn vector(&mut self, layer: usize, role: VectorRole) -> Result<Option<O::Vector>> {
        self.values(layer, role)?.map(|values| self.ops.load_vector(values)).transpose()
    }

    pub(crate) fn required(&mut self, layer: usize, role: VectorRole) -> Result<Vec<f32>> {
        Ok(self.values(layer, role)?.expect("every layer of its kind has it"))
    }

    pub(crate) fn values(&mut self, layer: usize, role: VectorRole) -> Result<Option<Vec<f32>>> {
        self.weights.modules().vector(layer, role).map(|vector| self.read(&vector)).transpose()
    }

    pub(crate) fn bias(
        &mut self,
        layer: usize,
        projection: Projection,
    ) -> Result<Option<O::Vector>> {
        self.bias_values(layer, projection)?.map(|bias| self.ops.load_vector(bias)).transpose()
    }

    pub(crate) fn bias_values(
        &mut self,
        layer: usize,
        projection: Projection,
    ) -> Result<Option<Vec<f32>>> {
        let mut bias: Option<Vec<f32>> = None;
        for vector in self.weights.modules().biases(layer, projection) {
            bias.get_or_insert_default().extend(self.read(&vector)?);
        }
        Ok(bias)
    }

    fn read(&mut self, vector: &Vector) -> Result<Vec<f32>> {
        let values = self.weights.values(vector)?;
        self.digest.update(vector.name.as_bytes()).update(bytemuck::cast_slice(&values));
        self.bytes += size_of_val(&values[..]);
        Ok(values)
    }

    fn count(&mut self, Module { name, role, .. }: &Module, matrix: &Matrix) {
        let (format, rows, cols) = (matrix.format(), matrix.rows(), matrix.cols());
        let header = format!("{name} {} {rows} {cols} {} ", format.name(), matrix.scales().len());
        self.digest.update(header.as_bytes()).update_rayon(matrix.codes());
        self.digest.update(matrix.block_scales()).update(bytemuck::cast_slice(matrix.scales()));
        if role.is_quantized() {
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
