//! The second moments of a projection's inputs, which say what each error in its weights costs.

use rayon::prelude::*;

use super::dense::{View, add_matmul, cholesky};

/// Rows of the triangle that one matmul fills.
const BAND: usize = 192;
/// The least share by which the diagonal is raised.
const LEAST_DAMPING: f32 = 0.01;

/// `H`, the sum of `x xᵀ` over inputs `x`. An error `e` in a row of weights costs `e H eᵀ`.
pub(super) struct Moments {
    size: usize,
    samples: usize,
    /// Only its lower triangle is whole.
    sums: Vec<f32>,
}

/// `H = L Lᵀ`, with the inputs in another order.
pub(super) struct Factor {
    /// The input at each place. Blocks stay together, and larger inputs come later.
    pub(super) order: Vec<usize>,
    /// `L`, row-major. Above its diagonal are leftovers.
    pub(super) lower: Vec<f32>,
}

impl Moments {
    pub(super) fn new(size: usize) -> Self {
        Self { size, samples: 0, sums: vec![0.0; size * size] }
    }

    pub(super) fn add(&mut self, inputs: &[f32]) {
        let (size, samples) = (self.size, inputs.len() / self.size);
        for (band, start) in self.sums.chunks_mut(BAND * size).zip((0..).step_by(BAND)) {
            let rows = band.len() / size;
            let these = View::new(&inputs[start..], [samples, rows], size).transposed();
            add_matmul(band, size, these, View::new(inputs, [samples, start + rows], size));
        }
        self.samples += samples;
    }

    /// Factors them for blocks of `block` inputs. `None` if an input was not finite.
    pub(super) fn factor(&self, block: usize) -> Option<Factor> {
        let size = self.size;
        let diagonal: Vec<f32> = self.sums.iter().step_by(size + 1).copied().collect();
        let masses: Vec<f32> = diagonal.chunks(block).map(|block| block.iter().sum()).collect();
        let mut order: Vec<usize> = (0..size).collect();
        order.sort_by(|&a, &b| {
            let blocks = masses[a / block].total_cmp(&masses[b / block]);
            blocks.then((a / block).cmp(&(b / block))).then(diagonal[a].total_cmp(&diagonal[b]))
        });

        // Few samples show correlations that are not there, so they are trusted less. A few inputs
        // are thousands of times the rest, so each is damped by its own size, not by the mean.
        let damping = LEAST_DAMPING.max(0.5 * size as f32 / self.samples.max(1) as f32);
        let median = *diagonal.clone().select_nth_unstable_by(size / 2, f32::total_cmp).1;
        let floor = (LEAST_DAMPING * median).max(1e-12);
        let mut lower = vec![0.0; size * size];
        lower.par_chunks_mut(size).enumerate().for_each(|(place, row)| {
            let a = order[place];
            for (value, &b) in row[..place].iter_mut().zip(&order) {
                *value = self.sums[a.max(b) * size + a.min(b)];
            }
            row[place] = diagonal[a] * (1.0 + damping) + floor;
        });
        cholesky(&mut lower, size).then_some(Factor { order, lower })
    }
}
