//! Launches `experts.cu`: a mixture of experts, whose launches depend only on the size of the step.

use terrace_model::Result;
use terrace_spec::Moe;

use crate::device::Gpu;
use crate::launch::{Grid, Kernels, arguments};
use crate::linear::{BATCHED_TILE, LinearArgument, batched_shared_bytes, silu_gate};
use crate::memory::{Address, Buffer};
use crate::single::{Finish, SingleArgument, single_grid};
use crate::stack::Stack;

/// The size of `Route` and of `ExpertTile` in `experts.cu`.
const RECORD_BYTES: usize = 12;
/// The slots that a tile may have.
const TILE_SLOTS: [usize; 3] = [16, 32, 64];

/// The buffers of a layer's experts, with a row for each slot unless they say otherwise.
pub(crate) struct Experts {
    spec: Moe,
    hidden: usize,
    /// The router's, for each token.
    pub(crate) logits: Buffer,
    routes: Buffer,
    /// The slots of each expert; zeros between layers.
    counts: Buffer,
    tiles: Buffer,
    sorted: Buffer,
    gates_and_ups: Buffer,
    gated: Buffer,
    outputs: Buffer,
}

impl Experts {
    pub(crate) fn new(gpu: &Gpu, spec: Moe, hidden: usize, max_tokens: usize) -> Result<Self> {
        let (slots, buffer) = (max_tokens * spec.top_k, |bytes| Buffer::zeroed(gpu, bytes));
        Ok(Self {
            spec,
            hidden,
            logits: buffer(4 * max_tokens * spec.experts)?,
            routes: buffer(RECORD_BYTES * slots)?,
            counts: buffer(4 * spec.experts)?,
            tiles: buffer(RECORD_BYTES * (slots / TILE_SLOTS[0] + spec.experts))?,
            sorted: buffer(2 * slots * hidden)?,
            gates_and_ups: buffer(4 * slots * 2 * spec.intermediate)?,
            gated: buffer(2 * slots * spec.intermediate)?,
            outputs: buffer(4 * slots * hidden)?,
        })
    }

    /// Runs the experts of one token, whose `logits` are ready, on the norm of the stream `x`.
    ///
    /// # Safety
    /// `token` must be a step's, and the other arguments of the model that this was made for.
    pub(crate) unsafe fn run_single(
        &self,
        kernels: &Kernels,
        token: Address,
        x: &Buffer,
        norm: (&Buffer, f32),
        [gate_up, down]: [&Stack; 2],
    ) -> Result<()> {
        let multiply = |stack: &Stack, input: &Buffer, norm, finish, out: &Buffer| {
            let (weights, scale_bytes) = stack.first_of(self.spec.experts);
            let argument = SingleArgument::new(weights, input.address, norm, finish, out.address);
            let grid = single_grid(&kernels.gpu, &argument, self.spec.top_k);
            let name = format!("single_expert_{}", stack.format.name());
            // SAFETY: by the contract above; every route names an expert.
            unsafe {
                kernels.launch(&name, grid, arguments![argument, scale_bytes, self.routes.address])
            }
        };
        // SAFETY: by the contract above.
        unsafe { self.route(kernels, token, 1, Address(0))? };
        multiply(gate_up, x, Some(norm), Finish::Gate, &self.gated)?;
        multiply(down, &self.gated, None, Finish::Store, &self.outputs)
    }

    /// Runs the experts of `count` tokens, whose `logits` are ready.
    ///
    /// # Safety
    /// As for [`run_single`](Self::run_single), with no more tokens than `new` was given.
    pub(crate) unsafe fn run_grouped(
        &self,
        kernels: &Kernels,
        (tokens, count): (Address, usize),
        normed: &Buffer,
        [gate_up, down]: [&Stack; 2],
    ) -> Result<()> {
        let Moe { experts, top_k, intermediate, .. } = self.spec;
        let slots = count * top_k;
        // Routing is uneven, so a tile has room for twice an expert's share.
        let fits = |&size: &usize| size >= count.min(2 * slots / experts);
        let tile_slots = TILE_SLOTS.into_iter().find(fits).unwrap_or(TILE_SLOTS[2]);
        let most_tiles = slots.min(slots / tile_slots + experts);
        let multiply = |stack: &Stack, inputs: &Buffer, out: &Buffer| {
            let (weights, scale_bytes) = stack.first_of(experts);
            let rows = stack.rows / experts;
            let linear = LinearArgument::new(weights, inputs.address, 0, out.address, rows, false);
            let grid = Grid {
                shared_bytes: batched_shared_bytes(&kernels.gpu, stack.format, tile_slots),
                ..Grid::new(rows.div_ceil(BATCHED_TILE), most_tiles, 128)
            };
            let name = format!("grouped_{}_{tile_slots}", stack.format.name());
            // SAFETY: by the contract above; every tile lies among the slots.
            unsafe {
                kernels.launch(&name, grid, arguments![linear, scale_bytes, self.tiles.address])
            }
        };
        let Self { counts, routes, sorted, tiles, gates_and_ups, gated, .. } = self;
        let (sizes, grid) =
            ([tile_slots, most_tiles].map(|n| n as i32), Grid::new(count + 1, 1, 256));
        // SAFETY: by the contract above.
        unsafe {
            self.route(kernels, tokens, count, counts.address)?;
            let [counts, routes, normed, into, tiles] =
                [counts, routes, normed, sorted, tiles].map(|it| it.address);
            kernels.launch(
                "sort_slots",
                grid,
                arguments![counts, routes, normed, into, tiles, sizes[0], sizes[1]],
            )?;
            multiply(gate_up, sorted, gates_and_ups)?;
            silu_gate(kernels, (slots, intermediate), gates_and_ups, None, gated)?;
        }
        multiply(down, gated, &self.outputs)
    }

    /// # Safety
    /// `tokens` must hold `count` tokens.
    unsafe fn route(
        &self,
        kernels: &Kernels,
        tokens: Address,
        count: usize,
        counts: Address,
    ) -> Result<()> {
        let (grid, logits, routes) =
            (Grid::new(count.div_ceil(4), 1, 128), self.logits.address, self.routes.address);
        // SAFETY: by the contract above.
        unsafe {
            kernels.launch(
                "route_tokens",
                grid,
                arguments![tokens, count as i32, logits, routes, counts],
            )
        }
    }

    /// Adds the results of the last run to the stream `x`.
    ///
    /// # Safety
    /// That run must have had `count` tokens, and `x` a row for each.
    pub(crate) unsafe fn add_to(&self, kernels: &Kernels, count: usize, x: &Buffer) -> Result<()> {
        let [routes, outputs, counts, x] =
            [&self.routes, &self.outputs, &self.counts, x].map(|it| it.address);
        let grid = Grid::new(count, self.hidden.div_ceil(512), 128);
        // SAFETY: by the contract above.
        unsafe { kernels.launch("add_experts", grid, arguments![routes, outputs, counts, x]) }
    }
}
