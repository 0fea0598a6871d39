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
    /// Whether a projection as wide as the queries gates the output.
    pub gate: bool,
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
            gate: false,
            kv_from: None,
        }
    }

    /// The scale for a kernel whose rotation keeps lengths. YaRN's lengthens queries and keys.
    pub fn score_scale(&self) -> f32 {
        self.scale * self.rope.map_or(1.0, |rope| rope.attention_factor().powi(2))
    }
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
            Self::Attention(Attention { heads, gate, .. }) => {
                let q = heads.query / tp * heads.dim;
                let kv = heads.kv.div_ceil(tp) * heads.dim;
                vec![(q * (1 + usize::from(gate)) + 2 * kv, hidden), (hidden, q)]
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

    /// Its sliding window, if it has one.
    pub fn window(self) -> Option<usize> {
        match self {
            Self::Attention(attention) => attention.window,
            Self::Latent { .. } | Self::Linear(_) => None,
        }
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
}

/// The half of a layer that treats each token alone: `down(silu(gate(x)) * up(x))`, once or for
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
