//! Where a model's weights come from, and the format that each is given.

use std::path::Path;
use std::str::FromStr;

use terrace_shape::Shape;

use crate::checkpoint::Checkpoint;
use crate::{BackendError, Format, Matrix, NVFP4_BLOCK, Result, dummy};

/// The format to give the layers' matrices at load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quant {
    /// BF16 throughout.
    Bf16,
    /// E4M3 with a scale for each row, and an INT8 head.
    Fp8,
    /// E2M1 with an E4M3 scale for each 16 weights, and an INT8 head.
    Nvfp4,
}

impl FromStr for Quant {
    type Err = String;

    fn from_str(name: &str) -> std::result::Result<Self, String> {
        match name {
            "bf16" => Ok(Self::Bf16),
            "fp8" => Ok(Self::Fp8),
            "nvfp4" => Ok(Self::Nvfp4),
            _ => Err("expected bf16, fp8 or nvfp4".into()),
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

/// What a tensor does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Embedding,
    Head,
    Norm,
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
            Self::Norm => (1, shape.hidden),
            Self::Query => (shape.q_width(), shape.hidden),
            Self::Key | Self::Value => (shape.kv_width(), shape.hidden),
            Self::Output => (shape.hidden, shape.q_width()),
            Self::Gate | Self::Up => (shape.intermediate, shape.hidden),
            Self::Down => (shape.hidden, shape.intermediate),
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
        let mut weights = Self::dummy(shape, quant)?;
        if load_format == LoadFormat::Auto {
            weights.checkpoint = Some(Checkpoint::open(folder)?);
        }
        Ok(weights)
    }

    /// Seeded random weights, the same on every machine and backend.
    pub fn dummy(shape: Shape, quant: Option<Quant>) -> Result<Self> {
        let widths = [shape.hidden, shape.q_width(), shape.intermediate];
        match widths.into_iter().find(|width| width % NVFP4_BLOCK != 0) {
            Some(width) if quant == Some(Quant::Nvfp4) => Err(BackendError(format!(
                "NVFP4 needs layer widths that are multiples of {NVFP4_BLOCK}; one is {width}"
            ))),
            _ => Ok(Self { shape, checkpoint: None, quant }),
        }
    }

    /// The model's shape.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// The format of the layers' matrices.
    pub fn format(&self) -> Result<Format> {
        Ok(match (self.format_for(Role::Query), &self.checkpoint) {
            (Some(format), _) => format,
            (None, None) => Format::Bf16,
            (None, Some(_)) => {
                self.stored("model.layers.0.self_attn.q_proj", Role::Query)?.format()
            }
        })
    }

    /// The formats of the layers' matrices and of the head, each once.
    pub fn formats(&self) -> Result<Vec<Format>> {
        let mut formats = vec![self.format()?];
        formats.extend(self.format_for(Role::Head).filter(|head| *head != formats[0]));
        Ok(formats)
    }

    /// A tensor as it is stored. `module` is its name without `.weight`.
    pub(crate) fn stored(&self, module: &str, role: Role) -> Result<Matrix<'_>> {
        let name = format!("{module}.weight");
        let (rows, cols) = role.dims(&self.shape);
        match &self.checkpoint {
            None => Ok(dummy::tensor(&self.shape, &name, role)),
            Some(checkpoint) if role == Role::Norm => checkpoint.tensor(&name, &[cols]),
            Some(checkpoint) => checkpoint.tensor(&name, &[rows, cols]),
        }
    }

    /// The format that a tensor is converted to, if any.
    pub(crate) fn format_for(&self, role: Role) -> Option<Format> {
        Some(match (self.quant?, role) {
            (_, Role::Norm) => return None,
            (Quant::Bf16, _) => Format::Bf16,
            // A lookup reads one row, so a table of its own costs no bandwidth and stays exact.
            (_, Role::Embedding) if !self.shape.tied_embeddings => Format::Bf16,
            // Logits go straight into the softmax, and E4M3's three mantissa bits show there.
            (_, Role::Embedding | Role::Head) => Format::Int8,
            (Quant::Fp8, _) => Format::Fp8,
            (Quant::Nvfp4, _) => Format::Nvfp4,
        })
    }

    pub(crate) fn release_pages(&self) {
        self.checkpoint.iter().for_each(Checkpoint::release_pages);
    }
}
