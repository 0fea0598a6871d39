//! The choice of a matmul's inputs: one token, FP8, FP4, or else 16 bits.

use terrace_model::{KvDtype, Norm, Result};

use super::{CudaOps, weights_and_eps};
use crate::launch::{Grid, arguments};
use crate::linear::{BATCHED_TOKENS, Finish};
use crate::memory::Buffer;
use crate::single::Single;
use crate::stack::Stack;

impl CudaOps {
    /// `out = x Wᵀ`, with nothing deferred.
    pub(crate) fn linear(&self, rows: usize, x: &Buffer, w: &[Stack], out: &Buffer) -> Result<()> {
        if self.is_single(rows) {
            self.single(Single::new(x, Finish::Store, out), w)?;
        } else {
            self.multiply(rows, x, w, Finish::Store, out)?;
        }
        self.settle()
    }

    /// `out = norm(x) Wᵀ` with inputs in 16 bits, which may pass through `normed`.
    pub(super) fn multiply_normed(
        &self,
        rows: usize,
        (x, norm): (&Buffer, &Norm<Self>),
        normed: &Buffer,
        w: &[Stack],
        out: &Buffer,
    ) -> Result<()> {
        let interleaved = self.multiplier.interleaved_inputs(rows, w);
        let inputs = interleaved.unwrap_or(normed);
        self.norm(rows, x, norm, (inputs, interleaved.is_some()))?;
        self.multiply(rows, inputs, w, Finish::Store, out)
    }

    /// Multiplies several rows of inputs in 16 bits, and stores or adds the sums.
    fn multiply(
        &self,
        rows: usize,
        x: &Buffer,
        w: &[Stack],
        finish: Finish,
        out: &Buffer,
    ) -> Result<()> {
        self.settle()?;
        let Self { kernels, multiplier, .. } = self;
        match (&self.fp4, w) {
            (Some(fp4), [stack]) if rows > BATCHED_TOKENS && fp4.takes(rows, stack) => {
                // SAFETY: see the top of the parent module.
                unsafe {
                    fp4.multiply(
                        (kernels, &multiplier.blas),
                        rows,
                        x.address,
                        stack,
                        finish,
                        out.address,
                    )
                }
            }
            _ => {
                self.defer(multiplier.multiply(kernels, rows, x, w, out, finish == Finish::Add)?)
            }
        }
    }

    /// Multiplies on the FP8 tensor cores if they take the stacks, and says whether they did. With a
    /// norm, `x` is the stream.
    pub(super) fn multiply_in_fp8(
        &self,
        rows: usize,
        (x, norm): (&Buffer, Option<&Norm<Self>>),
        w: &[Stack],
        finish: Finish,
        out: &Buffer,
    ) -> Result<bool> {
        let Some(fp8) = self.fp8.as_ref().filter(|fp8| fp8.takes(rows, w)) else {
            return Ok(false);
        };
        // SAFETY: see the top of the parent module.
        unsafe {
            if let Some(norm) = norm {
                let stream = (x, self.parts_to_add(x, rows)?);
                fp8.round_normed(&self.kernels, rows, stream, weights_and_eps(norm))?;
            } else {
                self.settle()?;
                fp8.round(&self.kernels, rows, x, w[0].cols)?;
            }
            self.defer(fp8.multiply(
                (&self.kernels, &self.multiplier.blas),
                rows,
                &w[0],
                finish,
                out,
            )?)?;
        }
        Ok(true)
    }

    /// See [`FP8_INPUT_TOKENS`](terrace_model::FP8_INPUT_TOKENS).
    pub(super) fn mixers_in_fp8(&self) -> bool {
        self.pool.dtype == KvDtype::Fp8
    }

    /// `out += x Wᵀ + bias`
    pub(super) fn add_product(
        &self,
        rows: usize,
        x: &Buffer,
        (w, bias): (&[Stack], Option<&Buffer>),
        may_round: bool,
        out: &Buffer,
    ) -> Result<()> {
        if self.is_single(rows) {
            return self.single(Single { bias, ..Single::new(x, Finish::Add, out) }, w);
        }
        if !(may_round && self.multiply_in_fp8(rows, (x, None), w, Finish::Add, out)?) {
            self.multiply(rows, x, w, Finish::Add, out)?;
        }
        let Some(bias) = bias else { return Ok(()) };
        self.launch("add_bias", Grid::new(rows, 1, 256), arguments![bias.address, out.address])
    }
}
