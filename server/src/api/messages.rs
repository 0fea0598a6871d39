//! Reads the `messages` of a chat completion, with their tools and the template's variables.

use serde::Deserialize;
use serde_json::{Map, Value};

use super::error::{ApiError, ApiResult};
use super::fields::{Fields, convert};
use super::{content, tools};
use crate::chat::PromptEnd;
use crate::frontend::{Conversation, EarlierCall, Message, Role};

const ROLES: [(&str, Role); 5] = [
    ("system", Role::System),
    ("developer", Role::System),
    ("user", Role::User),
    ("assistant", Role::Assistant),
    ("tool", Role::Tool),
];
/// Variables that come from fields of their own.
const RESERVED: [&str; 5] =
    ["messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template"];

pub(super) fn conversation(
    messages: Vec<Map<String, Value>>,
    fields: &mut Fields,
) -> ApiResult<Conversation> {
    let messages = messages.into_iter().enumerate().map(|each| message(each, fields));
    Ok(Conversation {
        field: "messages",
        messages: messages.collect::<ApiResult<_>>()?,
        source_bytes: fields.body_bytes,
        tools: tools::take(fields)?,
        effort: fields.take("reasoning_effort")?,
        variables: template_variables(fields)?,
        end: prompt_end(fields)?,
        add_special_tokens: fields.flag("add_special_tokens", false)?,
    })
}

pub(super) fn template_variables(fields: &mut Fields) -> ApiResult<Map<String, Value>> {
    let name = "chat_template_kwargs";
    let variables: Map<String, Value> = fields.take(name)?.unwrap_or_default();
    match RESERVED.iter().find(|&&key| variables.contains_key(key)) {
        Some(key) => Err(ApiError::invalid(name, format!("may not set `{key}`"))),
        None => Ok(variables),
    }
}

pub(super) fn role(field: &str, sent: &Value) -> ApiResult<Role> {
    let known = ROLES.into_iter().find(|(name, _)| sent == name).map(|(_, role)| role);
    let names = || ROLES.map(|(name, _)| name).join(", ");
    known.ok_or_else(|| ApiError::invalid(field, format!("must be one of {}", names())))
}

fn prompt_end(fields: &mut Fields) -> ApiResult<PromptEnd> {
    let name = "continue_final_message";
    match (fields.flag(name, false)?, fields.take("add_generation_prompt")?) {
        (true, Some(true)) => {
            Err(ApiError::invalid(name, "cannot be used with `add_generation_prompt`"))
        }
        (true, _) => Ok(PromptEnd::Continued),
        (false, Some(false)) => Ok(PromptEnd::Closed),
        (false, _) => Ok(PromptEnd::NewAnswer),
    }
}

fn message(
    (index, mut extra): (usize, Map<String, Value>),
    fields: &mut Fields,
) -> ApiResult<Message> {
    let field = |name: &str| format!("messages[{index}].{name}");
    // Clients send an earlier answer back with its unused fields null.
    extra.retain(|_, value| !value.is_null());
    if let Some(name) = ["function_call", "audio"].iter().find(|&&key| extra.contains_key(key)) {
        return Err(ApiError::invalid(&field(name), "this field is not supported"));
    }
    let mut take = |key: &str| extra.shift_remove(key).unwrap_or_default();
    let role = role(&field("role"), &take("role"))?;
    let mut message = content::message(&field("content"), role, take("content"))?;
    let calls: Option<Vec<Value>> = convert(&field("tool_calls"), take("tool_calls"))?;
    for (at, sent) in calls.into_iter().flatten().enumerate() {
        message.calls.push(call(&field(&format!("tool_calls[{at}]")), sent, fields)?);
    }
    for key in ["thinking", "reasoning", "reasoning_content"] {
        if let Value::String(reasoning) = take(key)
            && !reasoning.is_empty()
        {
            message.reasoning = reasoning;
        }
    }
    Ok(Message { extra, ..message })
}

fn call(field: &str, call: Value, fields: &mut Fields) -> ApiResult<EarlierCall> {
    #[derive(Deserialize)]
    struct SentCall {
        id: Option<String>,
        function: SentFunction,
    }
    #[derive(Deserialize)]
    struct SentFunction {
        name: String,
        #[serde(default)]
        arguments: Value,
    }
    let SentCall { id, function: SentFunction { name, arguments } } = convert(field, call)?;
    let arguments = content::arguments(&format!("{field}.function.arguments"), arguments, fields)?;
    Ok(EarlierCall { id: id.unwrap_or_default(), name, arguments })
}
