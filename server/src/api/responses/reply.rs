//! The objects and events of an answer in the Responses API.

use std::sync::Arc;

use serde_json::{Map, Value, json};

use super::custom::{self, InputReader};
use super::input::item_id;
use super::tools::{ClientTools, ToolKind};
use crate::api::app::App;
use crate::api::blocks::{Block, BlockDialect, BlockKind};
use crate::api::body::Held;
use crate::api::cache::by_tier;
use crate::api::error::ApiError;
use crate::api::keys::Tenant;
use crate::api::pieces::Pieces;
use crate::api::response_store::StoredResponse;
use crate::chat::close_json;
use crate::frontend::{Finish, Usage};

/// Where a response is to be stored, and with what.
pub(super) struct Storage {
    pub(super) app: Arc<App>,
    pub(super) tenant: Tenant,
    pub(super) previous_id: Option<String>,
    pub(super) input: Vec<Arc<str>>,
}

pub(super) struct ResponseReply {
    id: u128,
    /// The fields that stay the same, as a JSON object. As text they take less memory while it waits.
    envelope: String,
    names: ClientTools,
    /// For the call of a custom tool that is being streamed.
    input: InputReader,
    storage: Option<Storage>,
    /// It keeps much of its request's body until it ends, so that still counts toward their budget.
    pub(super) held: Held,
}

impl ResponseReply {
    /// `echo` has the fields that it repeats from its request.
    pub(super) fn new(
        model: &str,
        mut echo: Map<String, Value>,
        names: ClientTools,
        storage: Option<Storage>,
    ) -> Self {
        let id = rand::random();
        echo.insert("id".into(), format!("resp_{id:032x}").into());
        echo.insert("object".into(), "response".into());
        echo.insert("created_at".into(), jiff::Timestamp::now().as_second().into());
        echo.insert("model".into(), model.into());
        let envelope = Value::from(echo).to_string();
        Self { id, envelope, names, input: InputReader::default(), storage, held: None }
    }

    /// The response with no output.
    fn response(&self, status: &str) -> Value {
        let mut response: Value = self.envelope.parse().unwrap_or_default();
        for key in ["error", "incomplete_details", "usage"] {
            response[key] = Value::Null;
        }
        (response["status"], response["output"]) = (status.into(), json!([]));
        response
    }

    fn calls(&self, block: &Block, kind: ToolKind) -> bool {
        let BlockKind::Call(name) = &block.kind else { return false };
        self.names.get(name).is_some_and(|tool| tool.kind == kind)
    }

    fn item_id(&self, block: &Block) -> String {
        let prefix = match block.kind {
            BlockKind::Reasoning => "rs",
            BlockKind::Text => "msg",
            BlockKind::Call(_) if self.calls(block, ToolKind::Custom) => "ctc",
            BlockKind::Call(_) if self.calls(block, ToolKind::Search) => "tsc",
            BlockKind::Call(_) => "fc",
        };
        item_id(prefix, self.id, block.index)
    }

    fn item(&self, block: &Block, has_ended: bool) -> Value {
        let content: Value = part(block).filter(|_| has_ended).into_iter().collect();
        let mut item = match &block.kind {
            BlockKind::Reasoning => json!({"type": "reasoning", "summary": [], "content": content}),
            BlockKind::Text => json!({"type": "message", "role": "assistant", "content": content}),
            BlockKind::Call(name) => {
                let id = item_id("call", self.id, block.index);
                let tool = self.names.get(name);
                let name = tool.map_or(name, |tool| &tool.name);
                let mut call = match tool.map_or(ToolKind::Function, |tool| tool.kind) {
                    ToolKind::Function => {
                        json!({"type": "function_call", "name": name, "arguments": block.text})
                    }
                    ToolKind::Custom => {
                        json!({"type": "custom_tool_call", "name": name, "input": custom::input(&block.text)})
                    }
                    ToolKind::Search => {
                        let arguments: Value = close_json(&block.text).parse().unwrap_or_default();
                        json!({"type": "tool_search_call", "execution": "client", "arguments": arguments})
                    }
                };
                call["call_id"] = id.into();
                if let Some(namespace) = tool.and_then(|tool| tool.namespace.as_deref()) {
                    call["namespace"] = namespace.into();
                }
                call
            }
        };
        let ended = if block.is_cut { "incomplete" } else { "completed" };
        item["id"] = self.item_id(block).into();
        item["status"] = if has_ended { ended } else { "in_progress" }.into();
        item
    }

    fn item_event(&self, name: &str, block: &Block, has_ended: bool) -> Value {
        json!({"type": name, "output_index": block.index, "item": self.item(block, has_ended)})
    }

    /// An event about what is in an item, with `value` under `key`.
    fn inner_event(&self, name: &str, block: &Block, key: &str, value: Value) -> Value {
        let mut event =
            json!({"type": name, "item_id": self.item_id(block), "output_index": block.index});
        if !matches!(block.kind, BlockKind::Call(_)) {
            event["content_index"] = 0.into();
        }
        event[key] = value;
        event
    }

    /// `stage` is `delta` or `done`.
    fn text_event(&self, block: &Block, stage: &str, text: &str) -> Value {
        let (stem, whole) = match block.kind {
            BlockKind::Reasoning => ("reasoning_text", "text"),
            BlockKind::Text => ("output_text", "text"),
            BlockKind::Call(_) if self.calls(block, ToolKind::Custom) => {
                ("custom_tool_call_input", "input")
            }
            BlockKind::Call(_) => ("function_call_arguments", "arguments"),
        };
        let key = if stage == "done" { whole } else { stage };
        let mut event =
            self.inner_event(&format!("response.{stem}.{stage}"), block, key, text.into());
        match &block.kind {
            BlockKind::Text => event["logprobs"] = json!([]),
            BlockKind::Call(_) if stage == "done" && !self.calls(block, ToolKind::Custom) => {
                event["name"] = self.item(block, true)["name"].take()
            }
            _ => {}
        }
        event
    }
}

/// The one part of an item's content. A call has none.
fn part(Block { kind, text, .. }: &Block) -> Option<Value> {
    match kind {
        BlockKind::Reasoning => Some(json!({"type": "reasoning_text", "text": text})),
        BlockKind::Text => Some(json!({"type": "output_text", "text": text, "annotations": []})),
        BlockKind::Call(_) => None,
    }
}

/// A stored response as it was first given.
pub(super) fn from_store(stored: &StoredResponse) -> Pieces {
    let output = stored.output.clone().into_iter().map(|item| Pieces::raw(item.to_string()));
    Pieces::raw_object(stored.envelope.clone(), [("output", Pieces::list(output))])
}

impl BlockDialect for ResponseReply {
    const OPENS_WITH_USAGE: bool = false;
    const EVENT_NUMBER: Option<&str> = Some("sequence_number");

    fn opening(&self, _: Usage) -> Vec<Value> {
        let event = |name| json!({"type": name, "response": self.response("in_progress")});
        ["response.created", "response.in_progress"].map(event).into()
    }

    fn block_started(&self, block: &Block) -> Vec<Value> {
        let part = part(block)
            .map(|part| self.inner_event("response.content_part.added", block, "part", part));
        [self.item_event("response.output_item.added", block, false)]
            .into_iter()
            .chain(part)
            .collect()
    }

    fn block_grew(&mut self, block: &Block, text: &str) -> Option<Value> {
        if self.calls(block, ToolKind::Search) {
            // The API has no events for its arguments.
            return None;
        } else if !self.calls(block, ToolKind::Custom) {
            return Some(self.text_event(block, "delta", text));
        }
        let text = self.input.read(&block.text);
        (!text.is_empty()).then(|| self.text_event(block, "delta", &text))
    }

    fn block_ended(&mut self, block: &Block) -> Vec<Value> {
        let part = part(block)
            .map(|part| self.inner_event("response.content_part.done", block, "part", part));
        let item = self.item_event("response.output_item.done", block, true);
        if self.calls(block, ToolKind::Search) {
            return vec![item];
        } else if self.calls(block, ToolKind::Custom) {
            let rest = std::mem::take(&mut self.input).finish(&block.text);
            let delta = (!rest.is_empty()).then(|| self.text_event(block, "delta", &rest));
            let done = self.text_event(block, "done", &custom::input(&block.text));
            return delta.into_iter().chain([done, item]).collect();
        }
        [self.text_event(block, "done", &block.text)]
            .into_iter()
            .chain(part)
            .chain([item])
            .collect()
    }

    fn finish(&mut self, blocks: &[Block], finish: Finish, usage: Usage) -> Value {
        let mut response =
            self.response(if finish == Finish::Length { "incomplete" } else { "completed" });
        if finish == Finish::Length {
            response["incomplete_details"] = json!({"reason": "max_output_tokens"});
        }
        response["usage"] = json!({
            "input_tokens": usage.prompt,
            "input_tokens_details": {
                "cached_tokens": usage.hits.total(),
                "cache_write_tokens": 0,
                "hit_tokens": by_tier(usage.hits),
            },
            "output_tokens": usage.completion,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.completion,
        });
        let output: Vec<_> = blocks.iter().map(|block| self.item(block, true)).collect();
        if let Some(Storage { app, tenant, previous_id, input }) = self.storage.take() {
            response.as_object_mut().map(|fields| fields.shift_remove("output"));
            let output = output.iter().map(|item| item.to_string().into()).collect();
            let stored =
                StoredResponse { previous_id, input, output, envelope: response.to_string() };
            app.responses.insert(tenant, format!("resp_{:032x}", self.id), stored);
        }
        response["output"] = output.into();
        response
    }

    fn closing(&self, answer: Value) -> Vec<Value> {
        let name = format!("response.{}", answer["status"].as_str().unwrap_or_default());
        vec![json!({"type": name, "response": answer})]
    }

    /// The API has few codes for this, and none for a fault of the request.
    fn failure(&self, error: &ApiError) -> Value {
        let mut response = self.response("failed");
        response["error"] = json!({"code": "server_error", "message": error.to_string()});
        json!({"type": "response.failed", "response": response})
    }
}
