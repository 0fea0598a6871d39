//! The layers of a model, as far as they decide its time and memory.
//!
//! [`Shape`](crate::Shape) is what the engine can compute; this is the wider set that it can time.

use std::fmt;

/// How a matrix is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum WeightFormat {
    /// 16 bits.
    Bf16,
    /// 8 bits.
    Fp8,
    /// 4 bits and an 8-bit scale for each 16.
    Nvfp4,
    /// 4 bits and an 8-bit scale for each 32.
    Mxfp4,
    /// 4 bits and a 16-bit scale for each 32.
    Int4,
}

impl WeightFormat {
    /// The bytes of one weight, with its share of the scales.
    pub fn bytes(self) -> f64 {
        match self {
            Self::Bf16 => 2.0,
            Self::Fp8 => 1.0,
            Self::Nvfp4 | Self::Int4 => 0.5625,
            Self::Mxfp4 => 0.53125,
        }
    }

    /// Its name, as `--quant` spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Bf16 => "bf16",
            Self::Fp8 => "fp8",
            Self::Nvfp4 => "nvfp4",
            Self::Mxfp4 => "mxfp4",
            Self::Int4 => "int4",
        }
    }

    /// The format with this [`name`](Self::name).
    pub fn named(name: &str) -> Option<Self> {
        let all = [Self::Bf16, Self::Fp8, Self::Nvfp4, Self::Mxfp4, Self::Int4];
        all.into_iter().find(|format| format.name() == name)
    }
}

/// The formats of a model's matrices. Embeddings, the head and routers always have 16 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Formats {
    /// The projections around attention.
    pub attention: WeightFormat,
    /// Feed-forward blocks and experts.
    pub feed_forward: WeightFormat,
}

impl Formats {
    /// One format throughout.
    pub fn all(format: WeightFormat) -> Self {
        Self { attention: format, feed_forward: format }
    }
}

impl fmt::Display for Formats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.feed_forward.name())?;
        if self.attention != self.feed_forward {
            write!(f, " with {} attention", self.attention.name())?;
        }
        Ok(())
    }
}

/// The half of a layer that looks at other tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mixer {
    /// Softmax attention whose query heads share key and value heads.
    Grouped {
        /// Query heads.
        heads: usize,
        /// Key and value heads.
        kv_heads: usize,
        /// Width of a head.
        head_dim: usize,
        /// How many tokens it sees, if not all.
        window: Option<usize>,
        /// Whether a projection as wide as the queries gates its output.
        gated: bool,
    },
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
    Linear {
        /// Query and key heads.
        key_heads: usize,
        /// Value heads; each has a state of `key_dim` by `value_dim`.
        value_heads: usize,
        /// Width of a key.
        key_dim: usize,
        /// Width of a value.
        value_dim: usize,
    },
}

impl Mixer {
    /// The outputs and inputs of each of its matrices on one of `tp` devices.
    pub fn matrices(self, hidden: usize, tp: usize) -> Vec<(usize, usize)> {
        match self {
            Self::Grouped { heads, kv_heads, head_dim, gated, .. } => {
                let q = heads / tp * head_dim;
                let kv = kv_heads.div_ceil(tp) * head_dim;
                vec![(q * (1 + usize::from(gated)) + 2 * kv, hidden), (hidden, q)]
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
            Self::Linear { key_heads, value_heads, key_dim, value_dim } => {
                let (keys, heads) = (key_heads.div_ceil(tp) * key_dim, value_heads / tp);
                vec![(2 * (keys + heads * value_dim + heads), hidden), (hidden, heads * value_dim)]
            }
        }
    }

    /// The heads that tensor parallelism divides.
    pub fn heads(self) -> usize {
        match self {
            Self::Grouped { heads, .. } | Self::Latent { heads, .. } => heads,
            Self::Linear { value_heads, .. } => value_heads,
        }
    }
}

/// The half of a layer that treats each token alone. Each block has three matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FeedForward {
    /// One block.
    Dense {
        /// Its inner width.
        inner: usize,
    },
    /// A mixture of experts.
    Experts {
        /// Routed experts.
        experts: usize,
        /// Those that a token goes to.
        active: usize,
        /// The inner width of one.
        inner: usize,
        /// The inner width of the experts that every token goes to, together.
        shared_inner: usize,
    },
}

/// A decoder-only model.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Architecture {
    /// Width of the residual stream.
    pub hidden: usize,
    /// Tokens in the vocabulary.
    pub vocab: usize,
    /// The longest sequence that the model was made for.
    pub max_context: usize,
    /// Whether the output head is the embedding table.
    pub tied_embeddings: bool,
    /// Each kind of mixer, and how many layers have it.
    pub mixers: Vec<(Mixer, usize)>,
    /// Each kind of feed-forward block, and how many layers have it.
    pub feed_forwards: Vec<(FeedForward, usize)>,
    /// How the checkpoint stores its matrices.
    pub stored: Formats,
}

impl Architecture {
    /// The number of layers.
    pub fn layers(&self) -> usize {
        self.mixers.iter().map(|(_, layers)| layers).sum()
    }

    /// The number of routed experts in a layer, unless the model is dense.
    pub fn experts(&self) -> Option<usize> {
        self.feed_forwards.iter().find_map(|(block, _)| match *block {
            FeedForward::Experts { experts, .. } => Some(experts),
            FeedForward::Dense { .. } => None,
        })
    }

    /// Names the models that run on the same kernels: `gqa`, `mla`, `sliding` or `hybrid`, and then
    /// `-dense` or `-moe`.
    pub fn family(&self) -> String {
        let special = self.mixers.iter().find_map(|(mixer, _)| match mixer {
            Mixer::Grouped { window: None, .. } => None,
            Mixer::Grouped { .. } => Some("sliding"),
            Mixer::Latent { .. } => Some("mla"),
            Mixer::Linear { .. } => Some("hybrid"),
        });
        format!("{}-{}", special.unwrap_or("gqa"), self.experts().map_or("dense", |_| "moe"))
    }

    /// The formats under `--quant`. As in published checkpoints, a mixture of experts gets four
    /// bits only in its feed-forward blocks, and its attention stays as it is stored.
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
        self.count(|experts, _| experts, if self.tied_embeddings { 1 } else { 2 })
    }

    /// The weights that one token is multiplied with, the head included.
    pub fn active_parameters(&self) -> f64 {
        self.count(|_, active| active, 1)
    }

    fn count(&self, counted: impl Fn(usize, usize) -> usize, tables: usize) -> f64 {
        let mixers = self.mixers.iter().map(|&(mixer, layers)| {
            let matrices = mixer.matrices(self.hidden, 1).into_iter();
            layers as f64 * matrices.map(|(n, k)| n as f64 * k as f64).sum::<f64>()
        });
        let blocks = self.feed_forwards.iter().map(|&(block, layers)| {
            let rows = match block {
                FeedForward::Dense { inner } => 3 * inner,
                FeedForward::Experts { experts, active, inner, shared_inner } => {
                    3 * (counted(experts, active) * inner + shared_inner) + experts
                }
            };
            layers as f64 * rows as f64 * self.hidden as f64
        });
        mixers.chain(blocks).sum::<f64>() + (tables * self.vocab * self.hidden) as f64
    }
}
