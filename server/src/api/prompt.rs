//! Turns the text or the ids of a request into checked tokens.

use std::sync::Arc;

use serde_json::value::RawValue;
use terrace_scheduler::{Refusal, TokenId};

use super::app::App;
use super::error::{ApiError, ApiResult};
use super::fields::{Fields, convert_raw, count_items};

/// A text of up to this size is always tokenized, so that an error can give its true length.
pub(super) const MODERATE_TEXT_BYTES: usize = 512 << 10;
/// A longer one may have this many bytes for each token of the context. Prose and code have 3 to 5.
const MAX_BYTES_PER_TOKEN: usize = 16;

pub(super) struct Prompt {
    pub(super) tokens: Arc<Vec<TokenId>>,
    /// What they were made from, unless they were given as ids or it is no longer needed.
    pub(super) text: Option<String>,
}

impl App {
    pub(super) fn check_tokens(&self, field: &str, tokens: &[TokenId]) -> ApiResult<()> {
        match tokens.iter().find(|&&token| token as usize >= self.vocab) {
            Some(token) => Err(ApiError::invalid(
                field,
                format!("token id {token} is outside the vocabulary of {} tokens", self.vocab),
            )),
            None => Ok(()),
        }
    }

    /// The longest text of a prompt. Tokenizing takes about a hundred times its size in memory,
    /// however few tokens come of it.
    pub(super) fn max_text_bytes(&self) -> usize {
        self.limits.max_model_len.saturating_mul(MAX_BYTES_PER_TOKEN).max(MODERATE_TEXT_BYTES)
    }

    /// The error for a text that is longer than that.
    pub(super) fn text_too_long(&self, field: &str) -> ApiError {
        let (most, context) = (self.max_text_bytes(), self.limits.max_model_len);
        let problem = format!(
            "the prompt has over {most} bytes, the limit for the model's maximum context length of {context} tokens"
        );
        ApiError::invalid(field, problem).with_code("context_length_exceeded")
    }

    /// Tokenizes the text of a field that must fit the context.
    pub(super) fn text_prompt(
        &self,
        field: &str,
        text: String,
        add_special_tokens: bool,
    ) -> ApiResult<Prompt> {
        let context = self.limits.max_model_len;
        if text.len() > self.max_text_bytes() {
            return Err(self.text_too_long(field));
        }
        let huge = text.len() > MODERATE_TEXT_BYTES.max(context);
        if let Some(count) = huge.then(|| self.tokenizer.count_past(&text, context)).flatten() {
            let problem = format!(
                "the prompt has over {count} tokens, but the model's maximum context length is {context} tokens"
            );
            return Err(ApiError::invalid(field, problem).with_code("context_length_exceeded"));
        }
        let tokens = self
            .tokenizer
            .encode(&text, add_special_tokens)
            .map_err(|error| ApiError::invalid(field, error))?;
        self.check_tokens(field, &tokens)?;
        Ok(Prompt { tokens: Arc::new(tokens), text: Some(text) })
    }

    /// Refuses a prompt that is longer than the context.
    pub(super) fn within_context(&self, field: &str, prompt: Prompt) -> ApiResult<Prompt> {
        let context = self.limits.max_model_len;
        if prompt.tokens.len() > context {
            let refusal = Refusal::PromptTooLong { prompt: prompt.tokens.len(), context };
            return Err(ApiError::invalid(field, refusal).with_code("context_length_exceeded"));
        }
        Ok(prompt)
    }

    /// The `prompt` field: a text, a list of ids, or a list of either. `most` bounds the list.
    pub(super) fn take_prompts(&self, fields: &mut Fields, most: usize) -> ApiResult<Vec<Prompt>> {
        let (name, add_special_tokens) = ("prompt", fields.flag("add_special_tokens", true)?);
        let one = |json: &RawValue| {
            let prompt = if json.get().starts_with('"') {
                self.text_prompt(name, convert_raw(name, json)?, add_special_tokens)?
            } else {
                let tokens: Vec<TokenId> = serde_json::from_str(json.get()).map_err(|error| {
                    let expected = "must be a string, a list of token ids, or a list of those";
                    ApiError::invalid(name, format!("{expected}: {error}"))
                })?;
                self.check_tokens(name, &tokens)?;
                Prompt { tokens: Arc::new(tokens), text: None }
            };
            self.within_context(name, prompt)
        };
        let json: Box<RawValue> = fields.require(name)?;
        let items = json.get().strip_prefix('[').unwrap_or_default().trim_start();
        if !items.starts_with(['"', '[']) {
            return Ok(vec![one(&json)?]);
        } else if count_items(name, &json)? > most {
            let problem = format!("may list at most {most} prompts in this request");
            return Err(ApiError::invalid(name, problem));
        }
        convert_raw::<Vec<&RawValue>>(name, &json)?.into_iter().map(one).collect()
    }
}
