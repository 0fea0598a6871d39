//! Text to tokens and back.

mod pieces;
mod stream;
mod synthetic;
mod template;
mod tokenizer;

pub(crate) use stream::TextStream;
pub use tokenizer::{Tokenizer, TokenizerError};
