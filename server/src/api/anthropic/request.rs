//! Reads the conversation in a request of the Messages API.

use serde::Deserialize;
use serde_json::Value;

use crate::api::error::{ApiError, ApiResult};
use crate::api::fields::{Fields, convert};
use crate::api::tools::ToolList;
use crate::api::{content, messages, structured_output, tools};
use crate::chat::{Effort, PromptEnd};
use crate::frontend::{Conversation, EarlierCall, Message, Role, ToolChoice, Tools};
use crate::grammar::StructuredOutput;

/// Claude Code starts its system prompt with a block that is for Anthropic's billing. It differs
/// from request to request, so with it no prompt would hit the cache.
const BILLING_BLOCK: &str = "x-anthropic-billing-header";

#[derive(Deserialize)]
struct SentMessage {
    role: Value,
    content: Value,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct OutputConfig {
    effort: Option<Effort>,
    format: Value,
}

#[derive(Deserialize)]
struct ThinkingConfig {
    r#type: String,
}

#[derive(Deserialize)]
struct SentChoice {
    r#type: ChoiceType,
    name: Option<String>,
    disable_parallel_tool_use: Option<bool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum ChoiceType {
    Auto,
    Any,
    Tool,
    None,
}

/// The conversation, and any structured output with the field that asks for it.
pub(super) fn take(
    fields: &mut Fields,
) -> ApiResult<(Conversation, Option<(String, StructuredOutput)>)> {
    let mut all = Vec::from_iter(system(fields)?);
    let sent: Vec<SentMessage> = fields.require("messages")?;
    if sent.is_empty() {
        return Err(ApiError::invalid("messages", "needs at least one message"));
    }
    for (index, sent) in sent.into_iter().enumerate() {
        add_message(&format!("messages[{index}]"), sent, fields, &mut all)?;
    }
    // An answer at the end is the start of the one that is asked for.
    let is_started =
        all.last().is_some_and(|last| last.role == Role::Assistant && last.calls.is_empty());

    let OutputConfig { mut effort, format } = fields.take("output_config")?.unwrap_or_default();
    let mut variables = messages::template_variables(fields)?;
    if let Some(ThinkingConfig { r#type }) = fields.take("thinking")? {
        let is_on = r#type != "disabled";
        variables.entry("enable_thinking").or_insert(is_on.into());
        effort = if is_on { effort } else { Some(Effort::None) };
    }
    let output = match fields.take("output_format")? {
        Some(older) => structured_output::take_with_format(fields, "output_format", older)?,
        None => structured_output::take_with_format(fields, "output_config.format", format)?,
    };
    let conversation = Conversation {
        field: "messages",
        source_bytes: fields.body_bytes,
        messages: all,
        tools: take_tools(fields)?,
        effort,
        variables,
        end: if is_started { PromptEnd::Continued } else { PromptEnd::NewAnswer },
        add_special_tokens: false,
    };
    Ok((conversation, output))
}

fn system(fields: &mut Fields) -> ApiResult<Option<Message>> {
    let mut system: Value = fields.take("system")?.unwrap_or_default();
    if let Value::Array(blocks) = &mut system {
        blocks.retain(|block| {
            !block["text"].as_str().is_some_and(|text| text.starts_with(BILLING_BLOCK))
        });
    }
    let text = content::text("system", system)?;
    Ok((!text.is_empty()).then(|| Message::new(Role::System, text)))
}

/// Each result in it becomes a message of its own, before the rest.
fn add_message(
    field: &str,
    sent: SentMessage,
    fields: &mut Fields,
    all: &mut Vec<Message>,
) -> ApiResult<()> {
    let role = messages::role(&format!("{field}.role"), &sent.role)?;
    let blocks = match sent.content {
        text @ Value::String(_) => vec![text],
        list => convert(&format!("{field}.content"), list)?,
    };
    let (mut message, before) = (Message::new(role, String::new()), all.len());
    for (at, mut block) in blocks.into_iter().enumerate() {
        let field = format!("{field}.content[{at}]");
        let inner = |key: &str| format!("{field}.{key}");
        match block["type"].as_str() {
            Some("tool_use") => message.calls.push(EarlierCall {
                id: convert(&inner("id"), block["id"].take())?,
                name: convert(&inner("name"), block["name"].take())?,
                arguments: content::arguments(&inner("input"), block["input"].take(), fields)?,
            }),
            Some("tool_result") => all.push(Message::result(
                convert(&inner("tool_use_id"), block["tool_use_id"].take())?,
                content::text(&inner("content"), block["content"].take())?,
            )),
            _ => {
                let (text, reasoning) = content::part(&field, block)?;
                let part = Message::new(role, text.unwrap_or_default());
                message.append(Message { reasoning: reasoning.unwrap_or_default(), ..part });
            }
        }
    }
    let has_only_results = all.len() > before && message.content.is_empty();
    match all.last_mut().filter(|last| last.role == Role::Assistant && role == Role::Assistant) {
        Some(last) => last.append(message),
        None if has_only_results => {}
        None => all.push(message),
    }
    Ok(())
}

fn take_tools(fields: &mut Fields) -> ApiResult<Tools> {
    let mut list = ToolList::default();
    for (field, tool) in tools::sent(fields)? {
        if !tool["type"].is_null() && tool["type"] != "custom" {
            let problem = "only tools with an `input_schema` of their own are supported";
            return Err(ApiError::invalid(&format!("{field}.type"), problem));
        }
        list.add_flat(&field, &tool, "input_schema")?;
    }
    let Some(sent) = fields.take::<SentChoice>("tool_choice")? else {
        return list.choose(ToolChoice::Auto, true);
    };
    let choice = match sent.r#type {
        ChoiceType::Auto => ToolChoice::Auto,
        ChoiceType::Any => ToolChoice::Required,
        ChoiceType::Tool => ToolChoice::Named(sent.name.unwrap_or_default()),
        ChoiceType::None => ToolChoice::None,
    };
    list.choose(choice, sent.disable_parallel_tool_use != Some(true))
}
