//! A model as an ordered list of layers, and the figures that follow from it.

use crate::{
    Attention, Formats, GatedDeltaNet, Heads, LayerSpec, Mixer, Mlp, Moe, Rope, Scheme,
    TensorNames, WeightFormat,
};

/// A decoder-only model.
///
/// One that was read [to be served](crate::Purpose::Serve) has [`Attention`] in every layer, and its
/// layers agree in their heads, their RoPE and the sizes of their experts. Of a family that is only
/// simulated, it holds what decides time and memory.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ModelSpec {
    /// Width of the residual stream.
    pub hidden: usize,
    /// Tokens in the vocabulary.
    pub vocab: usize,
    /// The longest sequence that the model was made for.
    pub max_context: usize,
    /// Its layers, in order.
    pub layers: Vec<LayerSpec>,
    /// Added to the mean square in each norm.
    pub norm_eps: f32,
    /// Multiplies a token's embedding.
    pub embedding_scale: f32,
    /// Multiplies what each half of a layer adds to the residual stream.
    pub residual_scale: f32,
    /// Multiplies the logits.
    pub logit_scale: f32,
    /// Whether the output head is the embedding table.
    pub tied_embeddings: bool,
    /// Whether window layers share the blocks of the layers that see every token, if there are both.
    /// The disk caches of Mistral, Qwen2 and Qwen3 have that layout.
    pub windows_in_full_group: bool,
    /// The precision in which the checkpoint stores its matrices.
    pub stored: Formats,
    /// The layout of most of the layers' matrices, if they are quantized in one that can be loaded.
    pub quantized: Option<Scheme>,
    /// Tokens that end an answer.
    pub eos_tokens: Vec<u32>,
    /// Each way in which a checkpoint may name its tensors, the published one first. A family that
    /// is only simulated has none.
    pub tensors: &'static [TensorNames],
}

impl ModelSpec {
    /// The attention of a layer.
    ///
    /// # Panics
    /// If it has another mixer, which no model that is served does.
    pub fn attention(&self, layer: usize) -> &Attention {
        match &self.layers[layer].mixer {
            Mixer::Attention(attention) => attention,
            other => panic!("{other:?} cannot be served"),
        }
    }

    /// The heads of every layer of a model that is served.
    pub fn heads(&self) -> Heads {
        self.attention(0).heads
    }

    /// The position embedding of the layers that have one.
    pub fn rope(&self) -> Option<Rope> {
        self.layers.iter().find_map(|layer| match layer.mixer {
            Mixer::Attention(attention) => attention.rope,
            _ => None,
        })
    }

    /// The linear attention of the layers that have it.
    pub fn linear(&self) -> Option<GatedDeltaNet> {
        self.layers.iter().find_map(|layer| match layer.mixer {
            Mixer::Linear(linear) => Some(linear),
            _ => None,
        })
    }

    /// The experts of the layers that have them.
    pub fn moe(&self) -> Option<Moe> {
        self.layers.iter().find_map(|layer| layer.mlp.moe())
    }

    /// The inner width of its dense MLPs or shared experts; 0 if it has neither.
    pub fn dense_width(&self) -> usize {
        self.layers.iter().map(|layer| layer.mlp.dense_width()).max().unwrap_or(0)
    }

    /// The number of inputs of each of the layers' matrices, in a model that is served.
    pub fn input_widths(&self) -> Vec<usize> {
        let expert = self.moe().map_or(0, |moe| moe.intermediate);
        let widths = [self.hidden, self.heads().q_width(), self.dense_width(), expert];
        widths.into_iter().filter(|&width| width > 0).collect()
    }

    /// Each kind of mixer, and how many layers have it.
    pub fn mixers(&self) -> Vec<(Mixer, usize)> {
        tally(self.layers.iter().map(|layer| layer.mixer))
    }

    /// Each kind of MLP, and how many layers have it.
    pub fn mlps(&self) -> Vec<(Mlp, usize)> {
        tally(self.layers.iter().map(|layer| layer.mlp))
    }

    /// The number of routed experts in a layer, unless the model is dense.
    pub fn experts(&self) -> Option<usize> {
        self.moe().map(|moe| moe.experts)
    }

    /// Names the models that run on the same kernels: `gqa`, `mla`, `sliding` or `hybrid`, and then
    /// `-dense` or `-moe`.
    pub fn family(&self) -> String {
        let special = self.layers.iter().find_map(|layer| match layer.mixer {
            Mixer::Attention(attention) => attention.window.map(|_| "sliding"),
            Mixer::Latent { .. } => Some("mla"),
            Mixer::Linear(_) => Some("hybrid"),
        });
        format!("{}-{}", special.unwrap_or("gqa"), self.experts().map_or("dense", |_| "moe"))
    }

    /// The formats under `--quant` on a modelled machine. As in published checkpoints, a mixture of
    /// experts gets four bits only in its MLPs, and its attention stays as it is stored.
    pub fn formats(&self, quant: Option<WeightFormat>) -> Formats {
        match quant {
            None => self.stored,
            Some(format) if format.bytes() < 1.0 && self.experts().is_some() => {
                Formats { feed_forward: format, ..self.stored }
            }
            Some(format) => Formats::all(format),
        }
    }

    /// The number of weights in all matrices.
    pub fn parameters(&self) -> f64 {
        self.count(|moe| moe.experts, if self.tied_embeddings { 1 } else { 2 })
    }

    /// The weights that one token is multiplied with, the head included.
    pub fn active_parameters(&self) -> f64 {
        self.count(|moe| moe.top_k, 1)
    }

    fn count(&self, experts: impl Fn(Moe) -> usize, tables: usize) -> f64 {
        let layers = self.layers.iter().map(|&LayerSpec { mixer, mlp }| {
            let matrices = mixer.matrices(self.hidden, 1).into_iter();
            let routed = mlp.moe().map_or(0, |m| 3 * experts(m) * m.intermediate + m.experts);
            matrices.map(|(n, k)| n as f64 * k as f64).sum::<f64>()
                + (3 * mlp.dense_width() + routed) as f64 * self.hidden as f64
        });
        layers.sum::<f64>() + (tables * self.vocab * self.hidden) as f64
    }
}

fn tally<T: PartialEq>(layers: impl Iterator<Item = T>) -> Vec<(T, usize)> {
    let mut kinds: Vec<(T, usize)> = Vec::new();
    for layer in layers {
        match kinds.iter_mut().find(|(kind, _)| *kind == layer) {
            Some((_, count)) => *count += 1,
            None => kinds.push((layer, 1)),
        }
    }
    kinds
}
