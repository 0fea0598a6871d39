//! The tensors of a model: what each does, its name and its size.

use terrace_shape::Shape;

pub(crate) const EMBEDDING: &str = "model.embed_tokens";
pub(crate) const HEAD: &str = "lm_head";
pub(crate) const FINAL_NORM: &str = "model.norm.weight";

/// What a tensor does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Embedding,
    Head,
    Query,
    Key,
    Value,
    Output,
    Gate,
    Up,
    Down,
}

impl Role {
    pub(crate) fn dims(self, shape: &Shape) -> (usize, usize) {
        match self {
            Self::Embedding | Self::Head => (shape.vocab, shape.hidden),
            Self::Query => (shape.q_width(), shape.hidden),
            Self::Key | Self::Value => (shape.kv_width(), shape.hidden),
            Self::Output => (shape.hidden, shape.q_width()),
            Self::Gate | Self::Up => (shape.intermediate, shape.hidden),
            Self::Down => (shape.hidden, shape.intermediate),
        }
    }

    pub(crate) fn is_table(self) -> bool {
        matches!(self, Self::Embedding | Self::Head)
    }
}

/// The matrices of a layer that read the same input, and so run as one product.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Product {
    /// Queries, keys and values.
    Qkv,
    /// The output of attention.
    Output,
    /// The first half of the feed-forward block.
    GateUp,
    /// Its second half.
    Down,
}

impl Product {
    /// In the order that a layer runs them.
    pub(crate) const ALL: [Self; 4] = [Self::Qkv, Self::Output, Self::GateUp, Self::Down];

    /// The name of each matrix, without `.weight`, and its role.
    pub(crate) fn modules(self, layer: usize) -> Vec<(String, Role)> {
        let modules: &[_] = match self {
            Self::Qkv => &[
                ("self_attn.q_proj", Role::Query),
                ("self_attn.k_proj", Role::Key),
                ("self_attn.v_proj", Role::Value),
            ],
            Self::Output => &[("self_attn.o_proj", Role::Output)],
            Self::GateUp => &[("mlp.gate_proj", Role::Gate), ("mlp.up_proj", Role::Up)],
            Self::Down => &[("mlp.down_proj", Role::Down)],
        };
        modules.iter().map(|&(name, role)| (in_layer(layer, name), role)).collect()
    }
}

fn in_layer(layer: usize, name: &str) -> String {
    format!("model.layers.{layer}.{name}")
}

/// The norms before a layer's attention and before its feed-forward block.
pub(crate) fn layer_norms(layer: usize) -> [String; 2] {
    ["input_layernorm.weight", "post_attention_layernorm.weight"].map(|name| in_layer(layer, name))
}

/// The norms of a layer's query heads and key heads, if it has them.
pub(crate) fn head_norms(shape: &Shape, layer: usize) -> Option<[String; 2]> {
    let names = ["self_attn.q_norm.weight", "self_attn.k_norm.weight"];
    shape.qk_norm.then(|| names.map(|name| in_layer(layer, name)))
}

/// The biases of a layer's queries, keys and values with their lengths, if it has them.
pub(crate) fn biases(shape: &Shape, layer: usize) -> Vec<(String, usize)> {
    let modules = Product::Qkv.modules(layer).into_iter().filter(|_| shape.qkv_bias);
    modules.map(|(module, role)| (format!("{module}.bias"), role.dims(shape).0)).collect()
}

/// Every norm and bias, with its length.
pub(crate) fn vectors(shape: &Shape) -> Vec<(String, usize)> {
    let mut vectors = vec![(FINAL_NORM.to_owned(), shape.hidden)];
    for layer in 0..shape.layers {
        vectors.extend(layer_norms(layer).map(|name| (name, shape.hidden)));
        vectors.extend(
            head_norms(shape, layer).into_iter().flatten().map(|name| (name, shape.head_dim)),
        );
        vectors.extend(biases(shape, layer));
    }
    vectors
}

/// Every product of every layer.
pub(crate) fn products(shape: &Shape) -> impl Iterator<Item = (usize, Product)> + use<> {
    let each = Product::ALL.len();
    (0..shape.layers * each).map(move |index| (index / each, Product::ALL[index % each]))
}
