//! The objects and events of an answer in the Messages API.

use serde_json::{Value, json};

use crate::api::blocks::{Block, BlockDialect, BlockKind};
use crate::api::cache::by_tier;
use crate::api::error::ApiError;
use crate::chat::close_json;
use crate::frontend::{Finish, Usage};

/// Some clients send reasoning back only if it has a signature. It is never checked.
const SIGNATURE: &str = "terrace";

pub(super) struct MessageReply {
    id: u128,
    model: String,
}

impl MessageReply {
    pub(super) fn new(model: String) -> Self {
        Self { id: rand::random(), model }
    }

    fn message(&self, content: Value, usage: Usage) -> Value {
        // Every prompt is cached at no charge, so no tokens count as written to the cache.
        let usage = json!({
            "input_tokens": usage.prompt.saturating_sub(usage.hits.total()),
            "cache_read_input_tokens": usage.hits.total(),
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion,
            "hit_tokens": by_tier(usage.hits),
        });
        json!({
            "id": format!("msg_{:032x}", self.id),
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content,
            "stop_reason": null,
            "stop_sequence": null,
            "usage": usage,
        })
    }

    fn block(&self, Block { index, kind, text, .. }: &Block) -> Value {
        match kind {
            BlockKind::Reasoning => {
                let signature = if text.is_empty() { "" } else { SIGNATURE };
                json!({"type": "thinking", "thinking": text, "signature": signature})
            }
            BlockKind::Text => json!({"type": "text", "text": text}),
            BlockKind::Call(name) => {
                let input = close_json(text).parse().unwrap_or(json!({}));
                let id = format!("toolu_{:032x}", self.id.wrapping_add(*index as u128));
                json!({"type": "tool_use", "id": id, "name": name, "input": input})
            }
        }
    }
}

fn delta(block: &Block, delta: Value) -> Value {
    json!({"type": "content_block_delta", "index": block.index, "delta": delta})
}

impl BlockDialect for MessageReply {
    const OPENS_WITH_USAGE: bool = true;
    const EVENT_NUMBER: Option<&str> = None;

    fn opening(&self, usage: Usage) -> Vec<Value> {
        vec![json!({"type": "message_start", "message": self.message(json!([]), usage)})]
    }

    fn block_started(&self, block: &Block) -> Vec<Value> {
        vec![
            json!({"type": "content_block_start", "index": block.index, "content_block": self.block(block)}),
        ]
    }

    fn block_grew(&mut self, block: &Block, text: &str) -> Option<Value> {
        let (kind, key) = match block.kind {
            BlockKind::Reasoning => ("thinking_delta", "thinking"),
            BlockKind::Text => ("text_delta", "text"),
            BlockKind::Call(_) => ("input_json_delta", "partial_json"),
        };
        Some(delta(block, json!({"type": kind, key: text})))
    }

    fn block_ended(&mut self, block: &Block) -> Vec<Value> {
        let signature = || delta(block, json!({"type": "signature_delta", "signature": SIGNATURE}));
        let stop = json!({"type": "content_block_stop", "index": block.index});
        (block.kind == BlockKind::Reasoning).then(signature).into_iter().chain([stop]).collect()
    }

    fn finish(&mut self, blocks: &[Block], finish: Finish, usage: Usage) -> Value {
        let mut message =
            self.message(blocks.iter().map(|block| self.block(block)).collect(), usage);
        message["stop_reason"] = Value::from(match finish {
            Finish::Stop => "end_turn",
            Finish::Length => "max_tokens",
            Finish::ToolCalls => "tool_use",
            Finish::StopString(stop) => {
                message["stop_sequence"] = stop.into();
                "stop_sequence"
            }
        });
        message
    }

    fn closing(&self, answer: Value) -> Vec<Value> {
        let delta =
            json!({"stop_reason": answer["stop_reason"], "stop_sequence": answer["stop_sequence"]});
        vec![
            json!({"type": "message_delta", "delta": delta, "usage": answer["usage"]}),
            json!({"type": "message_stop"}),
        ]
    }

    fn failure(&self, error: &ApiError) -> Value {
        error.anthropic_body()
    }
}
