//! The scales of an FP8 KV cache, which holds each key and value divided by that of its head.
//!
//! A scale follows from the weights alone, so a block's bytes never depend on other traffic. It is the
//! checkpoint's own, or 1, times the power of two that brings the largest value which the head can
//! produce into E4M3's range. So nothing saturates, and values round as the checkpoint intends.

use terrace_spec::Attention;

use crate::Matrix;
use crate::minifloat::E4M3_MAX;

/// The weights that a layer's keys and values come from.
pub(crate) struct KvSource<'a> {
    pub(crate) attention: &'a Attention,
    /// The weights of the RMS norm before the projections.
    pub(crate) input_norm: &'a [f32],
    /// The key and value projections.
    pub(crate) matrices: [&'a Matrix<'a>; 2],
    /// Of queries, keys and values side by side.
    pub(crate) bias: Option<&'a [f32]>,
    pub(crate) key_norm: Option<&'a [f32]>,
}

impl KvSource<'_> {
    /// The scale of each key head, and then of each value head, given those of the checkpoint.
    pub(crate) fn scales(&self, stated: &[f32]) -> Vec<f32> {
        let dim = self.attention.heads.dim;
        let (keys, values) = (self.row_bounds(0), self.row_bounds(1));
        let keys = keys.chunks(dim).map(|rows| match self.key_norm {
            // A normed head is at most `sqrt(dim)` long, and rotation keeps its length.
            Some(weights) => (dim as f32).sqrt() * largest(weights.iter().map(|w| w.abs())),
            None => largest(rows.iter().zip(&rows[dim / 2..]).map(|(x, y)| x.hypot(*y))),
        });
        let values = values.chunks(dim).map(|rows| match self.attention.value_norm {
            true => (dim as f32).sqrt(),
            false => largest(rows.iter().copied()),
        });
        keys.chain(values).zip(stated).map(|(bound, &stated)| fit(stated, bound)).collect()
    }

    /// The most that each output of a projection can be. A normed input is at most `sqrt(width)` long
    /// before the norm's weights.
    fn row_bounds(&self, part: usize) -> Vec<f32> {
        let (matrix, row) = (self.matrices[part], self.attention.row());
        let first = [row.keys, row.values][part];
        let mut weights = vec![0.0; matrix.cols()];
        let bound = |row| {
            matrix.read_row(row, &mut weights);
            let squares: f32 =
                weights.iter().zip(self.input_norm).map(|(w, n)| (w * n).powi(2)).sum();
            (squares * weights.len() as f32).sqrt()
                + self.bias.map_or(0.0, |b| b[first + row].abs())
        };
        (0..matrix.rows()).map(bound).collect()
    }
}

fn largest(values: impl Iterator<Item = f32>) -> f32 {
    values.fold(0.0, f32::max)
}

/// Usual values lie some 50 times under the bound. With a bound under 1 they would be subnormal.
fn fit(stated: f32, bound: f32) -> f32 {
    let scaled = bound / stated;
    if (1.0..=E4M3_MAX).contains(&scaled) || !scaled.is_normal() {
        return stated;
    }
    stated * (scaled / E4M3_MAX).log2().ceil().exp2()
}

#[cfg(test)]
mod tests {
    use super::fit;

    #[test]
    fn a_scale_moves_only_by_powers_of_two_and_only_when_it_must() {
        assert_eq!(
            [fit(1.0, 1.0), fit(1.0, 448.0), fit(0.03, 10.0), fit(1.0, 0.0)],
            [1.0, 1.0, 0.03, 1.0]
        );
        assert_eq!([fit(1.0, 449.0), fit(1.0, 5000.0), fit(0.03, 100.0)], [2.0, 16.0, 0.24]);
        assert_eq!(fit(1.0, 0.4), 1.0 / 1024.0);
    }
}
