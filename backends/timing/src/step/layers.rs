//! The operations of a model's layers under a layout, and what each costs.

use terrace_spec::{Attention, Formats, GatedDeltaNet, Mixer, Mlp, Moe, WeightFormat};

use super::collectives::Collectives;
use super::load::Load;
use super::setup::Setup;
use crate::profile::{KernelSet, KernelWork, Op, Precision};
use crate::work::{Device, ExpertLayer, GroupedHeads, LatentHeads};
use crate::{KvFormat, ParallelLayout, Part, Parts, TimingError};

/// The kernels of a layer that no table measures: two norms, RoPE, the activation and the like.
const SMALL_KERNELS: f64 = 4.0;
const SMALL_KERNEL_S: f64 = 2e-6;
/// The bytes that those kernels move for each number of the residual stream.
const POINTWISE_BYTES: f64 = 16.0;

/// The time of some operations, and the least that the datasheet allows for them.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Bill {
    pub(super) parts: Parts,
    pub(super) floor: f64,
}

impl Bill {
    pub(super) fn add(&mut self, other: &Self, times: f64) {
        self.parts += other.parts * times;
        self.floor += other.floor * times;
    }

    /// Books `times` calls of a kernel, its arithmetic, traffic and side work each to a part.
    fn book(&mut self, kernel: &KernelSet, work: &KernelWork, times: f64, to: [Part; 3]) {
        let cost = kernel.cost(work);
        self.parts[Part::Launch] += times * cost.fixed;
        for (part, seconds) in to.into_iter().zip([cost.compute, cost.memory, cost.side]) {
            self.parts[part] += times * seconds;
        }
        self.floor += times * work.compute.max(work.memory);
    }
}

#[derive(Clone, Debug)]
pub(super) struct Layers {
    hidden: usize,
    vocab: usize,
    per_layer_input: usize,
    /// Each kind, and how many layers have it.
    mixers: Vec<(Mixer, usize)>,
    mlps: Vec<(Mlp, usize)>,
    formats: Formats,
    kv: KvFormat,
    layout: ParallelLayout,
    device: Device,
    /// By [`Precision`].
    linears: [KernelSet; 3],
    prefill: KernelSet,
    decode: KernelSet,
    experts: Option<KernelSet>,
    skew: f64,
    collectives: Collectives,
}

impl Layers {
    pub(super) fn new(setup: &Setup) -> Result<Self, TimingError> {
        let Setup { profile, model, formats, kv, layout, .. } = *setup;
        let device = Device::of(profile);
        let linear = |precision| profile.needed(Op::Product, precision, false);
        let is_latent =
            model.layers.iter().any(|layer| matches!(layer.mixer, Mixer::Latent { .. }));
        let attention = |latent, grouped| {
            let own = profile.choice(latent, kv.precision(), false).filter(|_| is_latent);
            own.map_or_else(|| profile.needed(grouped, kv.precision(), false), Ok)
        };
        let experts = |_| {
            let format = formats.feed_forward;
            profile.needed(Op::Experts, device.precision(format), device.unpacks(format))
        };
        Ok(Self {
            linears: [linear(Precision::Bf16)?, linear(Precision::Fp8)?, linear(Precision::Fp4)?],
            prefill: attention(Op::LatentPrefill, Op::PrefillAttention)?,
            decode: attention(Op::LatentDecode, Op::DecodeAttention)?,
            experts: model.experts().map(experts).transpose()?,
            skew: profile.expert_skew.value,
            collectives: Collectives::new(profile, setup.wiring)?,
            hidden: model.hidden,
            vocab: model.vocab,
            per_layer_input: model.per_layer_input,
            mixers: model.mixers(),
            mlps: model.mlps(),
            formats,
            kv,
            layout,
            device,
        })
    }

    /// Everything that a rank does with `tokens`, but for attention and the routed experts.
    pub(super) fn per_token(&self, tokens: f64) -> Bill {
        let (hidden, tp) = (self.hidden, self.layout.tp);
        let mut bill = Bill::default();
        for &(mixer, layers) in &self.mixers {
            for matrix in mixer.matrices(hidden, tp) {
                self.linear(&mut bill, tokens, matrix, self.formats.attention, layers);
            }
        }
        for &(mlp, layers) in &self.mlps {
            if let Some(Moe { experts, .. }) = mlp.moe() {
                self.linear(&mut bill, tokens, (experts, hidden), WeightFormat::Bf16, layers);
            }
            let inner = mlp.dense_width().div_ceil(tp);
            for matrix in [(2 * inner, hidden), (hidden, inner)].into_iter().filter(|_| inner > 0) {
                self.linear(&mut bill, tokens, matrix, self.formats.feed_forward, layers);
            }
        }
        let layers: usize = self.mlps.iter().map(|(_, layers)| layers).sum();
        if let width @ 1.. = self.per_layer_input {
            // The projection of the embedding, and then each layer's gate and down projection.
            let all = [
                ((layers * width, hidden), 1),
                ((width, hidden), layers),
                ((hidden, width), layers),
            ];
            for (matrix, times) in all {
                self.linear(&mut bill, tokens, matrix, WeightFormat::Bf16, times);
            }
        }
        let (layers, stream) = (layers as f64, tokens * hidden as f64);
        bill.parts[Part::Launch] += layers * SMALL_KERNELS * SMALL_KERNEL_S;
        bill.parts[Part::Pointwise] += layers * self.device.stream(POINTWISE_BYTES * stream).memory;
        bill.parts += self.collectives.all_reduce(tp, 2.0 * stream) * (2.0 * layers);
        bill
    }

    /// The logits of `rows` tokens.
    pub(super) fn head(&self, rows: f64) -> Bill {
        let (Self { vocab, hidden, .. }, tp) = (self, self.layout.tp);
        let mut bill = Bill::default();
        self.linear(&mut bill, rows, (vocab.div_ceil(tp), *hidden), WeightFormat::Bf16, 1);
        bill.parts += self.collectives.all_gather(tp, 2.0 * rows * *vocab as f64);
        bill
    }

    /// The attention of one rank.
    pub(super) fn attention(&self, load: &Load, bill: &mut Bill) {
        let (device, tp, kv) = (&self.device, self.layout.tp, self.kv);
        for (decodes, phase) in [(false, &load.prefill), (true, &load.decode)] {
            if phase.all.sequences == 0.0 {
                continue;
            }
            let (kernel, part) = match decodes {
                true => (&self.decode, Part::DecodeAttention),
                false => (&self.prefill, Part::PrefillAttention),
            };
            for &(mixer, layers) in &self.mixers {
                let heads = (mixer.heads() / tp) as f64;
                let (kernel, work) = match mixer {
                    Mixer::Attention(Attention { heads: sizes, window, .. }) => {
                        let kv_heads = sizes.kv.div_ceil(tp) as f64;
                        let heads = GroupedHeads { heads, kv_heads, head_dim: sizes.dim as f64 };
                        let seen = if window.is_some() { &phase.windowed } else { &phase.all };
                        let op = if decodes {
                            Device::decode_attention
                        } else {
                            Device::prefill_attention
                        };
                        (kernel, op(device, heads, seen, kv))
                    }
                    Mixer::Latent { kv_rank, nope_dim, rope_dim, value_dim, .. } => {
                        let [kv_rank, nope_dim, rope_dim, value_dim] =
                            [kv_rank, nope_dim, rope_dim, value_dim].map(|width| width as f64);
                        let heads = LatentHeads { heads, kv_rank, nope_dim, rope_dim, value_dim };
                        let op =
                            if decodes { Device::latent_decode } else { Device::latent_prefill };
                        (kernel, op(device, heads, &phase.all, kv))
                    }
                    Mixer::Linear(GatedDeltaNet { key_dim, value_dim, .. }) => {
                        let width = heads * value_dim as f64;
                        let state = width * key_dim as f64;
                        (&self.decode, device.linear_attention(state, width, &phase.all))
                    }
                };
                bill.book(kernel, &work, layers as f64, [part; 3]);
            }
        }
    }

    /// The routed experts of a worker with `tokens` in all, and `most` on its busiest rank.
    pub(super) fn routed(&self, tokens: f64, most: f64) -> Bill {
        let mut bill = Bill::default();
        let Some(kernel) = &self.experts else { return bill };
        let ParallelLayout { tp, dp, ep } = self.layout;
        for &(mlp, layers) in &self.mlps {
            let Some(Moe { experts, top_k, intermediate: inner, .. }) = mlp.moe() else { continue };
            let layer = ExpertLayer {
                hidden: self.hidden as f64,
                inner: inner.div_ceil(self.layout.expert_tp()) as f64,
                experts: experts as f64,
                active: top_k as f64,
                ep: ep as f64,
                format: self.formats.feed_forward,
            };
            let layers = layers as f64;
            let [mean, busiest] = layer.uneven_loads(tokens, self.skew).map(|load| {
                // After an all-to-all a device sees only the tokens that were sent to it.
                let seen = if dp > 1 { tokens.min(load.pairs) } else { tokens };
                self.device.experts(&layer, load, seen)
            });
            let to = [Part::ExpertProducts, Part::ExpertWeights, Part::ExpertProducts];
            bill.book(kernel, &mean, layers, to);
            let wait = kernel.cost(&busiest).total() - kernel.cost(&mean).total();
            bill.parts[Part::Imbalance] += layers * wait.max(0.0);
            if dp > 1 && ep > 1 {
                let width = match self.device.precision(layer.format) {
                    Precision::Bf16 => 2.0,
                    Precision::Fp8 => 1.0,
                    Precision::Fp4 => layer.format.bytes(),
                };
                let own = (most / tp as f64).ceil();
                bill.parts += self.collectives.to_experts_and_back(&layer, own, width) * layers;
            }
            if dp > 1 {
                // The devices that split an expert gather its tokens, and scatter their sums.
                let bytes = 2.0 * layer.hidden * tokens * (layer.destinations() + 1.0) / layer.ep;
                let gather = self.collectives.all_gather(self.layout.expert_tp(), bytes);
                bill.parts += gather * (2.0 * layers);
            }
        }
        bill
    }

    fn linear(
        &self,
        bill: &mut Bill,
        tokens: f64,
        (n, k): (usize, usize),
        format: WeightFormat,
        layers: usize,
    ) {
        let work = self.device.product(tokens, n as f64, k as f64, format);
        let kernel = &self.linears[self.device.precision(format) as usize];
        bill.book(kernel, &work, layers as f64, [Part::Products, Part::Weights, Part::Pointwise]);
    }
}
