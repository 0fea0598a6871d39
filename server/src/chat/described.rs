//! Tools for a model whose template knows none, and would drop them: the list, the calls and their
//! results all become plain text.

use serde_json::{Value, json};

use super::ChatFormat;
use crate::text::dumps;

/// `messages`, which have been checked, without tool calls and without the `tool` role.
pub(super) fn rewrite(format: &ChatFormat, messages: Vec<Value>, tools: &[Value]) -> Vec<Value> {
    let (mut plain, mut after_result) = (Vec::<Value>::new(), false);
    for mut message in messages {
        let is_result = message["role"] == "tool";
        let calls = message.as_object_mut().and_then(|fields| fields.shift_remove("tool_calls"));
        for call in calls.iter().filter_map(Value::as_array).flatten() {
            let function = &call["function"];
            let (before, after) = format.calls.frame(function["name"].as_str().unwrap_or_default());
            append(
                &mut message,
                "\n",
                &format!("{before}{}{after}", dumps(&function["arguments"])),
            );
        }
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
    if !tools.is_empty() {
        let list = describe(format, tools);
        match &mut plain[0] {
            first if first["role"] == "system" => append(first, "\n\n", &list),
            _ if format.takes_system => plain.insert(0, json!({"role": "system", "content": list})),
            first => first["content"] = format!("{list}\n\n{}", content(first)).into(),
        }
    }
    plain
}

fn describe(format: &ChatFormat, tools: &[Value]) -> String {
    let list: Vec<_> = tools.iter().map(|tool| dumps(&tool["function"])).collect();
    let (before, after) = format.calls.frame("NAME");
    format!(
        "You can call these tools:\n{}\n\nTo call one, write:\n{before}{{...}}{after}",
        list.join("\n")
    )
}

fn content(message: &Value) -> &str {
    message["content"].as_str().unwrap_or_default()
}

fn append(message: &mut Value, separator: &str, text: &str) {
    if let Value::String(content) = &mut message["content"] {
        content.push_str(if content.is_empty() { "" } else { separator });
        content.push_str(text);
    }
}
