//! Reads a request of the Responses API.

use std::sync::Arc;

use serde_json::{Map, Value};

use super::input::Input;
use super::reply::{ResponseReply, Storage};
use super::tools;
use crate::api::app::App;
use crate::api::error::{ApiError, ApiResult};
use crate::api::fields::{Fields, convert};
use crate::api::{messages, params, structured_output, unsupported};
use crate::chat::PromptEnd;
use crate::frontend::{Conversation, GenerationRequest, Message, PreparedRequest, Role};

/// The fields that a response repeats as they were sent.
const ECHOED: [&str; 9] = [
    "instructions",
    "max_output_tokens",
    "metadata",
    "prompt_cache_key",
    "prompt_cache_retention",
    "reasoning",
    "temperature",
    "text",
    "top_p",
];

pub(super) fn take(
    app: &Arc<App>,
    input: Input,
    fields: &mut Fields,
) -> ApiResult<(PreparedRequest, ResponseReply)> {
    let mut echo: Map<_, _> =
        ECHOED.into_iter().map(|name| (name.into(), fields.peek(name).clone())).collect();
    let params = params::take_for_one(app, fields, "max_output_tokens", "stop")?;
    let is_stored = fields.flag("store", true)? && app.responses.is_on();
    echo.insert("store".into(), is_stored.into());
    echo.insert("previous_response_id".into(), input.previous_id.clone().into());
    let storage = is_stored.then(|| Storage {
        app: app.clone(),
        tenant: fields.tenant,
        previous_id: input.previous_id.clone(),
        input: input.own_items(),
    });

    let source_bytes = input.bytes;
    let (mut all, loaded) = input.into_messages(fields)?;
    if all.is_empty() {
        return Err(ApiError::invalid("input", "needs at least one item"));
    } else if let Some(text) =
        fields.take::<String>("instructions")?.filter(|text| !text.is_empty())
    {
        all.insert(0, Message::new(Role::System, text));
    }
    let (tools, names) = tools::take(fields, loaded, &mut echo)?;
    let conversation = Conversation {
        field: "input",
        source_bytes,
        messages: all,
        tools,
        effort: convert("reasoning.effort", take_part(fields, "reasoning", "effort")?)?,
        variables: messages::template_variables(fields)?,
        end: PromptEnd::NewAnswer,
        add_special_tokens: false,
    };
    let format = take_part(fields, "text", "format")?;
    let output = structured_output::take_with_format(fields, "text.format", format)?;
    let included: Vec<String> = fields.take("include")?.unwrap_or_default();
    if included.iter().any(|part| part.ends_with("logprobs")) {
        return Err(ApiError::invalid("include", "only the completion routes give logprobs"));
    }
    if fields.take::<Box<serde_json::value::RawValue>>("prompt")?.is_some() {
        return Err(ApiError::invalid(
            "prompt",
            "stored prompts are not supported; send `instructions`",
        ));
    }
    unsupported::refuse(fields)?;
    let request = GenerationRequest::chat(&app.frontend, conversation, output, params)?;
    Ok((request.prepare(&app.frontend)?, ResponseReply::new(&app.model, echo, names, storage)))
}

/// The value under `key` in the object `name`, whose other keys only tune a style.
fn take_part(fields: &mut Fields, name: &str, key: &str) -> ApiResult<Value> {
    let object: Option<Map<String, Value>> = fields.take(name)?;
    Ok(object.and_then(|mut object| object.swap_remove(key)).unwrap_or_default())
}
