//! What the messages of all APIs have in common: content parts, and the arguments of earlier calls.

use serde_json::{Map, Value};

use super::error::{ApiError, ApiResult};
use super::fields::{Fields, convert};
use super::surrogates;
use crate::chat::close_json;
use crate::frontend::{Message, Role};

/// A message with the text and the reasoning in `content`, which is a string or a list of parts.
pub(super) fn message(field: &str, role: Role, content: Value) -> ApiResult<Message> {
    let (content, reasoning) = match content {
        Value::Null if matches!(role, Role::Assistant | Role::Tool) => Default::default(),
        content => text_and_reasoning(field, content)?,
    };
    Ok(Message { reasoning, ..Message::new(role, content) })
}

/// The text in `content`, which may be absent.
pub(super) fn text(field: &str, content: Value) -> ApiResult<String> {
    Ok(message(field, Role::Tool, content)?.content)
}

fn text_and_reasoning(field: &str, content: Value) -> ApiResult<(String, String)> {
    let parts = match content {
        Value::String(text) => return Ok((text, String::new())),
        Value::Array(parts) => parts,
        _ => return Err(ApiError::invalid(field, "must be a string or a list of parts")),
    };
    let (mut texts, mut thoughts) = (Vec::new(), Vec::new());
    for (at, sent) in parts.into_iter().enumerate() {
        let (text, reasoning) = part(&format!("{field}[{at}]"), sent)?;
        texts.extend(text);
        thoughts.extend(reasoning);
    }
    Ok((texts.join("\n"), thoughts.join("\n")))
}

/// The text of one part, or its reasoning.
pub(super) fn part(field: &str, mut part: Value) -> ApiResult<(Option<String>, Option<String>)> {
    let (key, is_reasoning) = match part["type"].as_str() {
        None if part.is_string() => return Ok((convert(field, part)?, None)),
        Some("text" | "input_text" | "output_text" | "summary_text") => ("text", false),
        Some("refusal") => ("refusal", false),
        Some("thinking") => ("thinking", true),
        Some("reasoning" | "reasoning_text") => ("text", true),
        Some("redacted_thinking") => return Ok((None, None)),
        other => return Err(not_text(&format!("{field}.type"), other)),
    };
    // Mistral's clients have reasoning as a list of parts.
    let text = Some(text_and_reasoning(&format!("{field}.{key}"), part[key].take())?.0);
    Ok(if is_reasoning { (None, text) } else { (text, None) })
}

fn not_text(field: &str, kind: Option<&str>) -> ApiError {
    let is_named = |medium: &&str| kind.is_some_and(|kind| kind.contains(medium));
    match ["image", "audio", "video", "file", "document"].into_iter().find(is_named) {
        Some(medium) => {
            let problem = format!(
                "{medium} input is not supported: this server runs only the text part of a model"
            );
            ApiError::invalid(field, problem).with_code("unsupported_content")
        }
        None => ApiError::invalid(field, "this type of part is not supported; send text"),
    }
}

/// The arguments of an earlier call. A model wrote them, so it is no mistake of the client's if
/// their text is cut off or broken.
pub(super) fn arguments(
    field: &str,
    sent: Value,
    fields: &mut Fields,
) -> ApiResult<Map<String, Value>> {
    let object = match sent {
        Value::String(text) => {
            let text = surrogates::replace_lone(text.as_bytes());
            fields.parse_part(field, &close_json(&String::from_utf8_lossy(&text)))?
        }
        other => other,
    };
    Ok(convert::<Option<_>>(field, object)?.unwrap_or_default())
}
