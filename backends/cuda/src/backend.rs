//! Runs batches on a GPU, with the next step queued while the current one runs.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use cudarc::driver::CudaEvent;
use terrace_kvcache::Bytes;
use terrace_kvcache::store::Device;
use terrace_model::{
    BackendError, Capacity, Decoder, Format, LastMlp, Model, ModelInfo, Result, Want, Wanted,
    Weights, assemble, is_reported, wanted,
};
use terrace_scheduler::{
    Backend, Batch, BlockTables, Chunk, ChunkOutput, Input, LayerReport, RequestId, TokenMask,
};
use terrace_spec::ModelSpec;

use crate::attention_shape::AttentionShape;
use crate::delta_net::DeltaNet;
use crate::device::{During, Gpu};
use crate::graph::Graph;
use crate::memory::{Buffer, Pinned};
use crate::ops::CudaOps;
use crate::packet::Packet;
use crate::sampler::{Sampler, SamplerOutput};
use crate::sampler_packet::SamplerPacket;
use crate::step::{BatchSections, DeviceBatch, GraphKey};
use crate::transfer::CudaDevice;

/// Logits are held in slabs, and the head's weights are read once for each. A slab has this many
/// rows, or more while they fit in `LOGIT_BYTES`.
const LOGIT_ROWS: usize = 256;
const LOGIT_BYTES: usize = 512 << 20;
/// The share of free memory that the KV pool takes, unless another size is asked for.
const DEFAULT_KV_SHARE: f64 = 0.9;
/// The most that it takes for a share of the whole memory. Graphs need the rest.
const MAX_KV_SHARE: f64 = 0.98;
/// The room for a packet at first. It grows if one needs more.
const PACKET_BYTES: usize = 1 << 20;

/// The host memory of one step in flight.
struct Slot {
    packet: Pinned,
    results: Pinned,
    /// Each event marks that the step has written this many layers.
    layers: Vec<(usize, CudaEvent)>,
}

struct InFlight {
    slot: usize,
    chunks: usize,
    wanted: Vec<Wanted>,
}

/// A model in a GPU's memory.
pub struct CudaBackend {
    gpu: Gpu,
    info: ModelInfo,
    capacity: Capacity,
    /// The layers of a step that only decodes.
    graphs: HashMap<GraphKey, Graph>,
    pub(crate) ops: CudaOps,
    decoder: Decoder<CudaOps>,
    pub(crate) cache: Arc<Buffer>,
    packet: Buffer,
    /// That of the latest step.
    last_mlp: LastMlp,
    logit_rows: usize,
    sampler: Sampler,
    /// What the latest step has yet to sample, while it awaits masks.
    unsampled: Option<SamplerPacket>,
    slots: [Slot; 2],
    /// The slot of the latest step.
    latest: usize,
    /// Where among its results each request's token is.
    sampled: HashMap<RequestId, usize>,
    in_flight: VecDeque<InFlight>,
    report: Option<LayerReport>,
}

impl CudaBackend {
    /// Whether the kernels can run this model.
    pub fn supports(spec: &ModelSpec) -> Result<()> {
        let widths = [spec.input_widths(), vec![spec.per_layer_input]].concat();
        let attention = AttentionShape::all(spec).into_iter().find_map(AttentionShape::unmet_need);
        let needs = if let Some(width) = widths.iter().find(|&width| width % 32 != 0) {
            format!("layer widths that are multiples of 32, not {width}")
        } else if let Some(need) = attention.or_else(|| DeltaNet::unmet_need(spec.linear()?)) {
            need
        } else if let Some(moe) = spec.moe().filter(|moe| moe.top_k > 32 || moe.experts > 1024) {
            format!("at most 32 of 1,024 experts for a token, not {} of {}", moe.top_k, moe.experts)
        } else {
            return Ok(());
        };
        Err(BackendError(format!("the CUDA backend needs {needs}")))
    }

    /// Compiles the kernels, loads the weights and allocates the KV pool.
    pub fn load(gpu: Gpu, weights: &Weights, capacity: &Capacity) -> Result<Self> {
        let spec = weights.spec().clone();
        Self::supports(&spec)?;
        gpu.bind()?;
        let empty = gpu.free_memory()?;
        let formats = weights.formats()?;
        if formats.contains(&Format::F32) {
            tracing::warn!("the GPU holds this checkpoint's float32 weights as BF16");
        }
        let ops = CudaOps::new(&gpu, &spec, &formats, capacity)?;
        let fitting = LOGIT_BYTES / (size_of::<f32>() * spec.vocab) / LOGIT_ROWS * LOGIT_ROWS;
        let logit_rows = capacity.max_seqs.min(fitting).max(LOGIT_ROWS);
        let decoder = Decoder::load(&ops, weights, capacity.kv_dtype, ops.max_rows, logit_rows)?;
        let sampler = Sampler::new(&gpu, spec.vocab)?;
        let slot = || -> Result<Slot> {
            Ok(Slot {
                packet: Pinned::new(&gpu, PACKET_BYTES)?,
                results: Pinned::new(&gpu, ops.results.bytes)?,
                layers: Vec::new(),
            })
        };
        let (packet, slots) = (Buffer::zeroed(&gpu, PACKET_BYTES)?, [slot()?, slot()?]);

        let free = gpu.free_memory()?;
        let (model, tenants) = (empty.saturating_sub(free), gpu.tenants as u64);
        let share = free.saturating_sub((tenants - 1) * model) / tenants;
        let block_bytes = Bytes(ops.pool.block_bytes as u64);
        let groups = ops.pool.groups;
        let default = match gpu.memory_share {
            Some(part) => (gpu.total_memory()? as f64 * part - model as f64)
                .clamp(0.0, share as f64 * MAX_KV_SHARE),
            None => share as f64 * DEFAULT_KV_SHARE,
        };
        let blocks = capacity.blocks(block_bytes, groups, Bytes(default as u64))?;
        let cache_bytes = Bytes(block_bytes.0.saturating_mul(blocks.into()));
        if cache_bytes.0 > share {
            return Err(BackendError(format!(
                "a KV cache (--kv-device) of {cache_bytes} does not fit: beside the model, the GPU has room for {}tok for each worker",
                groups.rows_in((share / block_bytes.0) as usize) * capacity.block_size
            )));
        }
        let info = ModelInfo {
            device: gpu.name.clone(),
            spec,
            weights: decoder.stats(),
            kv_format: ops.pool.kv_format(),
            block_size: capacity.block_size,
            groups,
            block_bytes,
            blocks,
        };
        let mut backend = Self {
            cache: Arc::new(Buffer::zeroed(&gpu, cache_bytes.0 as usize)?),
            gpu,
            info,
            capacity: *capacity,
            graphs: HashMap::new(),
            ops,
            decoder,
            packet,
            last_mlp: LastMlp::InPlace,
            logit_rows,
            sampler,
            unsampled: None,
            slots,
            latest: 0,
            sampled: HashMap::new(),
            in_flight: VecDeque::new(),
            report: None,
        };
        backend.warm_up()?;
        Ok(backend)
    }

    /// Runs a prefill, so that cuBLASLt loads its kernels before the first request and not during it.
    fn warm_up(&mut self) -> Result<()> {
        let ModelInfo { groups, block_size, blocks, .. } = self.info;
        let rows = (blocks as usize - groups.state_blocks) / groups.row_blocks();
        let len = (rows * block_size).min(self.capacity.max_tokens).min(LOGIT_ROWS);
        let tables = BlockTables::take(groups, len.div_ceil(block_size), &mut (0..));
        let chunk = Chunk::of_tokens(0, vec![0; len], Arc::new(tables));
        self.submit(&Batch { chunks: vec![chunk] })?;
        self.collect().map(drop)
    }

    /// Checks a batch, and starts its packet.
    fn pack(&self, batch: &Batch) -> Result<(Packet, BatchSections)> {
        assert!(self.in_flight.len() < self.slots.len(), "too many steps are in flight");
        assert!(self.unsampled.is_none(), "the step before awaits masks");
        self.info.check(batch, &self.capacity)?;
        self.gpu.bind()?;
        let (mut packet, sampled) = (Packet::default(), |id| self.sampled[&id]);
        let layout =
            BatchSections::pack(&mut packet, batch, self.info.groups, self.ops.tilings(), sampled);
        Ok((packet, layout))
    }

    /// Copies the packet to the device and runs the layers.
    fn forward(&mut self, packet: &Packet, layout: BatchSections) -> Result<()> {
        self.latest ^= 1;
        let (slot, bytes) = (&mut self.slots[self.latest], size_of_val(&packet.words[..]));
        if bytes > slot.packet.bytes() {
            slot.packet = Pinned::new(&self.gpu, 2 * bytes)?;
        }
        if bytes > self.packet.bytes {
            self.graphs.clear();
            self.packet = Buffer::zeroed(&self.gpu, 2 * bytes)?;
        }
        slot.packet.upload(&self.ops.kernels, &packet.words, &self.packet)?;

        let (rows, only_decodes) = (layout.tokens.len, layout.only_decodes);
        // Where all rows have logits, the last MLP is better left in the graph.
        self.last_mlp = if only_decodes { LastMlp::InPlace } else { LastMlp::Deferred };
        let step = DeviceBatch { layout, base: self.packet.address };
        let (marked, layers) =
            (self.report.is_some() && !only_decodes, self.info.spec.layers.len());
        let mark = |written| {
            if marked && is_reported(written, layers) {
                let event = self.gpu.stream.record_event(None).during("recording an event")?;
                slot.layers.push((written, event));
            }
            Ok(())
        };
        let forward =
            || self.decoder.forward(&self.ops, &step, rows, &mut self.cache, self.last_mlp, mark);
        let launch = || self.ops.fusing(forward);
        if !only_decodes {
            return launch();
        }
        let graph = match self.graphs.entry(step.layout.graph_key()) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Graph::record(&self.gpu, launch)?),
        };
        // SAFETY: the buffers have not moved since it was recorded, and a packet with this key
        // has its sections at the same places.
        unsafe { graph.replay() }
    }

    /// Queues the head and the sampler of the latest step, and the copy of its results.
    fn sample(&mut self, packet: &SamplerPacket) -> Result<()> {
        let (ops, total) = (&self.ops, packet.rows.len);
        // SAFETY: the packet names results of the step before, which nothing has overwritten yet.
        let base = unsafe { self.sampler.upload(&ops.kernels, packet, &ops.results)? };
        for first in (0..total).step_by(self.logit_rows) {
            let range = first..total.min(first + self.logit_rows);
            let rows = (packet.rows.address(base).at::<u32>(first), range.len());
            let logits = self.decoder.logits(ops, rows, range.len(), self.last_mlp)?;
            // SAFETY: the batch was checked, and has at most one result for each row.
            unsafe { self.sampler.sample(&ops.kernels, packet, range, logits, &ops.results)? };
        }
        self.slots[self.latest].results.download::<SamplerOutput>(&ops.kernels, &ops.results, total)
    }
}

impl Backend for CudaBackend {
    fn depth(&self) -> usize {
        self.slots.len()
    }

    fn report_layers(&mut self, report: LayerReport) {
        self.report = Some(report);
    }

    fn submit(&mut self, batch: &Batch) -> Result<()> {
        let (packet, layout) = self.pack(batch)?;
        self.forward(&packet, layout)?;

        let mut wanted = wanted(batch);
        let packet = SamplerPacket::new(&wanted, self.info.spec.vocab, |chunk| {
            let chunk = &batch.chunks[chunk];
            (chunk.input == Input::Sampled).then(|| self.sampled[&chunk.request])
        });
        match packet.awaits_masks() {
            true => self.unsampled = Some(packet),
            false => self.sample(&packet)?,
        }
        self.sampled.clear();
        for (index, wanted) in wanted.iter_mut().enumerate() {
            if let Want::Sample(sample) = &mut wanted.want {
                self.sampled.insert(batch.chunks[wanted.chunk].request, index);
                // While it is shared, the scheduler has to copy it to add a token.
                sample.history = None;
            }
        }
        self.in_flight.push_back(InFlight {
            slot: self.latest,
            chunks: batch.chunks.len(),
            wanted,
        });
        Ok(())
    }

    fn give_masks(&mut self, masks: &[Arc<TokenMask>]) -> Result<()> {
        let mut packet = self.unsampled.take().expect("the latest step awaits masks");
        packet.give_masks(masks);
        self.gpu.bind()?;
        self.sample(&packet)
    }

    fn collect(&mut self) -> Result<Vec<ChunkOutput>> {
        let InFlight { slot, chunks, wanted } =
            self.in_flight.pop_front().expect("a step was submitted");
        assert!(self.unsampled.is_none() || !self.in_flight.is_empty(), "the step awaits masks");
        self.gpu.bind()?;
        for (written, event) in self.slots[slot].layers.drain(..) {
            event.synchronize().during("running a step")?;
            self.report.iter().for_each(|report| report(written));
        }
        let results = self.slots[slot].results.slice::<SamplerOutput>(wanted.len())?;
        let sampled_tokens = results
            .iter()
            .zip(&wanted)
            .map(|(result, wanted)| result.sampled_token(wanted, self.info.spec.vocab));
        Ok(assemble(chunks, &wanted, sampled_tokens))
    }
}

impl Model for CudaBackend {
    fn info(&self) -> &ModelInfo {
        &self.info
    }

    fn device(&self) -> Arc<dyn Device> {
        Arc::new(CudaDevice { gpu: self.gpu.clone(), pool: Arc::clone(&self.cache) })
    }

    fn logits(&mut self, batch: &Batch) -> Result<Vec<f32>> {
        let (mut packet, layout) = self.pack(batch)?;
        let rows = packet.push(&(0..batch.tokens() as u32).collect::<Vec<_>>());
        self.forward(&packet, layout)?;
        let mut all = Vec::new();
        for first in (0..rows.len).step_by(LOGIT_ROWS) {
            let (count, start) = (
                LOGIT_ROWS.min(rows.len - first),
                rows.address(self.packet.address).at::<u32>(first),
            );
            let logits = self.decoder.logits(&self.ops, (start, count), count, self.last_mlp)?;
            all.extend(logits.read::<f32>(count * self.info.spec.vocab)?);
        }
        Ok(all)
    }
}
