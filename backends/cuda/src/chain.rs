//! Launches `chain.cu`: consecutive matmuls with one token, as one kernel.

use std::cell::Cell;

use bytemuck::{Pod, Zeroable};
use terrace_model::{Format, Result};
use terrace_spec::ModelSpec;

use crate::device::{Gpu, Target};
use crate::launch::{Grid, Kernels, arguments};
use crate::memory::{Address, Buffer};
use crate::single::SingleArgument;
use crate::stack::{Stack, is_quantized};

/// The most matmuls in a chain: those between the attention of one layer and of the next.
pub(crate) const CHAIN_LINKS: usize = 4;
/// The ring of weights. A block of `attend_decode` fits beside it.
pub(crate) const CHAIN_RING_BYTES: usize = 144 << 10;
/// The most room behind the ring.
const ROOM_BYTES: usize = 80 << 10;
/// The warps that multiply, and the columns that each takes.
const WARPS: usize = 16;
const STRIPE: usize = 1024;
/// The warps that fetch weights.
const FETCHERS: usize = 4;

/// A row's block scales must be whole pieces of 16 bytes.
fn suits(cols: usize) -> bool {
    cols.is_multiple_of(256) && cols <= WARPS * STRIPE
}

/// Whether a model's matmuls of one token run in chains. Those want another split of the cache than
/// the kernels of `single.cu`, so the two do not mix well.
pub(crate) fn chains(spec: &ModelSpec, target: Target, quantized: &[Format]) -> bool {
    target.arch >= 90
        && target.shared_bytes > CHAIN_RING_BYTES + ROOM_BYTES
        && spec.moe().is_none()
        && spec.input_widths().into_iter().all(suits)
        && !quantized.is_empty()
        && quantized.iter().all(|it| matches!(it, Format::Nvfp4 | Format::Fp8 | Format::Int8))
}

/// `Chain` in `chain.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Argument {
    links: [SingleArgument; CHAIN_LINKS],
    arrivals: Address,
    count: u32,
    padding: u32,
}

/// Matmuls of one format that have yet to be launched.
#[derive(Clone, Copy)]
struct Waiting {
    format: Format,
    argument: Argument,
    room_bytes: usize,
}

/// Collects matmuls until something else is to run.
pub(crate) struct Chain {
    waiting: Cell<Option<Waiting>>,
    arrivals: Buffer,
    blocks: usize,
    hidden: usize,
}

impl Chain {
    pub(crate) fn new(gpu: &Gpu, spec: &ModelSpec) -> Result<Self> {
        let (blocks, hidden) = (gpu.multiprocessors, spec.hidden);
        Ok(Self { waiting: Cell::default(), arrivals: Buffer::zeroed(gpu, 4)?, blocks, hidden })
    }

    /// For a normed input, and then for the sums of a block's turns.
    fn room_bytes(&self, stack: &Stack) -> usize {
        let teams = WARPS / stack.cols.div_ceil(STRIPE);
        let turns = (stack.rows / 2).div_ceil(teams * self.blocks);
        (2 * self.hidden).max(8 * WARPS * turns)
    }

    pub(crate) fn takes(&self, stack: &Stack) -> bool {
        is_quantized(stack.format)
            && suits(stack.cols)
            && stack.rows.is_multiple_of(2)
            && u32::try_from(stack.rows * stack.cols).is_ok()
            && self.room_bytes(stack) <= ROOM_BYTES
    }

    /// Adds a matmul with a stack that it [takes](Self::takes).
    ///
    /// # Safety
    /// Its buffers must hold a row of the stack's widths, and live until the next [`launch`](Self::launch).
    pub(crate) unsafe fn push(
        &self,
        kernels: &Kernels,
        stack: &Stack,
        link: SingleArgument,
    ) -> Result<()> {
        let format = stack.format;
        let is_closed =
            |it: Waiting| it.format != format || it.argument.count as usize == CHAIN_LINKS;
        if self.waiting.get().is_some_and(is_closed) {
            self.launch(kernels)?;
        }
        let argument = Argument { arrivals: self.arrivals.address, ..Argument::zeroed() };
        let mut waiting = self.waiting.get().unwrap_or(Waiting { format, argument, room_bytes: 0 });
        waiting.argument.links[waiting.argument.count as usize] = link;
        waiting.argument.count += 1;
        waiting.room_bytes = waiting.room_bytes.max(self.room_bytes(stack));
        self.waiting.set(Some(waiting));
        Ok(())
    }

    /// Queues the matmuls that wait, if any do.
    pub(crate) fn launch(&self, kernels: &Kernels) -> Result<()> {
        let Some(Waiting { format, argument, room_bytes }) = self.waiting.take() else {
            return Ok(());
        };
        let shared_bytes = CHAIN_RING_BYTES + room_bytes;
        let grid = Grid { shared_bytes, ..Grid::new(self.blocks, 1, 32 * (WARPS + FETCHERS)) };
        let (name, cooperative) = (format!("chain_{}", format.name()), argument.count > 1);
        // SAFETY: by the contract of `push`.
        unsafe { kernels.launch_as(&name, grid, cooperative, arguments![argument]) }
    }
}
