//! Products in `f32`, for every format but NVFP4.

use std::cell::RefCell;
use std::ops::Range;

use super::{Inputs, Packed, TASK_PANELS};
use crate::simd::{Line, Simd};
use crate::tile::{F32, Packing, Product, TILE_ROWS};

/// Up to this many rows, each tile unpacks the weights in registers. With more it pays to unpack a
/// slab of them once, into the core's cache.
const DIRECT_ROWS: usize = 3 * TILE_ROWS;
/// Inputs in such a slab.
const SLAB_DEPTH: usize = 512;

thread_local! {
    static SLAB: RefCell<Vec<Line>> = RefCell::new(vec![Line::default(); TASK_PANELS * SLAB_DEPTH]);
}

pub(super) fn multiply<S: Simd, W: Packing>(
    simd: S,
    inputs: &Inputs,
    part: &Packed,
    panels: Range<usize>,
    sums: &mut [Line],
) {
    if inputs.rows <= DIRECT_ROWS {
        let product = product(inputs, part, panels.len(), 0..part.cols, sums);
        return product.run::<S, W>(simd, |panel, _| part.panel(panels.start + panel));
    }
    SLAB.with_borrow_mut(|slab| {
        for start in (0..part.cols).step_by(SLAB_DEPTH) {
            for (panel, slab) in panels.clone().zip(slab.chunks_mut(SLAB_DEPTH)) {
                unpack::<S, W>(simd, &part.panel(panel)[start / 2 * W::PAIR_BYTES..], slab);
            }
            let slab = &slab[..];
            product(inputs, part, panels.len(), start..part.cols.min(start + SLAB_DEPTH), sums)
                .run::<S, F32>(simd, |panel, _| bytemuck::cast_slice(&slab[panel * SLAB_DEPTH..]));
        }
    });
}

fn product<'a>(
    inputs: &Inputs<'a>,
    part: &Packed,
    panels: usize,
    columns: Range<usize>,
    out: &'a mut [Line],
) -> Product<'a> {
    Product {
        x: &inputs.floats[columns.start..],
        x_stride: part.cols,
        rows: inputs.rows,
        panels,
        segments: 1,
        depth: columns.len(),
        out,
        row_stride: 1,
        panel_stride: inputs.rows,
    }
}

fn unpack<S: Simd, W: Packing>(simd: S, packed: &[u8], slab: &mut [Line]) {
    simd.enable(
        #[inline(always)]
        || {
            for (pair, lines) in packed.chunks_exact(W::PAIR_BYTES).zip(slab.as_chunks_mut::<2>().0)
            {
                for (line, second) in lines.iter_mut().zip([false, true]) {
                    // SAFETY: the chunk has the length, and panels are aligned.
                    line.0 = simd.store(unsafe { W::load(simd, pair.as_ptr(), second) });
                }
            }
        },
    );
}
