//! The `prompt` field of the routes that take no conversation.

use std::sync::Arc;

use serde_json::value::RawValue;
use terrace_scheduler::TokenId;

use super::error::{ApiError, ApiResult};
use super::fields::{Fields, convert_raw, count_items};
use crate::frontend::{Frontend, Prompt};

/// A text, a list of ids, or a list of either. `most` bounds the list.
pub(super) fn take(
    frontend: &Frontend,
    fields: &mut Fields,
    most: usize,
) -> ApiResult<Vec<Prompt>> {
    let (name, add_special_tokens) = ("prompt", fields.flag("add_special_tokens", true)?);
    let one = |json: &RawValue| {
        let prompt = if json.get().starts_with('"') {
            frontend.text_prompt(name, convert_raw(name, json)?, add_special_tokens)?
        } else {
            let tokens: Vec<TokenId> = serde_json::from_str(json.get()).map_err(|error| {
                let expected = "must be a string, a list of token ids, or a list of those";
                ApiError::invalid(name, format!("{expected}: {error}"))
            })?;
            frontend.check_tokens(name, &tokens)?;
            Prompt { tokens: Arc::new(tokens), text: None }
        };
        Ok(frontend.within_context(name, prompt)?)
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
