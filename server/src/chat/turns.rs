//! Puts the roles of a conversation in an order that its template takes. The messages have been
//! checked.

use serde_json::{Value, json};

/// The text of a turn that a template needs and that nobody wrote. Some refuse an empty one.
const FILLER: &str = "...";

/// What a template demands of the order of roles.
#[derive(Clone, Copy, Debug)]
pub(super) struct TurnRules {
    /// Whether it shows a system message at the start.
    pub(super) takes_system: bool,
    pub(super) refuses_system: bool,
    /// Whether it refuses or drops one anywhere else.
    pub(super) loses_later_system: bool,
    /// Whether the user and the assistant must take turns.
    pub(super) alternates: bool,
    /// Whether the user may not speak right after a tool's result.
    pub(super) needs_answer_to_results: bool,
}

impl TurnRules {
    /// No step changes a turn that the assistant has answered, so the prompt keeps its prefix.
    pub(super) fn apply(self, messages: Vec<Value>) -> Vec<Value> {
        let filler = |role: &str| json!({"role": role, "content": FILLER});
        let mut turns = Vec::<Value>::with_capacity(messages.len());
        for mut message in messages {
            let last_role = turns.last().map(|last| last["role"].clone()).unwrap_or_default();
            let is_at_start = turns.is_empty() || last_role == "system";
            if message["role"] == "system"
                && (self.refuses_system || self.loses_later_system && !is_at_start)
            {
                message["role"] = "user".into();
            }
            let repeats = message["role"] == last_role;
            let joins = match message["role"].as_str() {
                Some("system") => repeats && (self.loses_later_system || self.alternates),
                Some("user") if last_role == "tool" && self.needs_answer_to_results => {
                    turns.push(filler("assistant"));
                    false
                }
                Some("assistant") if is_at_start && self.alternates => {
                    turns.push(filler("user"));
                    false
                }
                Some("tool") => false,
                _ => repeats && self.alternates,
            };
            match turns.last_mut().filter(|last| joins && last["tool_calls"].is_null()) {
                Some(last) => {
                    append(last, "\n\n", content(&message));
                    if let Some(calls) = message.get_mut("tool_calls") {
                        last["tool_calls"] = calls.take();
                    }
                }
                None => turns.push(message),
            }
        }
        turns
    }
}

pub(super) fn content(message: &Value) -> &str {
    message["content"].as_str().unwrap_or_default()
}

pub(super) fn append(message: &mut Value, separator: &str, text: &str) {
    if let Value::String(content) = &mut message["content"] {
        content.push_str(if content.is_empty() { "" } else { separator });
        content.push_str(text);
    }
}
