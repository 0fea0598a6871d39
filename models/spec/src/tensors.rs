//! What a family's checkpoints call their tensors.

/// The modules of an MLP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MlpNames {
    /// The gate and up projections, or one module that holds all gates and then all ups.
    pub gate_up: &'static [&'static str],
    /// The down projection.
    pub down: &'static str,
}

/// Names of modules, without `.weight`. All but the head follow the model's
/// [root](crate::ModelSpec::tensor_root), and those of a layer then `{layers}.{index}`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it")]
pub struct TensorNames {
    pub embedding: &'static str,
    pub head: &'static str,
    pub final_norm: &'static str,
    pub layers: &'static str,
    pub attention_norm: &'static str,
    /// The module around the projections of attention.
    pub attention: &'static str,
    pub qkv: [&'static str; 3],
    pub qk_norms: [&'static str; 2],
    pub output: &'static str,
    pub mlp_norm: &'static str,
    /// The dense MLP, or the shared experts.
    pub mlp: MlpNames,
    pub router: &'static str,
    /// `{}` stands for an expert's index. Without it, one tensor stacks all experts.
    pub experts: MlpNames,
    /// Whether the experts' tensors have the name of their module alone, with no `.weight`.
    pub bare_experts: bool,
    /// Whether the experts' gates and ups alternate, and their matrices are transposed unless they are
    /// quantized.
    pub interleaved_experts: bool,
}

impl TensorNames {
    /// The names of Llama, with those that `transformers` gives experts by default.
    pub(crate) const LLAMA: Self = Self {
        embedding: "embed_tokens",
        head: "lm_head",
        final_norm: "norm",
        layers: "layers",
        attention_norm: "input_layernorm",
        attention: "self_attn",
        qkv: ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        qk_norms: ["self_attn.q_norm", "self_attn.k_norm"],
        output: "self_attn.o_proj",
        mlp_norm: "post_attention_layernorm",
        mlp: MlpNames { gate_up: &["mlp.gate_proj", "mlp.up_proj"], down: "mlp.down_proj" },
        router: "mlp.gate",
        experts: MlpNames {
            gate_up: &["mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj"],
            down: "mlp.experts.{}.down_proj",
        },
        bare_experts: false,
        interleaved_experts: false,
    };

    /// The same with experts as `transformers` holds them in memory, and saves them on request.
    pub(crate) const FUSED_EXPERTS: Self = Self {
        experts: MlpNames { gate_up: &["mlp.experts.gate_up_proj"], down: "mlp.experts.down_proj" },
        bare_experts: true,
        ..Self::LLAMA
    };
}
