//! One thread's share of a matmul on the matrix unit.

use std::ops::Range;

use super::activations::Prepared;
use crate::linear::Packed;
use crate::linear::packed::TASK_PANELS;
use crate::simd::Amx;

/// Some rows of the inputs against some panels.
pub(crate) struct Task<'a> {
    pub(crate) amx: Amx,
    pub(crate) activations: &'a Prepared,
    /// The first is a multiple of [`AMX_ROWS`](crate::simd::AMX_ROWS).
    pub(crate) rows: Range<usize>,
    pub(crate) part: &'a Packed,
    pub(crate) panels: Range<usize>,
}

impl Task<'_> {
    /// A task with fewer panels has its last one again.
    #[inline(always)]
    pub(super) fn panel_bytes(&self) -> [&[u8]; TASK_PANELS] {
        std::array::from_fn(|p| self.part.panel((self.panels.start + p).min(self.panels.end - 1)))
    }
}
