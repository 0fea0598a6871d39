//! Where a model's weights come from, and the format that each is given.

use std::path::Path;
use std::str::FromStr;

use terrace_kvcache::Bytes;
use terrace_spec::{ModelSpec, Purpose, Scheme, TensorNames, WeightFormat};

use crate::checkpoint::Checkpoint;
use crate::layouts::{StoredModule, kv_scales};
use crate::modules::{Module, Modules, Role};
use crate::quantize::convert_projection;
use crate::vectors::Vector;
use crate::{BackendError, Format, Matrix, Projection, Result, dummy, unread};

/// Where a checkpoint that also sees images keeps its text model.
const TEXT_ROOT: &str = "model.language_model";

/// The format to give the layers' matrices at load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quant {
    /// BF16 throughout.
    Bf16,
    /// E4M3 with a scale for each row, and an INT8 head.
    Fp8,
    /// E2M1 with an E4M3 scale for each 16 weights, and an INT8 head.
    Nvfp4,
    /// E2M1 with a power of two for each 32 weights, and an INT8 head.
    Mxfp4,
}

impl Quant {
    /// The format of the layers' matrices.
    pub fn format(self) -> Format {
        match self {
            Self::Bf16 => Format::Bf16,
            Self::Fp8 => Format::Fp8,
            Self::Nvfp4 => Format::Nvfp4,
            Self::Mxfp4 => Format::Mxfp4,
        }
    }
}

impl FromStr for Quant {
    type Err = String;

    fn from_str(name: &str) -> std::result::Result<Self, String> {
        match name {
            "bf16" => Ok(Self::Bf16),
            "fp8" => Ok(Self::Fp8),
            "nvfp4" => Ok(Self::Nvfp4),
            "mxfp4" => Ok(Self::Mxfp4),
            _ => Err("expected bf16, fp8, nvfp4 or mxfp4".into()),
        }
    }
}

/// Where the weights come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LoadFormat {
    /// The safetensors files of the model.
    Auto,
    /// A seeded generator.
    Dummy,
}

impl FromStr for LoadFormat {
    type Err = String;

    fn from_str(name: &str) -> std::result::Result<Self, String> {
        match name {
            "auto" => Ok(Self::Auto),
            "dummy" => Ok(Self::Dummy),
            _ => Err("expected auto or dummy".into()),
        }
    }
}

/// A model's weights, ready to be loaded into a backend.
pub struct Weights {
    spec: ModelSpec,
    pub(crate) checkpoint: Option<Checkpoint>,
    quant: Option<Quant>,
}

impl Weights {
    /// Opens the model in `folder`. With no `quant`, weights keep the checkpoint's precision.
    pub fn open(folder: &Path, load_format: LoadFormat, quant: Option<Quant>) -> Result<Self> {
        let mut spec = ModelSpec::from_folder(folder, Purpose::Serve).map_err(BackendError::new)?;
        let checkpoint = (load_format == LoadFormat::Auto).then(|| Checkpoint::open(folder));
        let checkpoint = checkpoint.transpose()?;
        if let Some(checkpoint) = &checkpoint {
            if checkpoint.tensors().any(|tensor| tensor.name.starts_with(TEXT_ROOT)) {
                spec.tensor_root = TEXT_ROOT;
            }
            spec.tensors = names_in(checkpoint, &spec);
            unread::check(checkpoint, &spec)?;
            spec.tied_embeddings &= !has_own_head(checkpoint, Modules::of(&spec));
        }
        Self { spec, checkpoint, quant }.checked()
    }

    /// Seeded random weights, the same on every machine and backend. With no `quant`, they have the
    /// format that the spec declares.
    pub fn dummy(spec: ModelSpec, quant: Option<Quant>) -> Result<Self> {
        Self { spec, checkpoint: None, quant }.checked()
    }

    fn checked(self) -> Result<Self> {
        for role in [Role::Down, Role::Query] {
            self.check_fits(self.held(role, Format::Bf16))?;
        }
        Ok(self)
    }

    /// Checks that the layers' matrices can be given `format`.
    pub(crate) fn check_fits(&self, format: Format) -> Result<()> {
        let mut widths = self.spec.input_widths().into_iter();
        if let Some(width) = widths.find(|width| !width.is_multiple_of(format.column_unit())) {
            return Err(BackendError(format!(
                "{} needs layer widths that are multiples of {}; one is {width}",
                format.name().to_uppercase(),
                format.column_unit()
            )));
        }
        self.modules().in_layers().try_for_each(|module| module.check_splits(format))
    }

    /// The model that they are for.
    pub fn spec(&self) -> &ModelSpec {
        &self.spec
    }

    pub(crate) fn modules(&self) -> Modules<'_> {
        Modules::of(&self.spec)
    }

    /// A checkpoint may keep a tied table under the name of the head alone.
    pub(crate) fn embedding(&self) -> Module {
        let (embedding, head) = (self.modules().embedding(), self.modules().head());
        let is_there = |module| self.in_checkpoint(module).is_some_and(|it| it.codes().is_ok());
        match self.spec.tied_embeddings && !is_there(&embedding) && is_there(&head) {
            true => Module { name: head.name, ..embedding },
            false => embedding,
        }
    }

    /// `None` if the embedding serves as the head.
    pub(crate) fn head(&self) -> Option<Module> {
        (!self.spec.tied_embeddings).then(|| self.modules().head())
    }

    /// Every format that a matrix has, each once: first those of the layers, then those of the head,
    /// the embedding and the other matrices that keep theirs. Experts that differ in theirs are given to a backend in BF16.
    pub fn formats(&self) -> Result<Vec<Format>> {
        let mut formats = Vec::new();
        for module in self.all_modules() {
            let format = self.format_of(&module)?;
            if !formats.contains(&format) {
                formats.push(format);
            }
        }
        Ok(formats)
    }

    /// What the matrices take once they are loaded, without their scales.
    pub fn code_bytes(&self) -> Result<Bytes> {
        let bytes = |module: Module| Ok(self.format_of(&module)?.bytes(module.rows * module.cols));
        let add = |sum: u64, module| bytes(module).map(|bytes| sum.saturating_add(bytes as u64));
        self.all_modules().try_fold(0, add).map(Bytes)
    }

    fn all_modules(&self) -> impl Iterator<Item = Module> {
        let tables = self.head().into_iter().chain([self.embedding()]);
        self.modules().in_layers().chain(tables).chain(self.modules().kept())
    }

    fn format_of(&self, module: &Module) -> Result<Format> {
        let stored = self.in_checkpoint(module).map(|module| module.format()).transpose()?;
        Ok(self.held(module.role, stored.unwrap_or(Format::Bf16)))
    }

    /// The matrices of a projection, or a table, in the formats that backends hold them in.
    pub(crate) fn matrices(&self, modules: &[Module]) -> Result<Vec<Matrix<'_>>> {
        let stored: Result<_> = modules.iter().map(|module| self.stored(module)).collect();
        let held = convert_projection(stored?, |stored| self.held(modules[0].role, stored));
        self.release_pages();
        Ok(held)
    }

    /// All that a backend runs as one projection, with their matrices.
    pub(crate) fn of_projection(
        &self,
        layer: usize,
        projection: Projection,
    ) -> Result<(Vec<Module>, Vec<Matrix<'_>>)> {
        let mut modules = self.modules().of_projection(layer, projection);
        let mut matrices = self.matrices(&modules)?;
        // One grouped kernel runs all experts, and it reads one format.
        if projection.is_routed() && matrices.iter().any(|it| it.format() != matrices[0].format()) {
            matrices = matrices.iter().map(|matrix| matrix.convert(Format::Bf16)).collect();
        }
        let beside = self.modules().beside(layer, projection);
        matrices.extend(self.matrices(&beside)?);
        modules.extend(beside);
        Ok((modules, matrices))
    }

    /// A matrix as it is stored.
    pub(crate) fn stored(&self, module: &Module) -> Result<Matrix<'_>> {
        match self.in_checkpoint(module) {
            Some(stored) => stored.matrix(),
            None => Ok(dummy::matrix(&self.spec, module)),
        }
    }

    /// The checkpoint's scale for each key head and then each value head of a layer, or else 1.
    pub(crate) fn kv_scales(&self, layer: usize) -> Result<Vec<f32>> {
        let heads = self.spec.attention(layer).heads.kv;
        let stated = |checkpoint| kv_scales(checkpoint, self.modules(), layer, heads);
        self.checkpoint.as_ref().map_or(Ok(vec![1.0; 2 * heads]), stated)
    }

    /// A vector as it is stored, in one row.
    pub(crate) fn stored_vector(&self, vector: &Vector) -> Result<Matrix<'_>> {
        match &self.checkpoint {
            Some(checkpoint) => checkpoint.tensor(&vector.name)?.expect(&vector.dims)?.as_row(),
            None => Ok(dummy::vector(&self.spec, vector)),
        }
    }

    /// The values of a vector, to compute with.
    pub(crate) fn values(&self, vector: &Vector) -> Result<Vec<f32>> {
        let values = self.stored_vector(vector)?.values();
        Ok(if self.checkpoint.is_some() { vector.interpret(&self.spec, values) } else { values })
    }

    fn in_checkpoint<'m>(&self, module: &'m Module) -> Option<StoredModule<'_, 'm>> {
        self.checkpoint.as_ref().map(|checkpoint| StoredModule { checkpoint, module })
    }

    /// The format for a matrix that is stored as `stored`.
    fn held(&self, role: Role, stored: Format) -> Format {
        let declared = match self.spec.stored.attention {
            own if !role.is_in_mixer() || own == self.spec.stored.feed_forward => {
                self.spec.quantized
            }
            WeightFormat::Fp8 => Some(Scheme::Fp8),
            WeightFormat::Nvfp4 => Some(Scheme::Nvfp4),
            _ => None,
        };
        let declared = declared.filter(|_| self.checkpoint.is_none());
        match (self.quant, role) {
            // Backends look rows up only in formats without blocks.
            (None, Role::Embedding | Role::LayerEmbedding) if stored.has_blocks() => Format::Bf16,
            (None, _) if !role.is_quantized() => stored,
            (None, _) => declared.map_or(stored, |scheme| match scheme {
                Scheme::Fp8 => Format::Fp8,
                Scheme::Fp8Blocks => Format::Fp8Blocks,
                Scheme::Nvfp4 => Format::Nvfp4,
                Scheme::Mxfp4 => Format::Mxfp4,
            }),
            (Some(Quant::Bf16), _) => Format::Bf16,
            (_, Role::Small) => stored,
            // A lookup reads one row, so a table of its own costs no bandwidth and stays exact.
            (_, Role::LayerEmbedding) => Format::Bf16,
            (_, Role::Embedding) if !self.spec.tied_embeddings => Format::Bf16,
            // Logits go straight into the softmax, and E4M3's three mantissa bits show there.
            (_, Role::Embedding | Role::Head) => Format::Int8,
            // Rounding it to FP8 again would only add error.
            (Some(Quant::Fp8), _) if stored == Format::Fp8Blocks => stored,
            (Some(quant), _) => quant.format(),
        }
    }

    pub(crate) fn release_pages(&self) {
        self.checkpoint.iter().for_each(Checkpoint::release_pages);
    }
}

/// Of the family's ways to name its tensors, those from the one that the checkpoint's experts have.
fn names_in(checkpoint: &Checkpoint, spec: &ModelSpec) -> &'static [TensorNames] {
    let has_experts = |names: &TensorNames| {
        let down = names.experts.down.replace("{}", "0");
        // The layer that predicts a second token may have another layout.
        let mut all = checkpoint.tensors().map(|tensor| tensor.name);
        all.any(|name| name.starts_with(spec.tensor_root) && name.contains(&down))
    };
    &spec.tensors[spec.tensors.iter().position(has_experts).unwrap_or(0)..]
}

/// Like `transformers`, this takes a head that differs from the embedding over `tie_word_embeddings`.
fn has_own_head(checkpoint: &Checkpoint, modules: Modules) -> bool {
    let codes = |module: Module| {
        let codes = StoredModule { checkpoint, module: &module }.codes();
        codes.ok().map(|tensor| (tensor.dtype, tensor.bytes))
    };
    codes(modules.head()).zip(codes(modules.embedding())).is_some_and(|(head, table)| head != table)
}

/// The matrices that `modules` hold, given each module as one matrix.
pub(crate) fn split<'a>(modules: &[Module], whole: &'a [Matrix]) -> Vec<Matrix<'a>> {
    modules.iter().zip(whole).flat_map(|(module, matrix)| matrix.split(module.parts)).collect()
}
