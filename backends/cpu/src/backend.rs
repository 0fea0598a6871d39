//! Runs batches on the CPU.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::num::NonZeroUsize;
use std::sync::Arc;

use terrace_kvcache::Bytes;
use terrace_kvcache::store::{Device, MainMemory};
use terrace_model::{
    BackendError, Capacity, Decoder, LastMlp, Model, ModelInfo, Result, Weights, assemble,
    is_reported, sampler, wanted,
};
use terrace_scheduler::{Backend, Batch, ChunkOutput, Input, LayerReport, RequestId, TokenId};

use crate::Isa;
use crate::arena::Arena;
use crate::attention::AttentionBatch;
use crate::cache::{BlockLayout, KvCache};
use crate::custom_op::update;
use crate::ops::{CpuBatch, CpuOps};
use crate::threads::Threads;

/// The KV pool, unless another size is asked for.
const DEFAULT_KV: Bytes = Bytes(2 << 30);
/// Rows of logits held at once.
const LOGIT_ROWS: usize = 64;

/// How to use the CPU.
#[derive(Clone, Copy, Debug)]
pub struct CpuOptions {
    /// Threads that compute.
    pub threads: usize,
    /// The instruction set.
    pub isa: Isa,
    /// Round wherever the CUDA backend does, to measure what that costs without a GPU.
    pub round_like_cuda: bool,
}

impl Default for CpuOptions {
    /// A thread for each physical core that the process may use, and the best instruction set.
    fn default() -> Self {
        let allowed = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
        Self {
            threads: allowed.min(num_cpus::get_physical()),
            isa: Isa::detect(),
            round_like_cuda: false,
        }
    }
}

/// A model in main memory.
pub struct CpuBackend {
    pub(crate) info: ModelInfo,
    pub(crate) capacity: Capacity,
    pub(crate) ops: CpuOps,
    pub(crate) decoder: Decoder<CpuOps>,
    pub(crate) cache: KvCache,
    /// What the latest step sampled, for a step that was scheduled before that was known.
    sampled: HashMap<RequestId, TokenId>,
    finished: VecDeque<Vec<ChunkOutput>>,
    report: Option<LayerReport>,
}

impl CpuBackend {
    /// Loads the weights and reserves the KV pool.
    pub fn load(weights: &Weights, capacity: &Capacity, options: CpuOptions) -> Result<Self> {
        let CpuOptions { threads, isa, round_like_cuda } = options;
        let spec = weights.spec().clone();
        let layout = BlockLayout::new(&spec, capacity.block_size, capacity.kv_dtype);
        let block_bytes = layout.block_bytes();
        let groups = layout.groups();
        let blocks = capacity.blocks(block_bytes, groups, DEFAULT_KV)?;
        let cache = KvCache::new(layout, blocks).map_err(|error| {
            let size = Bytes(block_bytes.0.saturating_mul(blocks.into()));
            BackendError(format!("no memory for a KV cache (--kv-device) of {size}: {error}"))
        })?;
        let ops = CpuOps {
            isa,
            threads: Threads::new(threads).map_err(|e| BackendError(format!("no thread: {e}")))?,
            arena: Arena::default(),
            experts: RefCell::default(),
            round_like_cuda,
            kv_dtype: capacity.kv_dtype,
        };
        let decoder =
            Decoder::load(&ops, weights, capacity.kv_dtype, capacity.max_tokens, LOGIT_ROWS)?;
        let info = ModelInfo {
            device: format!("CPU ({}, {threads} threads)", isa.name()),
            spec,
            weights: decoder.stats(),
            kv_format: cache.layout.name(),
            block_size: capacity.block_size,
            groups,
            block_bytes,
            blocks,
        };
        Ok(Self {
            info,
            capacity: *capacity,
            ops,
            decoder,
            cache,
            sampled: HashMap::new(),
            finished: VecDeque::new(),
            report: None,
        })
    }

    fn forward(&mut self, batch: &Batch) -> Result<()> {
        self.info.check(batch, &self.capacity)?;
        let mut tokens = Vec::with_capacity(batch.tokens());
        for chunk in &batch.chunks {
            match &chunk.input {
                Input::Tokens(known) => tokens.extend(known),
                Input::Sampled => tokens.push(self.sampled[&chunk.request]),
                Input::Opaque => unreachable!("the check refuses a chunk without tokens"),
            }
        }
        let attention =
            AttentionBatch::new(&self.info.spec, &batch.chunks, self.ops.round_like_cuda);
        let (step, layers) = (CpuBatch { tokens, attention }, self.info.spec.layers.len());
        let report = |written| {
            self.report.iter().filter(|_| is_reported(written, layers)).for_each(|f| f(written));
            Ok(())
        };
        let rows = batch.tokens();
        self.decoder.forward(&self.ops, &step, rows, &mut self.cache, LastMlp::InPlace, report)
    }

    /// The logits of the first `rows` rows of the last forward pass.
    pub(crate) fn all_logits(&self, rows: usize) -> Result<Vec<f32>> {
        let rows: Vec<u32> = (0..rows as u32).collect();
        let mut all = Vec::with_capacity(rows.len() * self.info.spec.vocab);
        for rows in rows.chunks(LOGIT_ROWS) {
            self.with_logits(rows, |logits| all.extend_from_slice(logits))?;
        }
        Ok(all)
    }

    /// Calls `read` with the logits of at most [`LOGIT_ROWS`] rows of the last forward pass.
    fn with_logits(&self, rows: &[u32], read: impl FnOnce(&[f32])) -> Result<()> {
        let logits = self.decoder.logits(&self.ops, rows, rows.len(), LastMlp::InPlace)?;
        update("read-logits", rows.len(), logits, |logits| read(logits)).map_err(BackendError::new)
    }
}

impl Backend for CpuBackend {
    fn depth(&self) -> usize {
        1
    }

    fn report_layers(&mut self, report: LayerReport) {
        self.report = Some(report);
    }

    fn submit(&mut self, batch: &Batch) -> Result<()> {
        self.forward(batch)?;
        let (wanted, vocab, sampled) = (wanted(batch), self.info.spec.vocab, &self.sampled);
        let mut sampled_tokens = vec![None; wanted.len()];
        for (wanted, sampled_tokens) in
            wanted.chunks(LOGIT_ROWS).zip(sampled_tokens.chunks_mut(LOGIT_ROWS))
        {
            let rows: Vec<u32> = wanted.iter().map(|wanted| wanted.row as u32).collect();
            self.with_logits(&rows, |logits| {
                self.ops.threads.chunks(sampled_tokens, 1, |index, slot| {
                    let chunk = &batch.chunks[wanted[index].chunk];
                    let input = (chunk.input == Input::Sampled).then(|| sampled[&chunk.request]);
                    slot[0] = Some(sampler::sample(
                        &logits[index * vocab..][..vocab],
                        &wanted[index],
                        input,
                    ));
                });
            })?;
        }
        let outputs = assemble(batch.chunks.len(), &wanted, sampled_tokens.into_iter().flatten());
        self.sampled.clear();
        for (chunk, output) in batch.chunks.iter().zip(&outputs) {
            self.sampled
                .extend(output.sampled.as_ref().map(|sampled| (chunk.request, sampled.token)));
        }
        self.finished.push_back(outputs);
        Ok(())
    }

    fn collect(&mut self) -> Result<Vec<ChunkOutput>> {
        Ok(self.finished.pop_front().expect("a step was submitted"))
    }
}

impl Model for CpuBackend {
    fn info(&self) -> &ModelInfo {
        &self.info
    }

    fn device(&self) -> Arc<dyn Device> {
        Arc::new(MainMemory(self.cache.memory.clone()))
    }

    fn logits(&mut self, batch: &Batch) -> Result<Vec<f32>> {
        self.forward(batch)?;
        self.all_logits(batch.tokens())
    }
}
