//! Matmuls with NVFP4 and MXFP4 weights, in integers.
//!
//! Inputs are rounded to bytes with a scale for each 16, in step with the weights' blocks. That adds
//! under a tenth of the error that the weights already have, and more than doubles the speed.

use std::array::from_fn;
use std::ops::Range;

use terrace_model::NVFP4_BLOCK;

use super::Packed;
use super::activations::Activations;
use super::packed::{FP4_CODE_BYTES, NVFP4_BYTES, TASK_PANELS};
use crate::simd::{ByteBlock, FP4_OFFSET, Line, Simd};
use crate::threads::Threads;

/// Rounds `x`. Each run of `task_rows` rows is laid out by block, then by row.
pub(super) fn round_activations<S: Simd>(
    simd: S,
    threads: &Threads,
    x: &[f32],
    cols: usize,
    task_rows: usize,
    out: &mut Vec<ByteBlock>,
) {
    let (blocks, per_row) = (x.as_chunks().0, cols / NVFP4_BLOCK);
    out.resize(blocks.len(), ByteBlock::default());
    threads.chunks(out, task_rows * per_row, |run, out| {
        let rows = out.len() / per_row;
        simd.enable(
            #[inline(always)]
            || {
                for row in 0..rows {
                    let blocks = &blocks[(run * task_rows + row) * per_row..][..per_row];
                    for (index, block) in blocks.iter().enumerate() {
                        out[index * rows + row] = round(simd, block);
                    }
                }
            },
        );
    });
}

/// The blocks of one run of rows, if anything was rounded.
pub(super) fn rows_of(rounded: &[ByteBlock], cols: usize, rows: Range<usize>) -> &[ByteBlock] {
    let per_row = cols / NVFP4_BLOCK;
    rounded.get(rows.start * per_row..rows.end * per_row).unwrap_or_default()
}

#[inline(always)]
fn round<S: Simd>(simd: S, block: &[f32; NVFP4_BLOCK]) -> ByteBlock {
    // Adding this leaves the nearest whole number in the low bits.
    const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
    let peak = f32::from_bits(block.iter().fold(0, |peak, value| peak.max(value.abs().to_bits())));
    let scale = (peak / 127.0).max(f32::MIN_POSITIVE);
    let inverse = scale.recip();
    let (mut values, mut sum) = ([0; NVFP4_BLOCK], 0);
    for (out, value) in values.iter_mut().zip(block) {
        *out = (value * inverse + ROUNDER).to_bits() as i8;
        sum += i16::from(*out);
    }
    ByteBlock { values, correction: simd.correction(-FP4_OFFSET * sum), scale }
}

/// `BYTES` is the size of a panel's block, which tells the two formats apart.
pub(super) fn multiply<S: Simd, const BYTES: usize>(
    simd: S,
    activations: &Activations,
    part: &Packed,
    panels: Range<usize>,
    sums: &mut [Line],
) {
    if S::WIDE && panels.len() == TASK_PANELS {
        return strip::<S, TASK_PANELS, BYTES>(simd, activations, part, panels.start, sums);
    }
    for (panel, sums) in panels.zip(sums.chunks_exact_mut(activations.rows)) {
        strip::<S, 1, BYTES>(simd, activations, part, panel, sums);
    }
}

/// All rows against `P` panels, whose unpacked blocks stay in registers while the rows pass.
#[allow(clippy::needless_range_loop, reason = "the indices are unrolled into register names")]
fn strip<S: Simd, const P: usize, const BYTES: usize>(
    simd: S,
    activations: &Activations,
    part: &Packed,
    first: usize,
    sums: &mut [Line],
) {
    let (rows, runs) = (activations.rows, part.cols / NVFP4_BLOCK);
    let blocks = runs / (BYTES / FP4_CODE_BYTES);
    let panels: [_; P] = from_fn(|p| &part.panel(first + p).as_chunks::<BYTES>().0[..blocks]);
    let mut sums = sums.chunks_exact_mut(rows);
    let mut sums: [_; P] = from_fn(|_| sums.next().expect("each panel has sums"));
    simd.enable(
        #[inline(always)]
        || {
            let (panels, sums) = (panels, sums.each_mut().map(|sums| &mut sums[..rows]));
            for (index, activations) in (0..runs).zip(activations.rounded.chunks_exact(rows)) {
                let mut unpacked = [(simd.load_fp4(&[0; _]), simd.splat(0.0)); P];
                let ahead = part.ahead_of(index / (BYTES / FP4_CODE_BYTES) * BYTES, P);
                for p in 0..P {
                    let (codes, scales) = read_run(simd, panels[p], index);
                    for line in [0, 64, 128] {
                        simd.prefetch(codes.as_ptr().wrapping_add(ahead + line));
                    }
                    unpacked[p] = (simd.load_fp4(codes), scales);
                }
                for (row, &input) in (0..rows).zip(activations) {
                    for p in 0..P {
                        let (weights, scales) = unpacked[p];
                        let scales = simd.mul(scales, simd.splat(input.scale));
                        let (dots, sum) = (simd.dot_fp4(&weights, &input), &mut sums[p][row].0);
                        *sum = simd.store(simd.mul_add(dots, scales, simd.load(sum)));
                    }
                }
            }
        },
    );
}

/// The codes and scales of one run of a panel.
#[inline(always)]
pub(super) fn read_run<S: Simd, const BYTES: usize>(
    simd: S,
    panel: &[[u8; BYTES]],
    run: usize,
) -> (&[u8; FP4_CODE_BYTES], S::Floats) {
    let (runs, scales) = panel[run / (BYTES / FP4_CODE_BYTES)].as_chunks::<FP4_CODE_BYTES>();
    let (codes, scales) = (&runs[run % runs.len()], &scales.as_chunks().0[0]);
    let scales =
        if BYTES == NVFP4_BYTES { simd.load_scales(scales) } else { simd.load_powers(scales) };
    (codes, scales)
}
