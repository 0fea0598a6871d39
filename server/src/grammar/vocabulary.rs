//! A model's tokens as llguidance wants them.

use std::sync::Arc;

use llguidance::toktrie::{TokRxInfo, TokTrie, TokenizerEnv};
use terrace_scheduler::TokenId;

use crate::Tokenizer;

pub(super) struct Vocabulary {
    tokenizer: Arc<Tokenizer>,
    trie: TokTrie,
}

impl Vocabulary {
    /// llguidance needs an end token and not every model has one, so one is added past `vocab`.
    pub(super) fn new(tokenizer: Arc<Tokenizer>, vocab: usize, eos_tokens: &[TokenId]) -> Self {
        let end = vocab as TokenId;
        let mut ends: Vec<_> = eos_tokens.iter().copied().filter(|&token| token < end).collect();
        ends.push(end);
        let word = |token| match tokenizer.is_special(token) || ends.contains(&token) {
            true => [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<{token}>").as_bytes()].concat(),
            false => tokenizer.bytes(token).to_vec(),
        };
        let words: Vec<_> = (0..=end).map(word).collect();
        let trie = TokTrie::from(&TokRxInfo::new(end + 1, end), &words).with_eos_tokens(&ends);
        Self { tokenizer, trie }
    }
}

impl TokenizerEnv for Vocabulary {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    /// Text that a grammar forces is spelled as the model has learnt it, unless the tokenizer
    /// would change it: by a leading space, by normalizing, or by reading a special token in it.
    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<TokenId> {
        self.trie.tokenize_with_greedy_fallback(bytes, |text| {
            let spells_it = |tokens: &Vec<TokenId>| {
                tokens.iter().flat_map(|&token| self.trie.token(token)).eq(text.as_bytes())
            };
            let tokens = self.tokenizer.encode(text, false).ok().filter(spells_it);
            tokens.unwrap_or_else(|| self.trie.greedy_tokenize(text.as_bytes()))
        })
    }
}
