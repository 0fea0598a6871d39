//! The outputs of a step that computed nothing.

use terrace_scheduler::{Chunk, ChunkOutput, Input, Logprobs, Pick, TokenId};

/// Tokenizers keep bytes and special tokens at the ends of the vocabulary, and plain words here.
const WORDS: std::ops::Range<usize> = 1000..2000;

/// Words in turn, each of which a model that knows nothing finds as likely as any other.
pub(super) fn output(chunk: &Chunk, vocab: usize) -> ChunkOutput {
    let word = |position: usize| ((WORDS.start + position % WORDS.len()) % vocab) as TokenId;
    let pick = |token: TokenId, top: Option<usize>| {
        let logprobs = top.map(|top| {
            let logprob = -(vocab as f32).ln();
            let others = (token as usize..).map(|id| ((id % vocab) as TokenId, logprob));
            Logprobs { logprob, top: others.take(top).collect() }
        });
        Pick { token, logprobs }
    };
    let scored = chunk
        .score
        .as_ref()
        .map(|score| score.targets.iter().map(|&target| pick(target, Some(score.top))).collect());
    let drawn = chunk.draw.as_ref().map(|draw| match chunk.input {
        Input::Opaque => pick(0, None),
        _ => {
            let is_allowed = |word: &TokenId| draw.mask.as_ref().is_none_or(|m| !m.bans(*word));
            let words = (chunk.start + chunk.len..).take(WORDS.len()).map(word);
            // A grammar may allow no word. The last token that it allows is seldom a blank.
            let mut words = words.chain((0..vocab as TokenId).rev());
            pick(words.find(is_allowed).unwrap_or(0), draw.sampling.logprobs)
        }
    });
    ChunkOutput { scored: scored.unwrap_or_default(), drawn }
}
