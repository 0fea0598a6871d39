//! The forms in which a prompt can be sent, and the tokenizer that text needs.

use std::str::FromStr;

use terrace_traces::Invalid;

/// What prompts need of a model's tokenizer. Errors are messages for the user.
pub trait Tokenizer: Sync {
    /// One more than the highest token id.
    fn vocab_size(&self) -> u32;
    /// Whether `id` is a token that may stand in a prompt: one that exists and is not special.
    fn is_ordinary(&self, id: u32) -> bool;
    /// The text of `ids`.
    fn decode(&self, ids: &[u32]) -> Result<String, String>;
    /// The tokens of `text`, with the special ones that a completion gets if `add_special`.
    fn encode(&self, text: &str, add_special: bool) -> Result<Vec<u32>, String>;
    /// The prompt of a chat in which the user says `text` and the assistant is to answer.
    fn encode_chat(&self, text: &str) -> Result<Vec<u32>, String>;
}

/// How a prompt is sent to `/v1/completions`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PromptFormat {
    /// As token ids, which spares the server's tokenizer.
    Ids,
    /// As text.
    Text,
}

impl FromStr for PromptFormat {
    type Err = Invalid;

    fn from_str(word: &str) -> Result<Self, Invalid> {
        match word {
            "ids" => Ok(Self::Ids),
            "text" => Ok(Self::Text),
            _ => Err(Invalid(format!("{word:?} is neither ids nor text"))),
        }
    }
}
