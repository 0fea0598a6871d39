//! The tensors of a model: what each does, its name and its size.

use terrace_spec::{MlpNames, ModelSpec, TensorNames};

use crate::{BackendError, FP8_BLOCK, Format, Result};

/// What a matrix does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Embedding,
    Head,
    Router,
    Query,
    Key,
    Value,
    Output,
    GateOrUp,
    Down,
}

impl Role {
    /// Whether it is one of the layers' matrices, which `--quant` gives its format.
    pub(crate) fn is_quantized(self) -> bool {
        !matches!(self, Self::Embedding | Self::Head | Self::Router)
    }
}

/// A weight tensor of a checkpoint, taken as one matrix.
#[derive(Clone, Debug)]
pub(crate) struct Module {
    /// Its name without `.weight`.
    pub(crate) name: String,
    pub(crate) role: Role,
    pub(crate) rows: usize,
    pub(crate) cols: usize,
    /// The number of experts, if the tensor stacks them in a first dimension.
    pub(crate) stacked: Option<usize>,
    /// The matrices of equal height that it holds, one below the other.
    pub(crate) parts: usize,
    /// Whether its name is that of its tensor too, unless it is quantized.
    pub(crate) bare: bool,
}

impl Module {
    fn new(name: String, role: Role, rows: usize, cols: usize) -> Self {
        Self { name, role, rows, cols, stacked: None, parts: 1, bare: false }
    }

    /// Checks that no block of scales lies in two of its parts.
    pub(crate) fn check_splits(&self, format: Format) -> Result<()> {
        let rows = self.rows / self.parts;
        match format == Format::Fp8Blocks && self.parts > 1 && !rows.is_multiple_of(FP8_BLOCK) {
            true => Err(BackendError(format!(
                "`{}` holds matrices of {rows} rows, which FP8 blocks of {FP8_BLOCK} do not divide",
                self.name
            ))),
            false => Ok(()),
        }
    }

    /// The dimensions of a tensor of this module that has `rows` and `cols` when taken as a matrix.
    pub(crate) fn dims(&self, rows: usize, cols: usize) -> Vec<usize> {
        self.stacked.map_or(vec![rows, cols], |experts| vec![experts, rows / experts, cols])
    }
}

/// The matrices of a layer that run as one linear operation, and so share a format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Projection {
    /// Queries, keys and values.
    Qkv,
    /// The output of attention.
    Output,
    /// The gate and up projections of a dense MLP, or of the shared experts.
    GateUp,
    /// Their down projection.
    Down,
    /// The gate and then the up projection of each routed expert in turn.
    ExpertsGateUp,
    /// The down projection of each.
    ExpertsDown,
}

impl Projection {
    pub(crate) fn is_routed(self) -> bool {
        matches!(self, Self::ExpertsGateUp | Self::ExpertsDown)
    }
}

/// Lists the tensors of a model that can be served.
#[derive(Clone, Copy)]
pub(crate) struct Modules<'a> {
    spec: &'a ModelSpec,
    pub(crate) names: &'static TensorNames,
}

impl<'a> Modules<'a> {
    pub(crate) fn of(spec: &'a ModelSpec) -> Self {
        Self {
            spec,
            names: spec.tensors.first().expect("a family that is served names its tensors"),
        }
    }

    pub(crate) fn embedding(self) -> Module {
        Module::new(self.names.embedding.into(), Role::Embedding, self.spec.vocab, self.spec.hidden)
    }

    pub(crate) fn head(self) -> Module {
        Module { name: self.names.head.into(), role: Role::Head, ..self.embedding() }
    }

    pub(crate) fn router(self, layer: usize) -> Option<Module> {
        let (name, moe) =
            (self.names.in_layer(layer, self.names.router), self.spec.layers[layer].mlp.moe());
        moe.map(|moe| Module::new(name, Role::Router, moe.experts, self.spec.hidden))
    }

    pub(crate) fn routers(self) -> impl Iterator<Item = Module> {
        (0..self.spec.layers.len()).filter_map(move |layer| self.router(layer))
    }

    /// The projections that a layer has.
    pub(crate) fn projections_of(self, layer: usize) -> Vec<Projection> {
        let (mlp, mut all) =
            (self.spec.layers[layer].mlp, vec![Projection::Qkv, Projection::Output]);
        if mlp.dense_width() > 0 {
            all.extend([Projection::GateUp, Projection::Down]);
        }
        if mlp.moe().is_some() {
            all.extend([Projection::ExpertsGateUp, Projection::ExpertsDown]);
        }
        all
    }

    /// Every projection of every layer.
    pub(crate) fn projections(self) -> Vec<(usize, Projection)> {
        let of = |layer| self.projections_of(layer).into_iter().map(move |it| (layer, it));
        (0..self.spec.layers.len()).flat_map(of).collect()
    }

    /// The layers' matrices.
    pub(crate) fn in_layers(self) -> impl Iterator<Item = Module> {
        self.projections().into_iter().flat_map(move |(layer, it)| self.of_projection(layer, it))
    }

    pub(crate) fn of_projection(self, layer: usize, projection: Projection) -> Vec<Module> {
        let (names, hidden, mlp) = (self.names, self.spec.hidden, self.spec.layers[layer].mlp);
        let heads = self.spec.attention(layer).heads;
        let module =
            |name, role, rows, cols| Module::new(names.in_layer(layer, name), role, rows, cols);
        let of_mlp = |MlpNames { gate_up, down }, width: usize| match projection {
            Projection::Down | Projection::ExpertsDown => {
                vec![module(down, Role::Down, hidden, width)]
            }
            _ => {
                let parts = 2 / gate_up.len();
                let half =
                    |name| Module { parts, ..module(name, Role::GateOrUp, parts * width, hidden) };
                gate_up.iter().copied().map(half).collect()
            }
        };
        match projection {
            Projection::Qkv => vec![
                module(names.qkv[0], Role::Query, heads.q_width(), hidden),
                module(names.qkv[1], Role::Key, heads.kv_width(), hidden),
                module(names.qkv[2], Role::Value, heads.kv_width(), hidden),
            ],
            Projection::Output => vec![module(names.output, Role::Output, hidden, heads.q_width())],
            Projection::GateUp | Projection::Down => of_mlp(names.mlp, mlp.dense_width()),
            Projection::ExpertsGateUp | Projection::ExpertsDown => {
                let moe = mlp.moe().expect("the layer has experts");
                for_each_expert(
                    of_mlp(names.experts, moe.intermediate),
                    moe.experts,
                    names.bare_experts,
                )
            }
        }
    }

    pub(crate) fn final_norm(self) -> String {
        format!("{}.weight", self.names.final_norm)
    }

    /// The norms before a layer's attention and before its MLP.
    pub(crate) fn layer_norms(self, layer: usize) -> [String; 2] {
        [self.names.attention_norm, self.names.mlp_norm].map(|name| self.weight(layer, name))
    }

    /// The norms of a layer's query heads and key heads, if it has them.
    pub(crate) fn qk_norms(self, layer: usize) -> Option<[String; 2]> {
        let has_them = self.spec.attention(layer).qk_norm;
        has_them.then(|| self.names.qk_norms.map(|name| self.weight(layer, name)))
    }

    /// The bias of each matrix of a projection with its length, if they have any.
    pub(crate) fn biases(self, layer: usize, projection: Projection) -> Vec<(String, usize)> {
        let has_bias = match projection {
            Projection::Qkv => self.spec.attention(layer).qkv_bias,
            Projection::Output => self.spec.attention(layer).output_bias,
            _ => self.spec.layers[layer].mlp.has_bias(),
        };
        let modules = has_bias.then(|| self.of_projection(layer, projection)).into_iter().flatten();
        modules.map(|module| (format!("{}.bias", module.name), module.rows)).collect()
    }

    /// Every norm and bias, with its length.
    pub(crate) fn vectors(self) -> Vec<(String, usize)> {
        let (hidden, head_dim) = (self.spec.hidden, self.spec.heads().dim);
        let mut vectors = vec![(self.final_norm(), hidden)];
        for layer in 0..self.spec.layers.len() {
            vectors.extend(self.layer_norms(layer).map(|name| (name, hidden)));
            vectors.extend(self.qk_norms(layer).into_iter().flatten().map(|name| (name, head_dim)));
            vectors.extend(
                self.projections_of(layer).into_iter().flat_map(|it| self.biases(layer, it)),
            );
        }
        vectors
    }

    fn weight(self, layer: usize, module: &str) -> String {
        self.names.in_layer(layer, module) + ".weight"
    }
}

/// The modules of all experts, given those of one.
fn for_each_expert(of_one: Vec<Module>, experts: usize, bare: bool) -> Vec<Module> {
    if !of_one[0].name.contains("{}") {
        let stack = |one: Module| Module {
            rows: experts * one.rows,
            parts: experts * one.parts,
            stacked: Some(experts),
            bare,
            ..one
        };
        return of_one.into_iter().map(stack).collect();
    }
    let numbered = |expert: usize| {
        let name = move |one: &Module| one.name.replace("{}", &expert.to_string());
        of_one.iter().map(move |one| Module { name: name(one), ..one.clone() })
    };
    (0..experts).flat_map(numbered).collect()
}
