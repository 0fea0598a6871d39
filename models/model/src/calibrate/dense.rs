//! The dense linear algebra that calibration needs.

use gemm::Parallelism;
use rayon::prelude::*;

/// Columns that are factored between two matmuls.
const PANEL: usize = 64;

/// Part of a matrix of `f32`.
#[derive(Clone, Copy)]
pub(super) struct View<'a> {
    values: &'a [f32],
    dims: [usize; 2],
    strides: [usize; 2],
}

impl<'a> View<'a> {
    /// `dims` rows and columns from the start of `values`, whose rows are `stride` apart.
    pub(super) fn new(values: &'a [f32], dims: [usize; 2], stride: usize) -> Self {
        assert!(dims.contains(&0) || (dims[0] - 1) * stride + dims[1] <= values.len());
        Self { values, dims, strides: [stride, 1] }
    }

    pub(super) fn transposed(mut self) -> Self {
        self.dims.reverse();
        self.strides.reverse();
        self
    }
}

/// `out += a b`, where the rows of `out` are `stride` apart.
pub(super) fn add_matmul(out: &mut [f32], stride: usize, a: View, b: View) {
    let ([rows, depth], cols) = (a.dims, b.dims[1]);
    if rows * depth * cols == 0 {
        return;
    }
    assert!(depth == b.dims[0] && cols <= stride && (rows - 1) * stride + cols <= out.len());
    let ([a_rows, a_cols], [b_rows, b_cols]) =
        (a.strides.map(usize::cast_signed), b.strides.map(usize::cast_signed));
    let (out, stride) = (out.as_mut_ptr(), stride.cast_signed());
    let (a, b, all_cores) = (a.values.as_ptr(), b.values.as_ptr(), Parallelism::Rayon(0));
    // SAFETY: the extent of `out` was checked above, and those of the views when they were made.
    unsafe {
        gemm::gemm(
            rows, cols, depth, out, 1, stride, true, a, a_cols, a_rows, b, b_cols, b_rows, 1.0,
            1.0, false, false, false, all_cores,
        );
    }
}

/// Replaces the lower triangle of a positive definite `h` by `L`, where `h = L Lᵀ`. Returns false if
/// it is not positive definite.
pub(super) fn cholesky(h: &mut [f32], size: usize) -> bool {
    let mut known = Vec::new();
    for start in (0..size).step_by(PANEL) {
        let (below, width) = (&mut h[start * size..], PANEL.min(size - start));
        known.clear();
        known.resize((size - start) * width, 0.0);
        let left = |rows: usize| View::new(below, [rows, start], size);
        add_matmul(&mut known, width, left(size - start), left(width).transposed());

        // Solves one row of the panel against the rows of its top square that are done.
        let solve = |row: &mut [f32], known: &[f32], top: &[f32]| {
            for (col, above) in top.chunks(size).map(|above| &above[start..]).enumerate() {
                let done: f32 = row[..col].iter().zip(above).map(|(a, b)| a * b).sum();
                row[col] = (row[col] - known[col] - done) / above[col];
            }
        };
        let (top, rest) = below.split_at_mut(width * size);
        for (index, known) in known.chunks(width).take(width).enumerate() {
            let (above, row) = top.split_at_mut(index * size);
            let row = &mut row[start..=start + index];
            solve(row, known, above);
            let square =
                row[index] - known[index] - row[..index].iter().map(|x| x * x).sum::<f32>();
            if !(square.is_finite() && square > 0.0) {
                return false;
            }
            row[index] = square.sqrt();
        }
        let rows = rest.par_chunks_mut(size).zip(known[width * width..].par_chunks(width));
        rows.for_each(|(row, known)| solve(&mut row[start..], known, top));
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dummy;

    #[test]
    fn the_factor_times_its_transpose_gives_the_matrix_back() {
        let size = 2 * PANEL + 9;
        let x = dummy::random("x", 1, 3 * size * size, 0.0, 1.0).values();
        let (x, mut h) = (View::new(&x, [3 * size, size], size), vec![0.0; size * size]);
        add_matmul(&mut h, size, x.transposed(), x);
        let mut l = h.clone();
        assert!(cholesky(&mut l, size));
        for (row, col) in (0..size).flat_map(|row| (0..=row).map(move |col| (row, col))) {
            let found: f32 = (0..=col).map(|k| l[row * size + k] * l[col * size + k]).sum();
            assert!((found - h[row * size + col]).abs() < 1e-5 * h[0], "{row}, {col}");
        }
        assert!(!cholesky(&mut [1.0, 2.0, 2.0, 1.0], 2));
    }
}
