//! The sums that the splits of a matmul's columns leave. A norm or RoPE adds them up as it reads them,
//! which saves a launch.

use bytemuck::{Pod, Zeroable};
use terrace_model::Result;

use crate::launch::{Grid, Kernels, arguments};
use crate::memory::Address;

/// `Parts` in `common.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Parts {
    first: Address,
    count: u32,
    size: u32,
}

impl Parts {
    pub(crate) const NONE: Self = Self { first: Address(0), count: 0, size: 0 };

    pub(crate) fn whole(matrix: Address) -> Self {
        Self { first: matrix, count: 1, size: 0 }
    }
}

/// A matmul whose result is still in parts.
#[derive(Clone, Copy)]
#[must_use]
pub(crate) struct Unsummed {
    pub(crate) first: Address,
    pub(crate) splits: usize,
    pub(crate) tokens: usize,
    pub(crate) width: usize,
    /// Where the result belongs, and whether it is added to what is there.
    pub(crate) out: Address,
    pub(crate) out_stride: usize,
    pub(crate) add: bool,
}

impl Unsummed {
    pub(crate) fn parts(self) -> Parts {
        Parts {
            first: self.first,
            count: self.splits as u32,
            size: (self.tokens * self.width) as u32,
        }
    }

    /// Whether its result is all of this matrix, or is added to all of it.
    pub(crate) fn is_of(self, matrix: Address, tokens: usize, add: bool) -> bool {
        (self.out, self.tokens, self.width, self.add) == (matrix, tokens, self.out_stride, add)
    }

    /// # Safety
    /// The matmul's buffers must be live, and no later one may have used the room for parts.
    pub(crate) unsafe fn sum(self, kernels: &Kernels) -> Result<()> {
        let grid = Grid::new(self.width.div_ceil(256), self.tokens, 256);
        let [width, stride, add] =
            [self.width, self.out_stride, self.add.into()].map(|it| it as i32);
        // SAFETY: by the contract above.
        unsafe {
            kernels.launch(
                "sum_parts",
                grid,
                arguments![self.parts(), width, stride, add, self.out],
            )
        }
    }
}
