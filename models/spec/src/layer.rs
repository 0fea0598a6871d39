//! One layer of a decoder: the half that looks at other tokens, and the half that does not.

use crate::Rope;

/// Each half reads an RMS norm of the residual stream, and adds its result to that stream.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LayerSpec {
    /// The half that looks at other tokens.
    pub mixer: Mixer,
    /// The half that treats each token alone.
    pub mlp: Mlp,
}

/// The heads of grouped-query attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heads {
    /// Query heads.
    pub query: usize,
    /// Key heads, and value heads.
    pub kv: usize,
    /// Width of one head.
    pub dim: usize,
}

impl Heads {
    /// The query heads that share a key head.
    #[inline(always)]
    pub fn group(self) -> usize {
        self.query / self.kv
    }

    /// Width of all query heads together.
    #[inline(always)]
    pub fn q_width(self) -> usize {
        self.query * self.dim
    }

    /// Width of all key heads together, and of all value heads.
    #[inline(always)]
    pub fn kv_width(self) -> usize {
        self.kv * self.dim
    }

    /// Width of the queries, keys and values side by side.
    #[inline(always)]
    pub fn qkv_width(self) -> usize {
        self.q_width() + 2 * self.kv_width()
    }
}

/// Causal softmax attention.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    /// Its heads.
    pub heads: Heads,
    /// Its position embedding, if it has one.
    pub rope: Option<Rope>,
    /// The most keys that a token sees, its own included.
    pub window: Option<usize>,
    /// Multiplies the product of a query and a key.
    pub scale: f32,
    /// Whether queries, keys and values have a bias.
    pub qkv_bias: bool,
    /// Whether the output projection has one.
    pub output_bias: bool,
    /// Whether each query head and key head has an RMS norm, before rotation.
    pub qk_norm: bool,
    /// Whether each value head has an RMS norm without weights.
    pub value_norm: bool,
    /// Whether the values start from the projection of the keys, before its norm and rotation.
    pub values_from_keys: bool,
    /// Whether the projection of each query head is followed by as many gates. Their sigmoids
    /// multiply the head's output.
    pub gate: bool,
    /// Whether each query head has a learned score that counts in its softmax, but has no value.
    pub sinks: bool,
    /// The earlier layer whose keys and values it reads, if it has none of its own.
    pub kv_from: Option<usize>,
}

impl Attention {
    /// Llama's: it sees every token, and has no bias.
    pub fn new(heads: Heads, rope: Option<Rope>) -> Self {
        Self {
            heads,
            rope,
            window: None,
            scale: (heads.dim as f32).sqrt().recip(),
            qkv_bias: false,
            output_bias: false,
            qk_norm: false,
            value_norm: false,
            values_from_keys: false,
            gate: false,
            sinks: false,
            kv_from: None,
        }
    }

    /// Where the outputs of its input projections lie.
    pub fn row(&self) -> QkvRow {
        let Heads { query, dim, .. } = self.heads;
        let query_stride = if self.gate { 2 * dim } else { dim };
        let own = if self.kv_from.is_some() { 0 } else { self.heads.kv_width() };
        let keys = query * query_stride;
        let values = if self.values_from_keys { keys } else { keys + own };
        QkvRow { query_stride, keys, values, width: values + own }
    }

    /// The scale for a kernel whose rotation keeps lengths. YaRN's lengthens queries and keys.
    pub fn score_scale(&self) -> f32 {
        self.scale * self.rope.map_or(1.0, |rope| rope.attention_factor().powi(2))
    }
}

/// A token's queries, keys and values, side by side. A layer that reads another's keys and values
/// has only queries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QkvRow {
    /// From one query head to the next. A head's gates, if it has any, follow it.
    pub query_stride: usize,
    /// Where the key heads start.
    pub keys: usize,
    /// Where the value heads start, which may be where the keys do.
    pub values: usize,
    /// The width of it all.
    pub width: usize,
}

/// Linear attention by the gated delta rule, after a causal convolution over its inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GatedDeltaNet {
    /// Query and key heads.
    pub key_heads: usize,
    /// Value heads; each has a recurrent state of `value_dim` by `key_dim`.
    pub value_heads: usize,
    /// Width of a key.
    pub key_dim: usize,
    /// Width of a value.
    pub value_dim: usize,
    /// The tokens that the convolution sees, the current one included.
    pub conv_kernel: usize,
}

impl GatedDeltaNet {
    /// Width of all query heads together, and of all key heads.
    pub fn key_width(self) -> usize {
        self.key_heads * self.key_dim
    }

    /// Width of all value heads together, and of the output.
    pub fn value_width(self) -> usize {
        self.value_heads * self.value_dim
    }

    /// Width of what is convolved: queries, keys and values, side by side.
    pub fn channels(self) -> usize {
        2 * self.key_width() + self.value_width()
    }

    /// Width of a token's projections: the channels, the output gates (`z`), each value head's
    /// strength of writing (`b`), and each one's decay (`a`).
    pub fn row_width(self) -> usize {
        self.channels() + self.value_width() + 2 * self.value_heads
    }

    /// The `f32`s of a request's state on one of `tp` devices, rounded up to a multiple of `key_dim`:
    /// the recurrent state of each head, and then the convolution's earlier inputs.
    pub fn state_len(self, tp: usize) -> usize {
        let values = self.value_heads / tp * self.value_dim;
        let channels = 2 * self.key_heads.div_ceil(tp) * self.key_dim + values;
        (values * self.key_dim + (self.conv_kernel - 1) * channels).next_multiple_of(self.key_dim)
    }
}

/// The half of a layer that looks at other tokens.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mixer {
    /// Softmax attention whose query heads share key and value heads.
    Attention(Attention),
    /// Multi-head latent attention (MLA), which caches one compressed vector a token.
    Latent {
        /// Query heads.
        heads: usize,
        /// Width of the compressed query, if it is compressed.
        q_rank: Option<usize>,
        /// Width of the compressed keys and values.
        kv_rank: usize,
        /// Width of a key's part without position.
        nope_dim: usize,
        /// Width of its part with position.
        rope_dim: usize,
        /// Width of a value.
        value_dim: usize,
    },
    /// Gated linear attention, which keeps a state of fixed size in place of a cache.
    Linear(GatedDeltaNet),
}

impl Mixer {
    /// The outputs and inputs of each of its matrices on one of `tp` devices.
    pub fn matrices(self, hidden: usize, tp: usize) -> Vec<(usize, usize)> {
        match self {
            Self::Attention(attention @ Attention { heads: Heads { query, kv, dim }, .. }) => {
                let heads = Heads { query: query / tp, kv: kv.div_ceil(tp), dim };
                let row = Attention { heads, ..attention }.row();
                vec![(row.width, hidden), (hidden, heads.q_width())]
            }
            Self::Latent { heads, q_rank, kv_rank, nope_dim, rope_dim, value_dim } => {
                let heads = heads / tp;
                vec![
                    (q_rank.unwrap_or(0) + kv_rank + rope_dim, hidden),
                    (heads * (nope_dim + rope_dim), q_rank.unwrap_or(hidden)),
                    (heads * (nope_dim + value_dim), kv_rank),
                    (hidden, heads * value_dim),
                ]
            }
            Self::Linear(GatedDeltaNet { key_heads, value_heads, key_dim, value_dim, .. }) => {
                let (keys, heads) = (key_heads.div_ceil(tp) * key_dim, value_heads / tp);
                vec![(2 * (keys + heads * value_dim + heads), hidden), (hidden, heads * value_dim)]
            }
        }
    }

    /// The heads that tensor parallelism divides.
    pub fn heads(self) -> usize {
        match self {
            Self::Attention(attention) => attention.heads.query,
            Self::Latent { heads, .. } => heads,
            Self::Linear(linear) => linear.value_heads,
        }
    }

    /// The numbers that it caches for each token on one of `tp` devices.
    pub fn kv_per_token(self, tp: usize) -> usize {
        match self {
            Self::Attention(Attention { kv_from: Some(_), .. }) | Self::Linear(_) => 0,
            Self::Attention(Attention { heads, .. }) => 2 * heads.kv.div_ceil(tp) * heads.dim,
            Self::Latent { kv_rank, rope_dim, .. } => kv_rank + rope_dim,
        }
    }

    /// Its softmax attention, if it is that.
    pub fn attention(self) -> Option<Attention> {
        match self {
            Self::Attention(attention) => Some(attention),
            Self::Latent { .. } | Self::Linear(_) => None,
        }
    }

    /// Its sliding window, if it has one.
    pub fn window(self) -> Option<usize> {
        self.attention()?.window
    }
}

/// A mixture of experts. A softmax over the router's logits weighs each token's best experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Moe {
    /// Routed experts.
    pub experts: usize,
    /// Those that a token goes to.
    pub top_k: usize,
    /// The inner width of one.
    pub intermediate: usize,
    /// The inner width of the experts that every token goes to, together; 0 if there are none.
    pub shared_intermediate: usize,
    /// Whether the weights of a token's experts are scaled to sum to 1.
    pub renormalize: bool,
    /// Whether the router and the routed experts' projections have a bias.
    pub bias: bool,
    /// Whether the output of the shared experts is multiplied by the sigmoid of one more projection.
    pub shared_gate: bool,
    /// Whether the router and the routed experts each read a norm of their own, each expert has a
    /// scale, and the shared and the routed outputs are normed before they are added.
    pub own_norms: bool,
}

/// How an MLP makes the input of its down projection from a gate and an up.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    /// `silu(gate) * up`
    Silu,
    /// `gelu(gate) * up`, with the approximation by `tanh`.
    GeluTanh,
    /// `gate * sigmoid(alpha * gate) * (up + 1)`, of a gate up to `limit` and an up within `±limit`.
    ClampedSwiglu {
        /// Steepens the sigmoid.
        alpha: f32,
        /// Where both are clamped.
        limit: f32,
    },
}

/// The half of a layer that treats each token alone: `down(activation(gate(x), up(x)))`, once or for
/// each of a token's experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mlp {
    /// One block.
    Dense {
        /// Its inner width.
        intermediate: usize,
        /// Whether its three projections have a bias.
        bias: bool,
    },
    /// A mixture of experts.
    Moe(Moe),
}

impl Mlp {
    /// The inner width of the block that every token goes through; 0 if there is none.
    pub fn dense_width(self) -> usize {
        match self {
            Self::Dense { intermediate, .. } => intermediate,
            Self::Moe(moe) => moe.shared_intermediate,
        }
    }

    /// Its experts, if it has any.
    pub fn moe(self) -> Option<Moe> {
        match self {
            Self::Dense { .. } => None,
            Self::Moe(moe) => Some(moe),
        }
    }

    /// Whether its projections have a bias.
    pub fn has_bias(self) -> bool {
        matches!(self, Self::Dense { bias: true, .. })
    }
}
