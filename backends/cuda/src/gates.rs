//! Launches `gates.cu`, which joins the gates and the ups of an MLP.

use bytemuck::{Pod, Zeroable};
use terrace_model::Result;

use crate::launch::{Grid, Kernels, arguments};
use crate::memory::{Address, Buffer, or_null};

/// `Gating` in `gates.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Gating {
    gates: Address,
    ups: Address,
    bias: Address,
    output_gate: Address,
    normed: Address,
    out: Address,
    width: i32,
    gate_stride: i32,
    up_stride: i32,
    padding: i32,
}

impl Gating {
    /// Each row of `both` holds `width` gates and then as many ups.
    pub(crate) fn side_by_side(both: &Buffer, width: usize, out: &Buffer) -> Self {
        let apart = Self::apart(both, width, (both.address.at::<f32>(width), 2 * width), out);
        Self { gate_stride: apart.up_stride, ..apart }
    }

    /// Each row of `gates` holds `width`, and the rows of `ups` are `stride` apart.
    pub(crate) fn apart(
        gates: &Buffer,
        width: usize,
        (ups, stride): (Address, usize),
        out: &Buffer,
    ) -> Self {
        let (gates, out, width, up_stride) =
            (gates.address, out.address, width as i32 / 4, stride as i32 / 4);
        Self { gates, ups, out, width, gate_stride: width, up_stride, ..Self::zeroed() }
    }

    /// With what an MLP may have beside its matrices, and its `normed` input.
    pub(crate) fn with(
        self,
        bias: Option<&Buffer>,
        output_gate: Option<&Buffer>,
        normed: &Buffer,
    ) -> Self {
        let [bias, output_gate] = [bias, output_gate].map(or_null);
        Self { bias, output_gate, normed: normed.address, ..self }
    }

    /// # Safety
    /// Its buffers must have this many rows.
    pub(crate) unsafe fn run(self, kernels: &Kernels, rows: usize) -> Result<()> {
        let grid = Grid::new(rows, (self.width as usize).div_ceil(256), 256);
        // SAFETY: by the contract above.
        unsafe { kernels.launch("gate_rows", grid, arguments![self]) }
    }
}
