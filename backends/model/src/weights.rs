//! Where a model's weights come from, and the format that each is given.

use std::path::Path;
use std::str::FromStr;

use terrace_shape::{Scheme, Shape};

use crate::checkpoint::Checkpoint;
use crate::layouts::Module;
use crate::quantize::convert_product;
use crate::roles::{EMBEDDING, HEAD, Role, products};
use crate::{BackendError, Format, Matrix, Result, dummy};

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
    shape: Shape,
    checkpoint: Option<Checkpoint>,
    quant: Option<Quant>,
}

impl Weights {
    /// Opens the model in `folder`. With no `quant`, weights keep the checkpoint's precision.
    pub fn open(folder: &Path, load_format: LoadFormat, quant: Option<Quant>) -> Result<Self> {
        let shape = Shape::from_folder(folder).map_err(BackendError::new)?;
        let checkpoint = (load_format == LoadFormat::Auto).then(|| Checkpoint::open(folder));
        Self { shape, checkpoint: checkpoint.transpose()?, quant }.checked()
    }

    /// Seeded random weights, the same on every machine and backend. With no `quant`, they have the
    /// format that the shape declares.
    pub fn dummy(shape: Shape, quant: Option<Quant>) -> Result<Self> {
        Self { shape, checkpoint: None, quant }.checked()
    }

    fn checked(self) -> Result<Self> {
        let format = self.held(Role::Query, Format::Bf16);
        self.check_fits(format)?;
        Ok(self)
    }

    /// Checks that the layers' matrices can be given `format`.
    pub(crate) fn check_fits(&self, format: Format) -> Result<()> {
        let widths = [self.shape.hidden, self.shape.q_width(), self.shape.intermediate];
        match widths.into_iter().find(|width| !width.is_multiple_of(format.column_unit())) {
            Some(width) => Err(BackendError(format!(
                "{} needs layer widths that are multiples of {}; one is {width}",
                format.name().to_uppercase(),
                format.column_unit()
            ))),
            None => Ok(()),
        }
    }

    /// The model's shape.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// Every format that a backend will be given a matrix in, each once: first those of the layers,
    /// then those of the head and the embedding.
    pub fn formats(&self) -> Result<Vec<Format>> {
        let layers = products(&self.shape).flat_map(|(layer, product)| product.modules(layer));
        let head = (!self.shape.tied_embeddings).then(|| (HEAD.to_owned(), Role::Head));
        let mut formats = Vec::new();
        for (name, role) in layers.chain(head).chain([(EMBEDDING.to_owned(), Role::Embedding)]) {
            let stored = self.module(&name, role).map(|module| module.format()).transpose()?;
            let format = self.held(role, stored.unwrap_or(Format::Bf16));
            if !formats.contains(&format) {
                formats.push(format);
            }
        }
        Ok(formats)
    }

    /// The matrices of a product, or a table, in the formats that backends hold them in.
    pub(crate) fn matrices(&self, modules: &[(String, Role)]) -> Result<Vec<Matrix<'_>>> {
        let stored: Result<_> =
            modules.iter().map(|(name, role)| self.stored(name, *role)).collect();
        let held = convert_product(stored?, |stored| self.held(modules[0].1, stored));
        self.release_pages();
        Ok(held)
    }

    /// A matrix as it is stored. `name` is without `.weight`.
    pub(crate) fn stored(&self, name: &str, role: Role) -> Result<Matrix<'_>> {
        match self.module(name, role) {
            Some(module) => module.matrix(),
            None => Ok(dummy::matrix(&self.shape, &format!("{name}.weight"), role)),
        }
    }

    /// The weights of a norm, or a bias, as one row.
    pub(crate) fn vector(&self, name: &str, len: usize) -> Result<Matrix<'_>> {
        match &self.checkpoint {
            Some(checkpoint) => checkpoint.tensor(name)?.expect(&[len])?.as_row(),
            None => Ok(dummy::vector(name, len)),
        }
    }

    fn module<'n>(&self, name: &'n str, role: Role) -> Option<Module<'_, 'n>> {
        let (rows, cols) = role.dims(&self.shape);
        self.checkpoint.as_ref().map(|checkpoint| Module { checkpoint, name, rows, cols })
    }

    /// The format for a matrix that is stored as `stored`.
    fn held(&self, role: Role, stored: Format) -> Format {
        let declared = self.shape.quantized.filter(|_| self.checkpoint.is_none());
        match (self.quant, role) {
            // Backends look rows up only in formats without blocks.
            (None, Role::Embedding) if stored.has_blocks() => Format::Bf16,
            (None, Role::Embedding | Role::Head) => stored,
            (None, _) => declared.map_or(stored, |scheme| match scheme {
                Scheme::Fp8 => Format::Fp8,
                Scheme::Fp8Blocks => Format::Fp8Blocks,
                Scheme::Nvfp4 => Format::Nvfp4,
                Scheme::Mxfp4 => Format::Mxfp4,
            }),
            (Some(Quant::Bf16), _) => Format::Bf16,
            // A lookup reads one row, so a table of its own costs no bandwidth and stays exact.
            (_, Role::Embedding) if !self.shape.tied_embeddings => Format::Bf16,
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
