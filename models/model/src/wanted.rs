//! Which rows of a batch need logits, and how their results go back to its chunks.

use terrace_scheduler::{Batch, ChunkOutput, Draw, Pick, TokenId};

/// What to do with a row's logits.
#[derive(Clone, Debug)]
pub enum Want {
    /// Rate a given token.
    Score {
        /// The token.
        target: TokenId,
        /// How many alternatives to list.
        top: usize,
    },
    /// Draw a token.
    Draw(Draw),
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
            Want::Score { top, .. } => Some(*top),
            Want::Draw(draw) => draw.sampling.logprobs,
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
        if let Some(score) = &chunk.score {
            let targets = score.targets.iter().zip(score.start..);
            rows.extend(targets.map(|(&target, p)| at(p, Want::Score { target, top: score.top })));
        }
        let last = chunk.start + chunk.len - 1;
        rows.extend(chunk.draw.clone().map(|draw| at(last, Want::Draw(draw))));
        first_row += chunk.len;
    }
    rows
}

/// Sorts the picks for `wanted` into the outputs of `chunks` chunks.
pub fn assemble(
    chunks: usize,
    wanted: &[Wanted],
    picks: impl IntoIterator<Item = Pick>,
) -> Vec<ChunkOutput> {
    let mut outputs = vec![ChunkOutput::default(); chunks];
    for (wanted, pick) in wanted.iter().zip(picks) {
        match wanted.want {
            Want::Score { .. } => outputs[wanted.chunk].scored.push(pick),
            Want::Draw(_) => outputs[wanted.chunk].drawn = Some(pick),
        }
    }
    outputs
}
