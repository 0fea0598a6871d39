//! Work that waits for the next operation, which may do it in the same launch: a chain of matmuls with
//! one token, or the adding up of a split matmul.

use terrace_model::Result;

use super::CudaOps;
use crate::memory::Buffer;
use crate::parts::{Parts, Unsummed};

impl CudaOps {
    /// Runs operations that may defer work to each other, and then what is left of it.
    pub(crate) fn fusing(&self, operations: impl FnOnce() -> Result<()>) -> Result<()> {
        self.is_fusing.set(true);
        let result = operations();
        self.is_fusing.set(false);
        result.and(self.settle())
    }

    /// Launches what was deferred. Every operation that cannot take it over does this first.
    pub(super) fn settle(&self) -> Result<()> {
        self.chain.iter().try_for_each(|chain| chain.launch(&self.kernels))?;
        // SAFETY: every matmul settles before it starts, and see the top of the parent module.
        self.unsummed.take().map_or(Ok(()), |unsummed| unsafe { unsummed.sum(&self.kernels) })
    }

    /// Ends a matmul, which may have left its result in parts or be waiting in the chain.
    pub(super) fn defer(&self, unsummed: Option<Unsummed>) -> Result<()> {
        assert!(
            self.unsummed.replace(unsummed).is_none(),
            "the parts of a matmul were left behind"
        );
        if self.is_fusing.get() { Ok(()) } else { self.settle() }
    }

    /// Takes over the parts that belong in `matrix`, or are to be added to it, and settles all else.
    pub(super) fn take_parts(
        &self,
        matrix: &Buffer,
        rows: usize,
        add: bool,
    ) -> Result<Option<Parts>> {
        let own = self.unsummed.get().filter(|it| it.is_of(matrix.address, rows, add));
        if own.is_some() {
            self.unsummed.set(None);
        }
        self.settle()?;
        Ok(own.map(Unsummed::parts))
    }

    /// Those that a norm must add to `x`.
    pub(super) fn parts_to_add(&self, x: &Buffer, rows: usize) -> Result<Parts> {
        Ok(self.take_parts(x, rows, true)?.unwrap_or(Parts::NONE))
    }
}
