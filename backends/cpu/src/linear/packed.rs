//! A weight matrix rearranged into panels, still in its own format.

use std::ops::Range;

use terrace_model::{FP8_BLOCK, Format, MXFP4_BLOCK, Matrix, NVFP4_BLOCK};

use super::amx_layout;
use crate::arena::{Arena, Region};
use crate::simd::{Amx, FP8_BITS_DIVISOR, FP8_DIVISOR, Isa, LANES, Line, Simd};
use crate::threads::Threads;

/// The FP4 codes of a panel for one *run* of 16 inputs.
pub(super) const FP4_CODE_BYTES: usize = LANES * NVFP4_BLOCK / 2;
/// A block of a panel is its runs, one or two, and then its [`LANES`] scales.
pub(super) const NVFP4_BYTES: usize = FP4_CODE_BYTES + LANES;
pub(super) const MXFP4_BYTES: usize = 2 * FP4_CODE_BYTES + LANES;

/// How far ahead of itself a kernel asks for its weights.
const PREFETCH_BYTES: usize = 2048;

pub(crate) struct Packed {
    pub(crate) rows: usize,
    pub(crate) cols: usize,
    pub(crate) format: Format,
    /// The matrix unit, if it takes this matrix.
    pub(super) amx: Option<Amx>,
    panel_bytes: usize,
    data: Region,
    /// For each panel, its rows' scales times whatever the kernel's unpacking is short by.
    scales: Vec<Line>,
    /// Those of [`Format::Fp8Blocks`], row-major.
    block_scales: Vec<f32>,
}

impl Packed {
    pub(crate) fn new(
        isa: Isa,
        matrix: &Matrix,
        arena: &Arena,
        threads: &Threads,
    ) -> std::io::Result<Self> {
        let (rows, cols, format) = (matrix.rows(), matrix.cols(), matrix.format());
        let amx = isa.amx().filter(|_| amx_layout::takes(format, cols));
        let is_recoded = is_recoded(format, amx);
        let panel_bytes = match format {
            Format::Nvfp4 => cols / NVFP4_BLOCK * NVFP4_BYTES,
            Format::Mxfp4 => cols / MXFP4_BLOCK * MXFP4_BYTES,
            _ => LANES * format.bytes(cols.next_multiple_of(2)),
        };
        let mut data = arena.allocate(rows.div_ceil(LANES) * panel_bytes)?;
        threads.chunks(data.bytes_mut(), panel_bytes, |panel, out| {
            for (lane, row) in (panel * LANES..rows.min((panel + 1) * LANES)).enumerate() {
                match format {
                    _ if is_recoded => place::<4>(matrix.row_codes(row), lane, out),
                    Format::Nvfp4 => place_fp4::<NVFP4_BYTES>(matrix, row, lane, out),
                    Format::Mxfp4 => place_fp4::<MXFP4_BYTES>(matrix, row, lane, out),
                    Format::F32 => place::<4>(matrix.row_codes(row), lane, out),
                    Format::F16 | Format::Fp8 | Format::Fp8Blocks => {
                        place::<2>(matrix.row_codes(row), lane, out)
                    }
                    Format::Bf16 => place::<4>(matrix.row_codes(row), lane, out),
                    Format::Int8 => place::<1>(matrix.row_codes(row), lane, out),
                }
            }
            if is_recoded {
                out.iter_mut().for_each(|code| *code = amx_layout::from_e4m3(*code));
            }
        });
        let mut scales = vec![Line::default(); rows.div_ceil(LANES)];
        for row in 0..rows {
            scales[row / LANES].0[row % LANES] = matrix.row_scale(row) * shortfall(format, amx);
        }
        let squares = if format == Format::Fp8Blocks { matrix.block_scales() } else { &[] };
        let block_scales = squares.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
        Ok(Self { rows, cols, format, amx, panel_bytes, data, scales, block_scales })
    }

    pub(crate) fn bytes(&self) -> usize {
        self.data.bytes().len()
            + size_of_val(&self.scales[..])
            + size_of_val(&self.block_scales[..])
    }

    /// Writes the values of one row of an embedding table, which never has blocks.
    pub(crate) fn read_row(&self, row: usize, out: &mut [f32]) {
        let is_recoded = is_recoded(self.format, self.amx);
        let unit = match self.format {
            Format::Fp8 if is_recoded => 4,
            Format::F32 | Format::Bf16 => 4,
            Format::F16 | Format::Fp8 => 2,
            Format::Int8 => 1,
            Format::Nvfp4 | Format::Mxfp4 | Format::Fp8Blocks => unreachable!("a table has blocks"),
        };
        let units = self.panel(row / LANES).chunks(unit).skip(row % LANES).step_by(LANES);
        let mut codes: Vec<u8> =
            units.flatten().copied().take(self.format.bytes(self.cols)).collect();
        if is_recoded {
            codes.iter_mut().for_each(|code| *code = amx_layout::to_e4m3(*code));
        }
        let scale = self.scales[row / LANES].0[row % LANES] / shortfall(self.format, self.amx);
        Matrix::scaled(1, self.cols, self.format, codes, Vec::new(), vec![scale]).read_row(0, out);
    }

    pub(super) fn panels(&self) -> usize {
        self.scales.len()
    }

    #[inline(always)]
    pub(super) fn panel(&self, panel: usize) -> &[u8] {
        &self.data.bytes()[panel * self.panel_bytes..][..self.panel_bytes]
    }

    /// How far from byte `offset` of a panel to prefetch, where `together` panels are read side by
    /// side. Past its end that leads into the next such group, which the same thread is likely to take.
    #[inline(always)]
    pub(super) fn ahead_of(&self, offset: usize, together: usize) -> usize {
        let is_past = offset + PREFETCH_BYTES >= self.panel_bytes;
        PREFETCH_BYTES + usize::from(is_past) * (together - 1) * self.panel_bytes
    }

    /// The scale of the FP8 block that holds this column of a panel.
    pub(super) fn block_scale(&self, panel: usize, col: usize) -> f32 {
        let band = panel * LANES / FP8_BLOCK;
        self.block_scales[band * self.cols.div_ceil(FP8_BLOCK) + col / FP8_BLOCK]
    }

    /// Asks for what [`scaled`](Self::scaled) will read.
    pub(super) fn prefetch_scales(&self, simd: impl Simd, panels: Range<usize>) {
        self.scales[panels].iter().for_each(|line| simd.prefetch(line.0.as_ptr().cast()));
    }

    /// Turns a kernel's sums into the outputs of a panel.
    #[inline(always)]
    pub(super) fn scaled(&self, panel: usize, sums: &Line) -> [f32; LANES] {
        let mut values = sums.0;
        values.iter_mut().zip(&self.scales[panel].0).for_each(|(value, scale)| *value *= scale);
        values
    }
}

fn is_recoded(format: Format, amx: Option<Amx>) -> bool {
    amx.is_some() && matches!(format, Format::Fp8 | Format::Fp8Blocks)
}

fn shortfall(format: Format, amx: Option<Amx>) -> f32 {
    match format {
        _ if is_recoded(format, amx) => FP8_BITS_DIVISOR / amx_layout::LIFT,
        Format::Int8 if amx.is_some() => 1.0 / amx_layout::LIFT,
        Format::Fp8 | Format::Fp8Blocks => FP8_DIVISOR,
        // The block scales are read as FP8 is, and the weights doubled.
        Format::Nvfp4 => FP8_DIVISOR / 2.0,
        Format::Mxfp4 => 0.5,
        _ => 1.0,
    }
}

/// Deals a row into its lane, `N` bytes at a time: one weight, or several where they lie side by side.
fn place<const N: usize>(codes: &[u8], lane: usize, panel: &mut [u8]) {
    let (units, rest) = codes.as_chunks::<N>();
    let mut slots = panel.as_chunks_mut::<N>().0.iter_mut().skip(lane).step_by(LANES);
    units.iter().zip(&mut slots).for_each(|(unit, slot)| *slot = *unit);
    if let Some(slot) = slots.next() {
        slot[..rest.len()].copy_from_slice(rest);
    }
}

fn place_fp4<const BYTES: usize>(matrix: &Matrix, row: usize, lane: usize, panel: &mut [u8]) {
    let mut runs = matrix.row_codes(row).as_chunks::<8>().0.iter();
    for (&scale, block) in matrix.row_block_scales(row).iter().zip(panel.as_chunks_mut::<BYTES>().0)
    {
        let (outs, scales) = block.as_chunks_mut::<FP4_CODE_BYTES>();
        for (out, codes) in outs.iter_mut().zip(&mut runs) {
            let code = |input: usize| codes[input / 2] >> (input % 2 * 4) & 15;
            for input in [0, 1, 2, 3, 8, 9, 10, 11] {
                out[input / 8 * 64 + 4 * lane + input % 4] = code(input) | code(input + 4) << 4;
            }
        }
        scales[lane] = scale;
    }
}

/// Panels in one task.
pub(super) const TASK_PANELS: usize = 4;
