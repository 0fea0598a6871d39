//! The rows that a matmul multiplies, in the form that each weight format needs.

use super::amx;
use crate::simd::ByteBlock;

/// The rows that one task multiplies.
pub(super) struct Activations<'a> {
    pub(super) rows: usize,
    pub(super) floats: &'a [f32],
    /// By block, then by row. Empty unless a matrix is FP4.
    pub(super) rounded: &'a [ByteBlock],
    /// As `floats`, or empty. Only a matmul whose rows fit in one task has them.
    pub(super) lifted: &'a [f32],
    /// All rows for the matrix unit, and the first of this task.
    #[cfg(target_arch = "x86_64")]
    pub(super) prepared: (&'a amx::Prepared, usize),
}
