//! Turns the `prompt` or `messages` of a request into checked tokens.

use serde_json::{Map, Value};
use terrace_scheduler::TokenId;

use super::App;
use super::body::{Fields, convert};
use super::error::{ApiError, ApiResult};

const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];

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

    /// Renders the `messages` field, and says whether to add special tokens when encoding it.
    pub(super) fn render_messages(
        &self,
        messages: Vec<Map<String, Value>>,
        fields: &mut Fields,
    ) -> ApiResult<(String, bool)> {
        if messages.is_empty() {
            return Err(ApiError::invalid("messages", "needs at least one message"));
        }
        let messages =
            messages.into_iter().enumerate().map(normalize).collect::<ApiResult<Vec<_>>>()?;
        let text =
            self.tokenizer.render_chat(&messages, fields.flag("add_generation_prompt", true)?);
        Ok((
            text.map_err(|error| ApiError::invalid("messages", error))?,
            fields.flag("add_special_tokens", false)?,
        ))
    }
}

/// A message as templates expect it: with a role that they know, and its content as one string.
fn normalize((index, mut message): (usize, Map<String, Value>)) -> ApiResult<Value> {
    let field = |name: &str| format!("messages[{index}].{name}");
    let role = match message
        .get("role")
        .and_then(Value::as_str)
        .and_then(|role| ROLES.into_iter().find(|known| *known == role))
    {
        Some("developer") => "system",
        Some(role) => role,
        None => {
            return Err(ApiError::invalid(
                &field("role"),
                format!("must be one of {}", ROLES.join(", ")),
            ));
        }
    };
    let content = match message.get_mut("content").map(Value::take).unwrap_or_default() {
        Value::String(text) => text,
        Value::Null if role == "assistant" => String::new(),
        Value::Array(parts) => {
            let text = |(at, mut part): (usize, Value)| match part["type"] == "text" {
                true => convert(&field(&format!("content[{at}].text")), part["text"].take()),
                false => Err(ApiError::invalid(
                    &field(&format!("content[{at}].type")),
                    "only `text` parts are supported",
                )),
            };
            parts.into_iter().enumerate().map(text).collect::<ApiResult<Vec<String>>>()?.join("\n")
        }
        _ => {
            return Err(ApiError::invalid(
                &field("content"),
                "must be a string or a list of parts",
            ));
        }
    };
    // Clients send an earlier answer back with its unused fields set to null, and templates test
    // only whether a key is there.
    message.retain(|_, value| !value.is_null());
    message.extend([("role".into(), role.into()), ("content".into(), content.into())]);
    Ok(message.into())
}
