//! Gives the templates of gpt-oss and Gemma 4 earlier answers in the shape that they expect. The
//! messages have been checked.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::harmony::{ANALYSIS, CHANNEL, COMMENTARY, END, FINAL, MESSAGE, START};
use super::turns::content;

/// Harmony's template reads reasoning from `thinking`, writes only the first call of a message, and
/// names a result after the call before it. So each call gets a message, which its result follows.
pub(super) fn for_harmony(messages: Vec<Value>) -> Vec<Value> {
    let mut shaped = Vec::with_capacity(messages.len());
    let mut messages = messages.into_iter().peekable();
    while let Some(mut message) = messages.next() {
        if message["role"] != "assistant" {
            shaped.push(message);
            continue;
        }
        let mut text = without_headers(content(&message));
        let mut thinking = without_headers(message["reasoning"].as_str().unwrap_or_default());
        let Value::Array(calls) = message["tool_calls"].take() else {
            shaped.push(assistant(text, thinking));
            continue;
        };
        if !text.is_empty() && !thinking.is_empty() {
            // The template has no place for a preamble, and refuses content beside reasoning.
            let preamble = std::mem::take(&mut text);
            thinking += &format!("{END}{START}assistant{CHANNEL}{COMMENTARY}{MESSAGE}{preamble}");
        }
        let places: HashMap<_, _> =
            calls.iter().enumerate().map(|(at, call)| (call["id"].to_string(), at)).collect();
        let mut results = vec![Vec::new(); calls.len()];
        let following = std::iter::from_fn(|| messages.next_if(|next| next["role"] == "tool"));
        for (index, result) in following.enumerate() {
            let by_id = places.get(&result["tool_call_id"].to_string());
            let by_id = by_id.filter(|_| places.len() == calls.len());
            results[by_id.copied().unwrap_or(index.min(calls.len() - 1))].push(result);
        }
        let mut first = Some(assistant(text, thinking));
        for (call, results) in calls.into_iter().zip(results) {
            let mut message =
                first.take().unwrap_or_else(|| assistant(String::new(), String::new()));
            message["tool_calls"] = vec![call].into();
            shaped.push(message);
            shaped.extend(results);
        }
    }
    shaped
}

fn assistant(content: String, thinking: String) -> Value {
    let mut message = json!({"role": "assistant", "content": content});
    if !thinking.is_empty() {
        message["thinking"] = thinking.into();
    }
    message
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
/// the turn without opening another. As a message of its own, content stays where the model wrote it.
pub(super) fn for_gemma(messages: Vec<Value>) -> Vec<Value> {
    let split = |mut message: Value| {
        let has_text = !content(&message).trim().is_empty();
        let fields = message.as_object_mut().filter(|_| has_text);
        let calls = fields.and_then(|fields| fields.shift_remove("tool_calls"));
        let calls =
            calls.map(|calls| json!({"role": "assistant", "content": "", "tool_calls": calls}));
        [message].into_iter().chain(calls)
    };
    messages.into_iter().flat_map(split).collect()
}
