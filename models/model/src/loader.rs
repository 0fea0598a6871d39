//! Moves tensors into a backend one at a time, and keeps count of them.

use terrace_kvcache::Bytes;
use terrace_spec::{Attention, ModelSpec};

use crate::kv_scales::KvSource;
use crate::modules::Module;
use crate::weight_stats::WeightStats;
use crate::weights::split;
use crate::{
    AttentionParams, Format, KvDtype, Matrix, MlpWeights, MoeWeights, Norm, Ops, Projection,
    Result, Weights,
};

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
        let digest = digest_of(weights.spec());
        Self { ops, weights, digest, bytes: 0, layer_bytes: 0, layer_weights: Vec::new() }
    }

    pub(crate) fn linear(&mut self, modules: &[Module]) -> Result<O::Linear> {
        self.pack(modules, &self.weights.matrices(modules)?)
    }

    pub(crate) fn projection(&mut self, layer: usize, projection: Projection) -> Result<O::Linear> {
        let modules = self.weights.modules().of_projection(layer, projection);
        let mut matrices = self.weights.matrices(&modules)?;
        // One grouped kernel runs all experts, and it reads one format.
        if projection.is_routed() && matrices.iter().any(|it| it.format() != matrices[0].format()) {
            matrices = matrices.iter().map(|matrix| matrix.convert(Format::Bf16)).collect();
        }
        self.pack(&modules, &matrices)
    }

    fn pack(&mut self, modules: &[Module], matrices: &[Matrix]) -> Result<O::Linear> {
        modules.iter().zip(matrices).for_each(|(module, matrix)| self.count(module, matrix));
        let (linear, bytes) = self.ops.load_linear(&split(modules, matrices))?;
        self.bytes += bytes;
        self.weights.release_pages();
        Ok(linear)
    }

    /// The norm before a layer's attention, its queries, keys and values, and the rest of it.
    pub(crate) fn attention(
        &mut self,
        layer: usize,
        kv_dtype: KvDtype,
    ) -> Result<(Norm<O>, O::Linear, O::Attention)> {
        let (spec, modules) = (self.weights.spec(), self.weights.modules());
        let attention = spec.attention(layer);
        let input_norm = self.vector(&modules.layer_norms(layer)[0], spec.hidden)?;
        let qkv = modules.of_projection(layer, Projection::Qkv);
        let matrices = self.weights.matrices(&qkv)?;
        let linear = self.pack(&qkv, &matrices)?;
        let bias = self.bias_values(layer, Projection::Qkv)?;
        let mut norms = None;
        if let Some([queries, keys]) = modules.qk_norms(layer) {
            let len = attention.heads.dim;
            norms = Some([self.vector(&queries, len)?, self.vector(&keys, len)?]);
        }
        let mut kv_scales = vec![1.0; 2 * attention.heads.kv];
        if kv_dtype == KvDtype::Fp8 {
            let source = KvSource {
                attention,
                input_norm: &input_norm,
                matrices: [&matrices[1], &matrices[2]],
                bias: bias.as_deref(),
                key_norm: norms.as_ref().map(|[_, keys]| &keys[..]),
            };
            kv_scales = source.scales(&self.weights.kv_scales(layer)?);
            hash_unless_one(&mut self.digest, "KV scales", &kv_scales);
        }
        let params = AttentionParams { spec: *attention, bias, norms, kv_scales };
        Ok((self.norm(input_norm)?, linear, self.ops.load_attention(params)?))
    }

    pub(crate) fn mlp(&mut self, layer: usize) -> Result<Option<MlpWeights<O>>> {
        if self.weights.spec().layers[layer].mlp.dense_width() == 0 {
            return Ok(None);
        }
        Ok(Some(MlpWeights {
            gate_up: self.projection(layer, Projection::GateUp)?,
            gate_up_bias: self.bias(layer, Projection::GateUp)?,
            down: self.projection(layer, Projection::Down)?,
        }))
    }

    pub(crate) fn moe(&mut self, layer: usize) -> Result<Option<MoeWeights<O>>> {
        let moe = self.weights.spec().layers[layer].mlp.moe();
        let Some((spec, router)) = moe.zip(self.weights.modules().router(layer)) else {
            return Ok(None);
        };
        Ok(Some(MoeWeights {
            spec,
            router: self.linear(&[router])?,
            gate_up: self.projection(layer, Projection::ExpertsGateUp)?,
            down: self.projection(layer, Projection::ExpertsDown)?,
        }))
    }

    pub(crate) fn mlp_norm(&mut self, layer: usize) -> Result<Norm<O>> {
        let [_, name] = self.weights.modules().layer_norms(layer);
        let weights = self.vector(&name, self.weights.spec().hidden)?;
        self.norm(weights)
    }

    pub(crate) fn final_norm(&mut self) -> Result<Norm<O>> {
        let spec = self.weights.spec();
        let weights = self.vector(&self.weights.modules().final_norm(), spec.hidden)?;
        self.norm(weights.into_iter().map(|weight| weight * spec.logit_scale).collect())
    }

    /// A norm of the residual stream, which the decoder keeps divided by the residual scale.
    fn norm(&self, weights: Vec<f32>) -> Result<Norm<O>> {
        let spec = self.weights.spec();
        let eps = spec.norm_eps / spec.residual_scale.powi(2);
        Ok(Norm { weights: self.ops.load_vector(weights)?, eps })
    }

    pub(crate) fn bias(
        &mut self,
        layer: usize,
        projection: Projection,
    ) -> Result<Option<O::Vector>> {
        self.bias_values(layer, projection)?.map(|bias| self.ops.load_vector(bias)).transpose()
    }

    fn bias_values(&mut self, layer: usize, projection: Projection) -> Result<Option<Vec<f32>>> {
        let mut bias: Option<Vec<f32>> = None;
        for (name, len) in self.weights.modules().biases(layer, projection) {
            bias.get_or_insert_default().extend(self.vector(&name, len)?);
        }
        Ok(bias)
    }

    fn vector(&mut self, name: &str, len: usize) -> Result<Vec<f32>> {
        let values = self.weights.vector(name, len)?.values();
        self.digest.update(name.as_bytes()).update(bytemuck::cast_slice(&values));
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

/// Starts a digest with what changes the output but is in no tensor. A setting that is as in Llama
/// adds nothing, so that blocks on disk keep their hashes when the spec learns a new one.
fn digest_of(spec: &ModelSpec) -> blake3::Hasher {
    let mut digest = blake3::Hasher::new();
    let frequencies = spec.rope().map(|rope| rope.frequencies(spec.heads().dim));
    digest.update(bytemuck::cast_slice(&frequencies.unwrap_or_default()));
    digest.update(&spec.norm_eps.to_le_bytes());
    for layer in &spec.layers {
        digest.update(&(layer.mixer.window().unwrap_or(0) as u64).to_le_bytes());
    }
    let multipliers = [spec.embedding_scale, spec.residual_scale, spec.logit_scale];
    hash_unless_one(&mut digest, "multipliers", &multipliers);
    for (index, layer) in spec.layers.iter().enumerate() {
        let attention = spec.attention(index);
        let scale = attention.score_scale() / Attention::new(attention.heads, None).scale;
        let rotates = f32::from(attention.rope.is_some());
        hash_unless_one(&mut digest, &format!("attention {index}"), &[scale, rotates]);
        if let Some(moe) = layer.mlp.moe() {
            digest.update(format!("experts {index} {} {}", moe.top_k, moe.renormalize).as_bytes());
        }
    }
    digest
}

fn hash_unless_one(digest: &mut blake3::Hasher, label: &str, factors: &[f32]) {
    if factors.iter().any(|&factor| factor != 1.0) {
        digest.update(label.as_bytes()).update(bytemuck::cast_slice(factors));
    }
}
