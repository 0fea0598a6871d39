//! Matmuls of a few rows in vector registers, summed as the matrix unit would.

#![allow(clippy::needless_range_loop, reason = "the indices are unrolled into register names")]

use std::array::from_fn;
use std::ops::Range;

use super::STEP;
use super::rounding::Rounding;
use super::task::Task;
use super::weights::{Bytes, Fp4, Weights};
use crate::linear::fp4::read_run;
use crate::linear::packed::TASK_PANELS;
use crate::simd::{Line, Simd};

/// One row against 8-bit weights.
pub(super) fn add_bytes<W: Bytes>(task: &Task, steps: Range<usize>, sums: &mut [Line]) {
    let (amx, simd, panels) = (task.amx, task.amx.0, task.panel_bytes());
    let activations: &[[f32; STEP]] =
        bytemuck::cast_slice(task.activations.lines[Rounding::Nearest as usize].as_chunks::<2>().0);
    amx.enable(
        #[inline(always)]
        || {
            for step in steps {
                let quads: [_; TASK_PANELS] =
                    from_fn(|p| panels[p][step * W::BYTES..][..W::BYTES].as_chunks().0);
                let ahead = task.part.ahead_of(step * W::BYTES, TASK_PANELS);
                let mut halves = [[simd.splat(0.0); 2]; TASK_PANELS];
                for (quad, x) in activations[step].as_chunks::<4>().0.iter().enumerate() {
                    for p in 0..TASK_PANELS {
                        amx.prefetch(&quads[p][quad], ahead);
                        for input in 0..4 {
                            let weights = simd.load(&W::input(amx, &quads[p][quad], input));
                            let half = &mut halves[p][input % 2];
                            *half = simd.mul_add(simd.splat(x[input]), weights, *half);
                        }
                    }
                }
                for p in 0..TASK_PANELS {
                    if let Some(sum) = sums.get_mut(p) {
                        amx.add_to(sum, amx.add(halves[p][0], halves[p][1]));
                    }
                }
            }
        },
    );
}

pub(super) fn add_fp4<const BLOCK: usize>(task: &Task, steps: Range<usize>, sums: &mut [Line]) {
    // A loop that is known to run once is no loop.
    match task.rows.len() {
        1 => task.amx.enable(
            #[inline(always)]
            || fp4_rows::<BLOCK>(task, 1, steps, sums),
        ),
        rows => task.amx.enable(
            #[inline(always)]
            || fp4_rows::<BLOCK>(task, rows, steps, sums),
        ),
    }
}

#[inline(always)]
fn fp4_rows<const BLOCK: usize>(task: &Task, rows: usize, steps: Range<usize>, sums: &mut [Line]) {
    let (amx, simd, panels) = (task.amx, task.amx.0, task.panel_bytes());
    let size = Fp4::<BLOCK>::BYTES;
    for step in steps {
        let (evens, odds) = task.activations.bytes[2 * step * rows..][..2 * rows].split_at(rows);
        let ahead = task.part.ahead_of(step * size, TASK_PANELS);
        for (panel, sums) in panels.iter().zip(sums.chunks_exact_mut(rows)) {
            let bytes = &panel[step * size..][..size];
            amx.prefetch(bytes, ahead);
            let blocks = bytes.as_chunks::<BLOCK>().0;
            let (first, second) = (read_run(simd, blocks, 0), read_run(simd, blocks, 1));
            let runs = [(simd.load_fp4(first.0), first.1), (simd.load_fp4(second.0), second.1)];
            for ((sum, even), odd) in sums.iter_mut().zip(evens).zip(odds) {
                let mut both = simd.splat(0.0);
                for ((weights, scales), x) in runs.iter().zip([even, odd]) {
                    let scales = simd.mul(*scales, simd.splat(x[0].scale));
                    both = simd.mul_add(simd.dot_fp4_sum(weights, x), scales, both);
                }
                amx.add_to(sum, both);
            }
        }
    }
}
