//! A whole model from the reference operations, as its spec reads: no cache and no fusion.

use candle_core::{Device, Error, Result, Tensor};
use terrace_scheduler::TokenId;

use super::operations::{
    add_bias, attention, dequantize, experts, linear, rms_norm, route, swiglu,
};
use crate::modules::Module;
use crate::{Projection, Weights};

/// The logits after each token of one sequence, from the weights as a backend would hold them.
pub fn logits(weights: &Weights, tokens: &[TokenId]) -> Result<Tensor> {
    let (spec, model) = (weights.spec(), Reference(weights));
    let table = model.matrix(&[weights.embedding()])?;
    let embedded = table.index_select(&Tensor::new(tokens, &Device::Cpu)?, 0)?;
    let mut x = (embedded * f64::from(spec.embedding_scale))?;
    for layer in 0..spec.layers.len() {
        let [attention_norm, mlp_norm] = weights.modules().layer_norms(layer);
        let attended = model.attention(layer, &model.norm(&x, &attention_norm)?)?;
        x = (x + (attended * f64::from(spec.residual_scale))?)?;
        let mixed = model.mlp(layer, &model.norm(&x, &mlp_norm)?)?;
        x = (x + (mixed * f64::from(spec.residual_scale))?)?;
    }
    let head = weights.head().map_or(Ok(table), |head| model.matrix(&[head]))?;
    linear(&model.norm(&x, &weights.modules().final_norm())?, &head)? * f64::from(spec.logit_scale)
}

struct Reference<'a>(&'a Weights);

impl Reference<'_> {
    fn attention(&self, layer: usize, x: &Tensor) -> Result<Tensor> {
        let (spec, eps) = (self.0.spec().attention(layer), self.0.spec().norm_eps);
        let mut norms = None;
        if let Some([queries, keys]) = self.0.modules().qk_norms(layer) {
            norms =
                Some([self.vector(&queries, spec.heads.dim)?, self.vector(&keys, spec.heads.dim)?]);
        }
        let qkv = self.project(layer, Projection::Qkv, x)?;
        let attended = attention(&qkv, spec, norms.as_ref().map(|norms| (norms, eps)), Ok)?;
        self.project(layer, Projection::Output, &attended)
    }

    fn mlp(&self, layer: usize, x: &Tensor) -> Result<Tensor> {
        let (mlp, modules) = (self.0.spec().layers[layer].mlp, self.0.modules());
        let mut out = x.zeros_like()?;
        if mlp.dense_width() > 0 {
            let gated = swiglu(&self.project(layer, Projection::GateUp, x)?)?;
            out = self.project(layer, Projection::Down, &gated)?;
        }
        let Some((moe, router)) = mlp.moe().zip(modules.router(layer)) else { return Ok(out) };
        let each = |it| self.matrix(&modules.of_projection(layer, it))?.chunk(moe.experts, 0);
        let (gate_up, down) = (each(Projection::ExpertsGateUp)?, each(Projection::ExpertsDown)?);
        let weights = route(&linear(x, &self.matrix(&[router])?)?, moe)?;
        out + experts(x, &weights, &gate_up.into_iter().zip(down).collect::<Vec<_>>())?
    }

    fn project(&self, layer: usize, projection: Projection, x: &Tensor) -> Result<Tensor> {
        let modules = self.0.modules();
        let out = linear(x, &self.matrix(&modules.of_projection(layer, projection))?)?;
        let biases = modules.biases(layer, projection).into_iter();
        let biases =
            biases.map(|(name, len)| self.vector(&name, len)).collect::<Result<Vec<_>>>()?;
        if biases.is_empty() { Ok(out) } else { add_bias(&out, &biases.concat()) }
    }

    fn norm(&self, x: &Tensor, name: &str) -> Result<Tensor> {
        rms_norm(x, &self.vector(name, self.0.spec().hidden)?, self.0.spec().norm_eps)
    }

    /// The modules, one below the other.
    fn matrix(&self, modules: &[Module]) -> Result<Tensor> {
        let matrices = self.0.matrices(modules).map_err(Error::wrap)?;
        Tensor::cat(&matrices.iter().map(dequantize).collect::<Result<Vec<_>>>()?, 0)
    }

    fn vector(&self, name: &str, len: usize) -> Result<Vec<f32>> {
        Ok(self.0.vector(name, len).map_err(Error::wrap)?.values())
    }
}
