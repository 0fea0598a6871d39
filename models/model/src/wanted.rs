//! Which rows of a batch need logits, and how their results go back to its chunks.

use std::sync::Arc;

use terrace_scheduler::{Batch, ChunkOutput, Input, SampledToken, SamplingMetadata, TokenId};

/// What to do with a row's logits.
#[derive(Clone, Debug)]
pub enum Want {
    /// Give the logprob of a prompt's token.
    PromptLogprob {
        /// The token.
        target: TokenId,
        /// How many alternatives to list.
        top: usize,
    },
    /// Sample the next token.
    Sample(SamplingMetadata),
}

/// A row whose logits are needed.
#[derive(Clone, Debug)]
pub struct Wanted {
    /// The index of its chunk.
    pub chunk: usize,
    /// Its index among the batch's tokens.
    pub row: usize,
    /// Its position in its sequence.
    pub position: usize,
    /// What for.
    pub want: Want,
    /// The draft token at the next position. Later rows of the chunk count only if it is sampled.
    pub guess: Option<TokenId>,
}

impl Wanted {
    /// How many alternatives to list, if logprobs are to be reported.
    pub fn top(&self) -> Option<usize> {
        match &self.want {
            Want::PromptLogprob { top, .. } => Some(*top),
            Want::Sample(sample) => sample.sampling.logprobs,
        }
    }
}

/// The rows of `batch` that need logits, in order.
pub fn wanted(batch: &Batch) -> Vec<Wanted> {
    let mut rows = Vec::new();
    let mut first_row = 0;
    for (index, chunk) in batch.chunks.iter().enumerate() {
        let at = |position: usize, want, guess| Wanted {
            chunk: index,
            row: first_row + position - chunk.start,
            position,
            want,
            guess,
        };
        if let Some(asked) = &chunk.prompt_logprobs {
            let targets = asked.targets.iter().zip(asked.start..);
            rows.extend(
                targets.map(|(&target, p)| {
                    at(p, Want::PromptLogprob { target, top: asked.top }, None)
                }),
            );
        }
        if let Some(sample) = &chunk.sample {
            let known = chunk.len - chunk.draft_len();
            let guesses = if let Input::Tokens(all) = &chunk.input { &all[known..] } else { &[] };
            let last = chunk.start + known - 1;
            rows.push(at(last, Want::Sample(sample.clone()), guesses.first().copied()));
            // Each is asked for as the step after that guess would ask.
            for count in 1..=guesses.len() {
                let lengthen =
                    |known: &Arc<Vec<_>>| [&known[..], &guesses[..count]].concat().into();
                let sample = SamplingMetadata {
                    history: sample.history.as_ref().map(lengthen),
                    mask: chunk.draft.as_ref().and_then(|it| it.masks.get(count - 1)).cloned(),
                    ..sample.clone()
                };
                rows.push(at(last + count, Want::Sample(sample), guesses.get(count).copied()));
            }
        }
        first_row += chunk.len;
    }
    rows
}

/// Sorts the results for `wanted` into the outputs of `chunks` chunks. Those after a rejected guess
/// are dropped.
pub fn assemble(
    chunks: usize,
    wanted: &[Wanted],
    sampled_tokens: impl IntoIterator<Item = SampledToken>,
) -> Vec<ChunkOutput> {
    let mut outputs = vec![ChunkOutput::default(); chunks];
    for (wanted, sampled) in wanted.iter().zip(sampled_tokens) {
        let output = &mut outputs[wanted.chunk];
        match wanted.want {
            Want::PromptLogprob { .. } => output.prompt_logprobs.push(sampled),
            Want::Sample(_) if output.sampled.is_some() => {}
            Want::Sample(_) if wanted.guess == Some(sampled.token) => output.accepted.push(sampled),
            Want::Sample(_) => output.sampled = Some(sampled),
        }
    }
    outputs
}
