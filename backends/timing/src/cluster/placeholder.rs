//! The outputs of a step that computed nothing.

use terrace_scheduler::{Chunk, ChunkOutput, Input, Logprobs, SampledToken, TokenId};

/// Tokenizers keep bytes and special tokens at the ends of the vocabulary, and plain words here.
const WORDS: std::ops::Range<usize> = 1000..2000;

/// Words in turn, each of which a model that knows nothing finds as likely as any other. Up to
/// `accepted` tokens of a draft are taken to be right.
pub(super) fn output(chunk: &Chunk, vocab: usize, accepted: usize) -> ChunkOutput {
    let word = |position: usize| ((WORDS.start + position % WORDS.len()) % vocab) as TokenId;
    let output_for = |token: TokenId, top: Option<usize>| {
        let logprobs = top.map(|top| {
            let logprob = -(vocab as f32).ln();
            let others = (token as usize..).map(|id| ((id % vocab) as TokenId, logprob));
            Logprobs { logprob, top: others.take(top).collect() }
        });
        SampledToken { token, logprobs }
    };
    let prompt_logprobs = chunk.prompt_logprobs.as_ref().map(|asked| {
        asked.targets.iter().map(|&target| output_for(target, Some(asked.top))).collect()
    });
    let sampled = chunk.sample.as_ref().map(|sample| match chunk.input {
        Input::Opaque => output_for(0, None),
        _ => {
            let is_allowed = |word: &TokenId| sample.mask.as_ref().is_none_or(|m| !m.bans(*word));
            let words = (chunk.start + chunk.len..).take(WORDS.len()).map(word);
            // A grammar may allow no word. The last token that it allows is seldom a blank.
            let mut words = words.chain((0..vocab as TokenId).rev());
            output_for(words.find(is_allowed).unwrap_or(0), sample.sampling.logprobs)
        }
    });
    let accepted = match &chunk.draft {
        Some(draft) => vec![output_for(0, None); accepted.min(draft.len)],
        None => Vec::new(),
    };
    ChunkOutput { prompt_logprobs: prompt_logprobs.unwrap_or_default(), accepted, sampled }
}
