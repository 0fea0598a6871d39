//! Gives templates earlier answers in the shape that they expect. The messages have been checked.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::harmony::{ANALYSIS, CHANNEL, COMMENTARY, END, FINAL, MESSAGE, START};
use super::turns::content;

/// Gives each call a message of its own, which its result follows.
pub(super) fn one_call_each(messages: Vec<Value>) -> Vec<Value> {
    let mut shaped = Vec::with_capacity(messages.len());
    let mut messages = messages.into_iter().peekable();
    while let Some(mut message) = messages.next() {
        let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut);
        let Some(calls) = calls.filter(|calls| calls.len() > 1).map(std::mem::take) else {
            shaped.push(message);
            continue;
        };
        let places: HashMap<_, _> =
            calls.iter().enumerate().map(|(at, call)| (call["id"].to_string(), at)).collect();
        let mut results = vec![Vec::new(); calls.len()];
        let following = std::iter::from_fn(|| messages.next_if(|next| next["role"] == "tool"));
        for (index, result) in following.enumerate() {
            let by_id = places.get(&result["tool_call_id"].to_string());
            let by_id = by_id.filter(|_| places.len() == calls.len());
            results[by_id.copied().unwrap_or(index.min(calls.len() - 1))].push(result);
        }
        let mut first = Some(message);
        for (call, results) in calls.into_iter().zip(results) {
            let mut message = first.take().unwrap_or(json!({"role": "assistant", "content": ""}));
            message["tool_calls"] = vec![call].into();
            shaped.push(message);
            shaped.extend(results);
        }
    }
    shaped
}

fn reasoning(message: &Value) -> &str {
    message["reasoning"].as_str().unwrap_or_default()
}

/// Harmony's template reads reasoning from `thinking`.
pub(super) fn message_for_harmony(message: &mut Value) {
    if message["role"] != "assistant" {
        return;
    }
    let (mut text, mut thinking) =
        (without_headers(content(message)), without_headers(reasoning(message)));
    if !text.is_empty() && !thinking.is_empty() && message["tool_calls"].is_array() {
        // It has no place for a preamble, and refuses content beside reasoning.
        let preamble = std::mem::take(&mut text);
        thinking += &format!("{END}{START}assistant{CHANNEL}{COMMENTARY}{MESSAGE}{preamble}");
    }
    message["content"] = text.into();
    if !thinking.is_empty() {
        message["thinking"] = thinking.into();
    }
}

/// The template refuses text that has these headers, as a string in a JSON answer can.
fn without_headers(text: &str) -> String {
    let spaced = |text: String, channel| {
        text.replace(
            &format!("{CHANNEL}{channel}{MESSAGE}"),
            &format!("{CHANNEL}{channel} {MESSAGE}"),
        )
    };
    [ANALYSIS, FINAL].into_iter().fold(text.into(), spaced)
}

/// Harmony's template joins a tool's description, and some defaults, to text, and fails unless they
/// are strings.
pub(super) fn tool_for_harmony(tool: &mut Value) {
    let function = &mut tool["function"];
    if !function["description"].is_string() {
        function["description"] = "".into();
    }
    let properties = function.pointer_mut("/parameters/properties").and_then(Value::as_object_mut);
    for property in properties.into_iter().flat_map(|all| all.values_mut()) {
        let is_joined = property.get("enum").or(property.get("oneOf")).is_some();
        if let Some(default) = property.get_mut("default").filter(|d| is_joined && !d.is_string()) {
            *default = default.to_string().into();
        }
    }
}

/// Gemma 4's template writes the content of a message after the results of its calls, and then ends
/// the turn without opening another. So that content becomes a message of its own, if the template
/// `joins_answers` into one turn. Its earlier revisions do not, and get it at the end of the reasoning.
pub(super) fn for_gemma(messages: Vec<Value>, joins_answers: bool) -> Vec<Value> {
    let mut shaped = Vec::with_capacity(messages.len());
    for mut message in messages {
        if message["tool_calls"].is_array() && !content(&message).trim().is_empty() {
            if joins_answers {
                let calls = message.as_object_mut().and_then(|all| all.shift_remove("tool_calls"));
                shaped.push(message);
                message = json!({"role": "assistant", "content": "", "tool_calls": calls});
            } else {
                let thought = format!("{}\n\n{}", reasoning(&message), content(&message));
                for (key, text) in [
                    ("reasoning", thought.trim()),
                    ("reasoning_content", thought.trim()),
                    ("content", ""),
                ] {
                    message[key] = text.into();
                }
            }
        }
        shaped.push(message);
    }
    shaped
}
