//! Turns the text or the ids of a request into checked tokens.

use std::sync::Arc;

use terrace_scheduler::{Refusal, TokenId};

use super::error::{RequestError, RequestResult};
use super::state::Frontend;

/// A text of up to this size is always tokenized, so that an error can give its true length.
pub(crate) const MODERATE_TEXT_BYTES: usize = 512 << 10;
/// A longer one may have this many bytes for each token of the context. Prose and code have 3 to 5.
const MAX_BYTES_PER_TOKEN: usize = 16;

pub(crate) struct Prompt {
    pub(crate) tokens: Arc<Vec<TokenId>>,
    /// What they were made from, unless they were given as ids or it is no longer needed.
    pub(crate) text: Option<String>,
}

impl Frontend {
    pub(crate) fn check_tokens(&self, field: &str, tokens: &[TokenId]) -> RequestResult<()> {
        match tokens.iter().find(|&&token| token as usize >= self.vocab) {
            Some(token) => Err(RequestError::invalid(
                field,
                format!("token id {token} is outside the vocabulary of {} tokens", self.vocab),
            )),
            None => Ok(()),
        }
    }

    /// The longest text of a prompt. Tokenizing takes about a hundred times its size in memory,
    /// however few tokens come of it.
    pub(crate) fn max_text_bytes(&self) -> usize {
        self.limits.max_model_len.saturating_mul(MAX_BYTES_PER_TOKEN).max(MODERATE_TEXT_BYTES)
    }

    /// The error for a text that is longer than that.
    pub(crate) fn text_too_long(&self, field: &str) -> RequestError {
        let (most, context) = (self.max_text_bytes(), self.limits.max_model_len);
        let problem = format!(
            "the prompt has over {most} bytes, the limit for the model's maximum context length of {context} tokens"
        );
        RequestError::invalid(field, problem).with_code("context_length_exceeded")
    }

    /// Tokenizes the text of a field that must fit the context.
    pub(crate) fn text_prompt(
        &self,
        field: &str,
        text: String,
        add_special_tokens: bool,
    ) -> RequestResult<Prompt> {
        let context = self.limits.max_model_len;
        if text.len() > self.max_text_bytes() {
            return Err(self.text_too_long(field));
        }
        let huge = text.len() > MODERATE_TEXT_BYTES.max(context);
        if let Some(count) = huge.then(|| self.tokenizer.count_past(&text, context)).flatten() {
            let problem = format!(
                "the prompt has over {count} tokens, but the model's maximum context length is {context} tokens"
            );
            return Err(RequestError::invalid(field, problem).with_code("context_length_exceeded"));
        }
        let tokens = self
            .tokenizer
            .encode(&text, add_special_tokens)
            .map_err(|error| RequestError::invalid(field, error))?;
        self.check_tokens(field, &tokens)?;
        Ok(Prompt { tokens: Arc::new(tokens), text: Some(text) })
    }

    /// Refuses a prompt that is longer than the context.
    pub(crate) fn within_context(&self, field: &str, prompt: Prompt) -> RequestResult<Prompt> {
        let context = self.limits.max_model_len;
        if prompt.tokens.len() > context {
            let refusal = Refusal::PromptTooLong { prompt: prompt.tokens.len(), context };
            return Err(RequestError::invalid(field, refusal).with_code("context_length_exceeded"));
        }
        Ok(prompt)
    }
}
