//! Products on a machine with Intel's matrix unit, for all weights that BF16 holds exactly.
//!
//! The unit multiplies BF16 values, [`STEP`] inputs at a time. It sums the even and the odd inputs
//! of a step apart in `f32`, adds the two, and adds that to the output. It is slow for a few rows,
//! so those go to vector instructions that sum in the same order, and get the same bits.

mod inputs;
mod tiles;
mod vectors;
mod weights;

use std::ops::Range;

use terrace_model::Format;

pub(super) use self::inputs::Prepared;
use self::weights::{Bf16, Fp4, Fp8, Int8};
use super::amx_layout::STEP;
use super::packed::{MXFP4_BYTES, NVFP4_BYTES};
use super::{Packed, TASK_PANELS};
use crate::simd::{Amx, Line};

/// How inputs become BF16 values, which depends on how fine the weights are.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Rounding {
    /// For BF16: the nearest value and the rest, which together keep 16 bits.
    Split,
    /// For FP8 and bytes: the nearest value.
    Nearest,
    /// For FP4: whole numbers up to 254, times a power of two for each block of 16. A step has one
    /// block in its even inputs and the next in its odd ones. Each sums exactly, as integers do.
    Whole,
}

impl Rounding {
    fn of(format: Format) -> Self {
        match format {
            Format::Bf16 => Self::Split,
            Format::Nvfp4 | Format::Mxfp4 => Self::Whole,
            _ => Self::Nearest,
        }
    }

    /// The values that an input becomes.
    const fn parts(self) -> usize {
        if matches!(self, Self::Split) { 2 } else { 1 }
    }

    /// Whether a product with this many rows is faster without the matrix unit.
    fn is_few(self, rows: usize) -> bool {
        match self {
            Self::Split => false,
            Self::Nearest => rows == 1,
            Self::Whole => rows <= 4,
        }
    }
}

/// Some rows of the inputs against some panels.
pub(super) struct Task<'a> {
    pub(super) amx: Amx,
    pub(super) inputs: &'a Prepared,
    /// The first is a multiple of [`AMX_ROWS`](crate::simd::AMX_ROWS).
    pub(super) rows: Range<usize>,
    pub(super) part: &'a Packed,
    pub(super) panels: Range<usize>,
}

impl Task<'_> {
    /// Adds the products of some columns to `sums`, which lie by panel and then by row.
    pub(super) fn add_columns(&self, columns: Range<usize>, sums: &mut [Line]) {
        let steps = columns.start / STEP..columns.end / STEP;
        let format = self.part.format;
        let add = match (format, Rounding::of(format).is_few(self.inputs.rows)) {
            (Format::Bf16, _) => tiles::add::<Bf16>,
            (Format::Nvfp4, false) => tiles::add::<Fp4<NVFP4_BYTES>>,
            (Format::Nvfp4, true) => vectors::add_fp4::<NVFP4_BYTES>,
            (Format::Mxfp4, false) => tiles::add::<Fp4<MXFP4_BYTES>>,
            (Format::Mxfp4, true) => vectors::add_fp4::<MXFP4_BYTES>,
            (Format::Int8, false) => tiles::add::<Int8>,
            (Format::Int8, true) => vectors::add_bytes::<Int8>,
            (_, false) => tiles::add::<Fp8>,
            (_, true) => vectors::add_bytes::<Fp8>,
        };
        add(self, steps, sums);
    }

    /// A task with fewer panels has its last one again.
    #[inline(always)]
    fn panel_bytes(&self) -> [&[u8]; TASK_PANELS] {
        std::array::from_fn(|p| self.part.panel((self.panels.start + p).min(self.panels.end - 1)))
    }
}
