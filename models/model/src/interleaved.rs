//! The layout of gpt-oss's experts. Each expert's rows are a gate and an up in turn, and unless it is
//! quantized it is stored transposed. Everything else sees all its gates and then all its ups.

use rayon::prelude::*;

use crate::Matrix;
use crate::modules::Module;

/// The stored row of each row, for experts with this many rows each.
pub(crate) fn gates_first(experts: usize, rows: usize) -> impl Iterator<Item = usize> {
    let of_one = move |first: usize| {
        (first..first + rows).step_by(2).chain((first + 1..first + rows).step_by(2))
    };
    (0..experts).flat_map(move |expert| of_one(expert * rows))
}

impl Module {
    /// The dimensions of its tensor if it is not quantized.
    pub(crate) fn plain_dims(&self) -> Vec<usize> {
        let mut dims = self.dims(self.rows, self.cols);
        if self.interleaved {
            dims.swap(1, 2);
        }
        dims
    }

    /// Its matrix, given one with the bytes of its tensors.
    pub(crate) fn arranged<'a>(&self, stored: Matrix<'a>) -> Matrix<'a> {
        let Some(experts) = self.stacked.filter(|_| self.interleaved) else { return stored };
        let rows = self.rows / experts;
        let matrix = transposed(stored, self.cols, rows);
        match self.alternates() {
            true => matrix.select_rows(&gates_first(experts, rows).collect::<Vec<_>>()),
            false => matrix,
        }
    }

    /// The reverse.
    pub(crate) fn to_store<'a>(&self, matrix: &'a Matrix) -> Matrix<'a> {
        let mut matrix = matrix.split(1).remove(0);
        let Some(experts) = self.stacked.filter(|_| self.interleaved) else { return matrix };
        let rows = self.rows / experts;
        if self.alternates() {
            let mut order = vec![0; self.rows];
            gates_first(experts, rows).enumerate().for_each(|(row, stored)| order[stored] = row);
            matrix = matrix.select_rows(&order);
        }
        transposed(matrix, rows, self.cols)
    }
}

/// Transposes each run of `rows` by `cols` codes, unless they are quantized.
fn transposed(matrix: Matrix<'_>, rows: usize, cols: usize) -> Matrix<'_> {
    if !matrix.format().is_plain() {
        return matrix;
    }
    let (size, mut codes) = (matrix.format().bytes(1), vec![0; matrix.codes().len()]);
    codes.par_chunks_mut(rows * size).enumerate().for_each(|(line, out)| {
        let first = line / cols * rows * cols + line % cols;
        for (row, out) in out.chunks_mut(size).enumerate() {
            out.copy_from_slice(&matrix.codes()[(first + row * cols) * size..][..size]);
        }
    });
    Matrix::plain(matrix.rows(), matrix.cols(), matrix.format(), codes)
}
