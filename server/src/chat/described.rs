//! Writes as plain text what a template would drop: the list of tools, the calls or their results.
//! The messages have been checked.

use serde_json::{Value, json};

use super::format::CallFormat;
use super::turns::{append, content};
use crate::text::dumps;

/// Moves the calls of a message into its content.
pub(super) fn write_calls(format: CallFormat, message: &mut Value) {
    let calls = message.as_object_mut().and_then(|fields| fields.shift_remove("tool_calls"));
    let Some(Value::Array(calls)) = calls else { return };
    let calls = calls.iter().map(|call| {
        let function = &call["function"];
        (function["name"].as_str().unwrap_or_default(), format.arguments(&function["arguments"]))
    });
    append(message, "\n", &format.write(calls));
}

/// `messages` without the `tool` role.
pub(super) fn write_results(messages: Vec<Value>) -> Vec<Value> {
    let (mut plain, mut after_result) = (Vec::<Value>::new(), false);
    for message in messages {
        let is_result = message["role"] == "tool";
        if is_result {
            let text = format!("<tool_response>\n{}\n</tool_response>", content(&message));
            // Some templates insist that the user and the assistant take turns.
            match plain.last_mut().filter(|_| after_result) {
                Some(results) => append(results, "\n", &text),
                None => plain.push(json!({"role": "user", "content": text})),
            }
        } else {
            plain.push(message);
        }
        after_result = is_result;
    }
    plain
}

/// Puts the tools, and how to call them, at the start of the conversation.
pub(super) fn list_tools(
    format: CallFormat,
    tools: &[Value],
    messages: &mut Vec<Value>,
    takes_system: bool,
) {
    let list: Vec<_> = tools.iter().map(|tool| dumps(&tool["function"])).collect();
    let arguments =
        if format.is_json() { "{...}".into() } else { format.arguments(&json!({"KEY": "VALUE"})) };
    let (list, example) = (list.join("\n"), format.write([("NAME", arguments)]));
    let text = format!("You can call these tools:\n{list}\n\nTo call one, write:\n{example}");
    match &mut messages[0] {
        first if first["role"] == "system" => append(first, "\n\n", &text),
        _ if takes_system => messages.insert(0, json!({"role": "system", "content": text})),
        first => first["content"] = format!("{text}\n\n{}", content(first)).into(),
    }
}
