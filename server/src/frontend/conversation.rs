//! A conversation, whichever API it came by.

use serde_json::{Map, Value, json};

use super::tools::Tools;
use crate::chat::{Effort, PromptEnd};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    System,
    User,
    Assistant,
    Tool,
}

/// A call in an earlier answer.
pub(crate) struct EarlierCall {
    pub(crate) id: String,
    pub(crate) name: String,
    pub(crate) arguments: Map<String, Value>,
}

pub(crate) struct Message {
    pub(crate) role: Role,
    pub(crate) content: String,
    pub(crate) reasoning: String,
    pub(crate) calls: Vec<EarlierCall>,
    /// Further keys for the template, such as `tool_call_id` and `name`.
    pub(crate) extra: Map<String, Value>,
}

pub(crate) struct Conversation {
    /// The field that has the messages.
    pub(crate) field: &'static str,
    /// The size of the text that it was read from, which bounds that of its prompt.
    pub(crate) source_bytes: usize,
    pub(crate) messages: Vec<Message>,
    pub(crate) tools: Tools,
    pub(crate) effort: Option<Effort>,
    /// For the template, over the server's own.
    pub(crate) variables: Map<String, Value>,
    pub(crate) end: PromptEnd,
    pub(crate) add_special_tokens: bool,
}

impl Message {
    pub(crate) fn new(role: Role, content: String) -> Self {
        Self { role, content, reasoning: String::new(), calls: Vec::new(), extra: Map::new() }
    }

    /// What a tool gave for the call `id`.
    pub(crate) fn result(id: String, content: String) -> Self {
        let extra = Map::from_iter([("tool_call_id".into(), id.into())]);
        Self { extra, ..Self::new(Role::Tool, content) }
    }

    /// Adds what `next` says to it.
    pub(crate) fn append(&mut self, next: Self) {
        for (text, more) in
            [(&mut self.content, next.content), (&mut self.reasoning, next.reasoning)]
        {
            text.push_str(if text.is_empty() || more.is_empty() { "" } else { "\n" });
            text.push_str(&more);
        }
        self.calls.extend(next.calls);
    }

    /// As `transformers` gives it to a template. Templates test only whether a key is there.
    pub(super) fn into_value(self) -> Value {
        let role = ["system", "user", "assistant", "tool"][self.role as usize];
        let mut message =
            Map::from_iter([("role".into(), role.into()), ("content".into(), self.content.into())]);
        message.extend(self.extra);
        if !self.reasoning.is_empty() {
            message.insert("reasoning".into(), self.reasoning.as_str().into());
            message.insert("reasoning_content".into(), self.reasoning.into());
        }
        if !self.calls.is_empty() {
            let call = |EarlierCall { id, name, arguments }| {
                let mut call = json!({"id": id, "type": "function", "function": {"name": name}});
                call["function"]["arguments"] = Value::Object(arguments);
                call
            };
            message.insert("tool_calls".into(), self.calls.into_iter().map(call).collect());
        }
        message.into()
    }
}
