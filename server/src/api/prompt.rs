//! Turns the text or the ids of a request into checked tokens.

use serde_json::Value;
use terrace_scheduler::TokenId;

use super::App;
use super::body::Fields;
use super::error::{ApiError, ApiResult};

pub(super) struct Prompt {
    pub(super) tokens: Vec<TokenId>,
    /// What they were made from, unless they were given as ids.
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

    /// Tokenizes the text of a field that must fit the context.
    pub(super) fn text_prompt(
        &self,
        field: &str,
        text: String,
        add_special_tokens: bool,
    ) -> ApiResult<Prompt> {
        let context = self.limits.max_model_len;
        // A prompt of moderate size is always counted, so that the error can give its true length.
        let huge = text.len() > 1 << 19;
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
        Ok(Prompt { tokens, text: Some(text) })
    }

    /// The `prompt` field: a text, a list of ids, or a list of either. `most` bounds the list.
    pub(super) fn take_prompts(&self, fields: &mut Fields, most: usize) -> ApiResult<Vec<Prompt>> {
        let add_special_tokens = fields.flag("add_special_tokens", true)?;
        let one = |value: Value| match value {
            Value::String(text) => self.text_prompt("prompt", text, add_special_tokens),
            Value::Array(ids) => {
                let id = |id: &Value| {
                    let token = id.as_u64().and_then(|id| id.try_into().ok());
                    token.ok_or_else(|| {
                        ApiError::invalid("prompt", format!("{id} is not a token id"))
                    })
                };
                let tokens = ids.iter().map(id).collect::<ApiResult<Vec<_>>>()?;
                self.check_tokens("prompt", &tokens)?;
                Ok(Prompt { tokens, text: None })
            }
            _ => Err(ApiError::invalid(
                "prompt",
                "must be a string, a list of token ids, or a list of those",
            )),
        };
        match fields.require("prompt")? {
            Value::Array(list) if list.first().is_some_and(|first| !first.is_number()) => {
                if list.len() > most {
                    return Err(ApiError::invalid(
                        "prompt",
                        format!("may list at most {most} prompts in this request"),
                    ));
                }
                list.into_iter().map(one).collect()
            }
            single => Ok(vec![one(single)?]),
        }
    }
}
