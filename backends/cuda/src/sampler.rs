//! Asks the device's sampler for tokens and logprobs, and reads its answers.

use bytemuck::{Pod, Zeroable};
use terrace_model::sampler::{adjustments, is_greedy, uniform};
use terrace_model::{Result, Want, Wanted};
use terrace_scheduler::{Logprobs, SampledToken, TokenId};

use crate::launch::{Grid, Kernels, arguments};
use crate::memory::{Address, Buffer};
use crate::packet::{Packet, Section};

/// The most alternatives listed beside a token.
pub(crate) const MAX_TOP: usize = terrace_scheduler::MAX_TOP_LOGPROBS;

/// `SamplerInput` in `sample.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct SamplerInput {
    target: i32,
    top: i32,
    sharpness: f32,
    min_p: f32,
    top_k: i32,
    top_p: f32,
    uniform: f32,
    first_adjustment: i32,
    adjustments: i32,
    mask: i32,
}

/// `SamplerOutput` in `common.cu`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct SamplerOutput {
    pub(crate) token: TokenId,
    logprob: f32,
    top_tokens: [TokenId; MAX_TOP],
    top_logprobs: [f32; MAX_TOP],
}

impl SamplerOutput {
    pub(crate) fn sampled_token(&self, wanted: &Wanted, vocab: usize) -> SampledToken {
        let logprobs = wanted.top().map(|top| Logprobs {
            logprob: self.logprob,
            top: self.top_tokens.into_iter().zip(self.top_logprobs).take(top.min(vocab)).collect(),
        });
        SampledToken { token: self.token, logprobs }
    }
}

/// The sections of a packet that the sampler reads.
pub(crate) struct SamplerSections {
    inputs: Section,
    adjustments: Section,
    masks: Section,
}

impl SamplerSections {
    /// `sampled` gives the input of a row's chunk, if the step before sampled it and a penalty
    /// needs it.
    pub(crate) fn pack(
        packet: &mut Packet,
        wanted: &[Wanted],
        vocab: usize,
        mut sampled: impl FnMut(&Wanted) -> Result<Option<TokenId>>,
    ) -> Result<Self> {
        let (mut inputs, mut changes) = (Vec::with_capacity(wanted.len()), Vec::new());
        let mut masks = Vec::new();
        for wanted in wanted {
            let top = wanted.top().map_or(-1, |top| top.min(vocab).min(MAX_TOP) as i32);
            inputs.push(match &wanted.want {
                Want::PromptLogprob { target, .. } => {
                    SamplerInput { target: *target as i32, top, ..SamplerInput::zeroed() }
                }
                Want::Sample(sample) => {
                    let (sampling, first) = (&sample.sampling, changes.len());
                    changes.extend(adjustments(sample, sampled(wanted)?));
                    let mask = sample.mask.as_ref().map_or(-1, |mask| {
                        let start = masks.len();
                        masks.extend(mask.words());
                        masks.resize(start + vocab.div_ceil(32), 0_u32);
                        start as i32
                    });
                    SamplerInput {
                        target: -1,
                        top,
                        sharpness: if is_greedy(sampling) {
                            0.0
                        } else {
                            sampling.temperature.recip()
                        },
                        min_p: sampling.min_p,
                        top_k: sampling.top_k.filter(|&k| k < vocab).unwrap_or(0) as i32,
                        top_p: sampling.top_p,
                        uniform: uniform(sampling.seed, wanted.position),
                        first_adjustment: first as i32,
                        adjustments: (changes.len() - first) as i32,
                        mask,
                    }
                }
            });
        }
        Ok(Self {
            inputs: packet.push(&inputs),
            adjustments: packet.push(&changes),
            masks: packet.push(&masks),
        })
    }

    /// Samples the rows in `range` from the top rows of `logits`, into the same range of `results`.
    ///
    /// # Safety
    /// The packet must be at `base`, its tokens in the vocabulary, and both buffers large enough.
    pub(crate) unsafe fn sample(
        &self,
        kernels: &Kernels,
        base: Address,
        range: std::ops::Range<usize>,
        logits: &Buffer,
        results: &Buffer,
    ) -> Result<()> {
        let inputs = self.inputs.address(base).at::<SamplerInput>(range.start);
        let (changes, results) =
            (self.adjustments.address(base), results.address.at::<SamplerOutput>(range.start));
        // SAFETY: by the contract above.
        unsafe {
            kernels.launch(
                "sample",
                Grid::new(range.len(), 1, 1024),
                arguments![logits.address, inputs, changes, self.masks.address(base), results],
            )
        }
    }
}
