//! How activations are rounded for the matrix unit.

use terrace_model::Format;

/// How inputs become BF16 values, which depends on how fine the weights are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Rounding {
    /// For BF16: the nearest value and the rest, which together keep 16 bits.
    Split,
    /// For FP8 and bytes: the nearest value.
    Nearest,
    /// For FP4: whole numbers up to 254, times a power of two for each block of 16. A step has one
    /// block in its even inputs and the next in its odd ones. Each sums exactly, as integers do.
    Whole,
}

impl Rounding {
    pub(super) fn of(format: Format) -> Self {
        match format {
            Format::Bf16 => Self::Split,
            Format::Nvfp4 | Format::Mxfp4 => Self::Whole,
            _ => Self::Nearest,
        }
    }

    /// The values that an input becomes.
    pub(super) const fn parts(self) -> usize {
        if matches!(self, Self::Split) { 2 } else { 1 }
    }

    /// Whether a matmul with this many rows is faster without the matrix unit.
    pub(super) fn is_few(self, rows: usize) -> bool {
        match self {
            Self::Split => false,
            Self::Nearest => rows == 1,
            Self::Whole => rows <= 4,
        }
    }
}
