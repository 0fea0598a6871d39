//! Which rows of a batch need logits, and how their results go back to its chunks.

use terrace_scheduler::{Batch, ChunkOutput, SampledToken, SamplingMetadata, TokenId};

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
        let at = |position: usize, want| Wanted {
            chunk: index,
            row: first_row + position - chunk.start,
            position,
            want,
        };
        if let Some(asked) = &chunk.prompt_logprobs {
            let targets = asked.targets.iter().zip(asked.start..);
            rows.extend(
                targets.map(|(&target, p)| at(p, Want::PromptLogprob { target, top: asked.top })),
            );
        }
        let last = chunk.start + chunk.len - 1;
        rows.extend(chunk.sample.clone().map(|sample| at(last, Want::Sample(sample))));
        first_row += chunk.len;
    }
    rows
}

/// Sorts the results for `wanted` into the outputs of `chunks` chunks.
pub fn assemble(
    chunks: usize,
    wanted: &[Wanted],
    sampled_tokens: impl IntoIterator<Item = SampledToken>,
) -> Vec<ChunkOutput> {
    let mut outputs = vec![ChunkOutput::default(); chunks];
    for (wanted, sampled) in wanted.iter().zip(sampled_tokens) {
        match wanted.want {
            Want::PromptLogprob { .. } => outputs[wanted.chunk].prompt_logprobs.push(sampled),
            Want::Sample(_) => outputs[wanted.chunk].sampled = Some(sampled),
        }
    }
    outputs
}
