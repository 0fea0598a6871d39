//! The words of a request, for a replay that sends them.

use std::sync::Arc;

/// What a request asked, as JSON for OpenAI's chat or completions API.
///
/// The turns of a conversation repeat its messages and tools, and share one copy of each.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Text {
    /// Its prompt.
    pub prompt: TextPrompt,
    /// An object with its tools, its response format and how it samples.
    pub fields: Arc<str>,
}

/// The prompt of a [`Text`].
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum TextPrompt {
    /// The messages of a chat, an object each. There is at least one.
    Messages(Vec<Arc<str>>),
    /// A string, or a list of token ids.
    Completion(Arc<str>),
}
