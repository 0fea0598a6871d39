//! The body of a request in any dialect, put as OpenAI's chat or completions API takes it.
//!
//! Logs hold messages as their clients wrote them: for OpenAI's chat or responses API, for
//! Anthropic's messages API, or in OpenTelemetry's parts.

use std::sync::Arc;

use rustc_hash::FxHashSet;
use serde_json::{Map, Value, json};

use crate::{Text, TextPrompt};

/// The fields that are kept as they are, because they change what the model writes.
const SAMPLING: [&str; 11] = [
    "response_format",
    "parallel_tool_calls",
    "temperature",
    "top_p",
    "top_k",
    "frequency_penalty",
    "presence_penalty",
    "seed",
    "stop",
    "reasoning_effort",
    "chat_template_kwargs",
];
/// The types of content that a chat takes.
const CHAT_PARTS: [&str; 6] = ["text", "image_url", "input_audio", "video_url", "file", "refusal"];

/// A prompt and the fields around it.
#[derive(Default)]
pub(crate) struct Body {
    pub(crate) messages: Vec<Value>,
    /// The prompt of a completion, if there are no messages.
    pub(crate) prompt: Option<Value>,
    pub(crate) fields: Map<String, Value>,
}

impl Body {
    /// `None` if `request` has no prompt.
    pub(crate) fn of(request: &Value) -> Option<Self> {
        let mut body = Self::with_fields(request);
        for key in ["system", "instructions"] {
            if is_filled(&request[key]) {
                body.add(&json!({"role": "system", "content": request[key]}));
            }
        }
        let instructions = body.messages.len();
        let keys = ["messages", "prompt", "input", "text_input"];
        let key = keys.into_iter().find(|&key| is_filled(&request[key]))?;
        match (key, &request[key]) {
            ("prompt" | "text_input", prompt) if instructions == 0 => {
                let is_ids = prompt.as_array().is_some_and(|ids| ids.iter().all(Value::is_u64));
                body.prompt = Some(prompt.clone()).filter(|prompt| prompt.is_string() || is_ids);
            }
            (_, Value::Array(messages)) => messages.iter().for_each(|message| body.add(message)),
            (_, Value::String(text)) => body.add(&json!({"role": "user", "content": text})),
            _ => {}
        }
        (body.prompt.is_some() || body.messages.len() > instructions).then_some(body)
    }

    /// No prompt yet, and the tools and settings of `request`.
    pub(crate) fn with_fields(request: &Value) -> Self {
        let mut fields = Map::new();
        let listed = parsed(&request["tools"]);
        let tools: Vec<_> = listed.as_array().into_iter().flatten().filter_map(tool).collect();
        if !tools.is_empty() {
            fields.insert("tools".into(), tools.into());
            fields.extend(tool_choice(&request["tool_choice"]).map(|c| ("tool_choice".into(), c)));
        }
        let given = SAMPLING.into_iter().filter(|&key| !request[key].is_null());
        fields.extend(given.map(|key| (key.to_owned(), request[key].clone())));
        Self { fields, ..Self::default() }
    }

    /// Adds a message, or an item of the responses API. A chat's own message stays as it is.
    pub(crate) fn add(&mut self, message: &Value) {
        let is_foreign = |part: &Value| !CHAT_PARTS.iter().any(|&known| part["type"] == known);
        let content = message["content"].as_array().filter(|parts| parts.iter().any(is_foreign));
        match (message["role"].as_str(), message["parts"].as_array().or(content)) {
            (Some(role), Some(parts)) => self.add_parts(role, parts),
            (Some(role), None) if message["type"] == "message" => {
                self.messages.push(json!({"role": role, "content": message["content"]}));
            }
            (Some(_), None) => self.messages.push(message.clone()),
            (None, _) => self.add_parts("assistant", std::slice::from_ref(message)),
        }
    }

    /// Reasoning and media have no place in a chat that any server takes, and are left out.
    fn add_parts(&mut self, role: &str, parts: &[Value]) {
        let (mut texts, mut calls) = (Vec::new(), Vec::new());
        for part in parts {
            let id = first_of(part, &["call_id", "tool_use_id", "id"]).as_str().unwrap_or("call");
            match part["type"].as_str().unwrap_or_default() {
                "text" | "input_text" | "output_text" => {
                    texts.push(words(first_of(part, &["text", "content"])));
                }
                "tool_call" | "tool_use" | "function_call" => {
                    let arguments = match first_of(part, &["arguments", "input"]) {
                        Value::Null => "{}".into(),
                        Value::String(json) => json.clone(),
                        other => other.to_string(),
                    };
                    let function = json!({"name": part["name"], "arguments": arguments});
                    calls.push(json!({"id": id, "type": "function", "function": function}));
                }
                "tool_call_response" | "tool_result" | "function_call_output" => {
                    let result =
                        words(first_of(part, &["response", "result", "output", "content"]));
                    self.messages
                        .push(json!({"role": "tool", "tool_call_id": id, "content": result}));
                }
                _ => {}
            }
        }
        // The responses API lists each call of one answer by itself.
        let answer = self.messages.last_mut().filter(|last| last["role"] == "assistant");
        if let Some(answer) = answer.filter(|_| texts.is_empty() && !calls.is_empty()) {
            let earlier = answer["tool_calls"].as_array().cloned().unwrap_or_default();
            answer["tool_calls"] = [earlier, calls].concat().into();
        } else if !calls.is_empty() {
            let content = texts.join("\n");
            self.messages.push(json!({"role": role, "content": content, "tool_calls": calls}));
        } else if !texts.is_empty() {
            self.messages.push(json!({"role": role, "content": texts.join("\n")}));
        }
    }

    /// The tools, and then the prompt or each message, as the text in which prefixes are compared.
    pub(crate) fn passages(&self) -> impl Iterator<Item = String> {
        let tools = self.fields.get("tools").map(Value::to_string);
        // Clients move markers such as `cache_control` from turn to turn, so only words count.
        let messages = self.messages.iter().map(|message| {
            let calls = message["tool_calls"].as_array().into_iter().flatten();
            let calls = calls.map(|call| &call["function"]);
            let calls = calls.flat_map(|function| [&function["name"], &function["arguments"]]);
            [&message["role"], &message["content"]].into_iter().chain(calls).map(words).collect()
        });
        tools.into_iter().chain(self.prompt.iter().map(words)).chain(messages)
    }
}

/// A value that may have been stored as a string of JSON.
pub(crate) fn parsed(value: &Value) -> Value {
    value.as_str().and_then(|json| serde_json::from_str(json).ok()).unwrap_or_else(|| value.clone())
}

fn is_filled(value: &Value) -> bool {
    match value {
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        _ => false,
    }
}

fn first_of<'a>(object: &'a Value, keys: &[&str]) -> &'a Value {
    keys.iter().map(|&key| &object[key]).find(|value| !value.is_null()).unwrap_or(&Value::Null)
}

/// A string, the text of a list of parts, or else JSON.
fn words(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(parts) if parts.iter().any(|part| part["text"].is_string()) => {
            parts.iter().filter_map(|part| part["text"].as_str()).collect::<Vec<_>>().join("\n")
        }
        other => other.to_string(),
    }
}

/// A function as a chat lists it. A provider's built-in tool has no name and no such form.
fn tool(tool: &Value) -> Option<Value> {
    if tool["function"].is_object() {
        return Some(tool.clone());
    }
    let mut function = json!({"name": tool["name"].as_str()?});
    let schema = first_of(tool, &["parameters", "input_schema"]);
    for (key, value) in [("description", &tool["description"]), ("parameters", schema)] {
        if !value.is_null() {
            function[key] = value.clone();
        }
    }
    Some(json!({"type": "function", "function": function}))
}

fn tool_choice(choice: &Value) -> Option<Value> {
    if choice.is_string() || choice["function"].is_object() {
        return Some(choice.clone());
    }
    Some(match (choice["name"].as_str(), choice["type"].as_str()?) {
        (Some(name), _) => json!({"type": "function", "function": {"name": name}}),
        (None, "any") => "required".into(),
        (None, "none") => "none".into(),
        (None, _) => "auto".into(),
    })
}

/// Keeps one copy of each message that some request still has.
#[derive(Default)]
pub(crate) struct Texts {
    known: FxHashSet<Arc<str>>,
    /// With this many, those of rows that were not kept are dropped.
    sweep_at: usize,
}

impl Texts {
    pub(crate) fn keep(&mut self, body: &Body) -> Arc<Text> {
        if self.known.len() > self.sweep_at {
            self.known.retain(|json| Arc::strong_count(json) > 1);
            self.sweep_at = 2 * self.known.len() + 1024;
        }
        let prompt = match &body.prompt {
            Some(prompt) => TextPrompt::Completion(self.share(prompt)),
            None => TextPrompt::Messages(body.messages.iter().map(|m| self.share(m)).collect()),
        };
        Arc::new(Text { prompt, fields: self.share(&body.fields.clone().into()) })
    }

    fn share(&mut self, value: &Value) -> Arc<str> {
        let json = value.to_string();
        self.known.get(&*json).cloned().unwrap_or_else(|| {
            let json = Arc::<str>::from(json);
            self.known.insert(Arc::clone(&json));
            json
        })
    }
}
