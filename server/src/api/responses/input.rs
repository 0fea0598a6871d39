//! The `input` of a request, with the stored items that it goes on from, as messages.

use std::sync::Arc;

use serde_json::{Value, json};

use super::custom;
use super::tools::{self, LoadedTools, SEARCH, qualified};
use crate::api::body_budget::MAX_BODY_BYTES;
use crate::api::error::{ApiError, ApiResult};
use crate::api::fields::{Fields, convert};
use crate::api::response_store::{ResponseStore, not_stored};
use crate::api::{content, messages};
use crate::frontend::{EarlierCall, Message, Role};

const PREVIOUS: &str = "previous_response_id";

enum Item {
    Sent(Value),
    Stored(Arc<str>),
}

pub(super) struct Input {
    pub(super) previous_id: Option<String>,
    history: Vec<Arc<str>>,
    own: Vec<Item>,
    /// Those of the body and of the stored items.
    pub(super) bytes: usize,
}

/// The id of an output item. It has that of its response, so the store needs no index of items.
pub(super) fn item_id(prefix: &str, response: u128, index: usize) -> String {
    format!("{prefix}_{response:032x}_{index}")
}

impl Input {
    /// Finds the stored items, and parses none of them.
    pub(super) fn gather(store: &ResponseStore, fields: &mut Fields) -> ApiResult<Self> {
        let (tenant, mut bytes) = (fields.tenant, fields.body_bytes);
        let mut count = |field: &str, item: &Arc<str>| {
            bytes += item.len();
            let problem = || {
                format!("with the stored items, a request may have at most {MAX_BODY_BYTES} bytes")
            };
            (bytes <= MAX_BODY_BYTES)
                .then(|| item.clone())
                .ok_or_else(|| ApiError::invalid(field, problem()))
        };
        let previous_id: Option<String> = fields.take(PREVIOUS)?;
        let (mut history, mut next) = (Vec::new(), previous_id.clone());
        while let Some(id) = next {
            let response = store.get(tenant, PREVIOUS, &id)?;
            for item in response.items().rev() {
                history.push(count(PREVIOUS, item)?);
            }
            next = response.previous_id.clone();
        }
        history.reverse();

        let sent = match fields.take("input")? {
            Some(Value::String(text)) => vec![json!({"role": "user", "content": text})],
            sent => convert("input", sent.unwrap_or(json!([])))?,
        };
        let resolve = |(at, item): (usize, Value)| {
            let is_untyped = item["type"].is_null() && item["role"].is_null();
            let Some(id) =
                item["id"].as_str().filter(|_| is_untyped || item["type"] == "item_reference")
            else {
                return Ok(Item::Sent(item));
            };
            let field = format!("input[{at}].id");
            let find = || {
                let (response, index) = id.split_once('_')?.1.split_once('_')?;
                let response = store.get(tenant, &field, &format!("resp_{response}")).ok()?;
                response.output.get(index.parse::<usize>().ok()?).cloned()
            };
            count(&field, &find().ok_or_else(|| not_stored(&field, id))?).map(Item::Stored)
        };
        let own = sent.into_iter().enumerate().map(resolve).collect::<ApiResult<_>>()?;
        Ok(Self { previous_id, history, own, bytes })
    }

    /// The request's own items, to be stored with its response.
    pub(super) fn own_items(&self) -> Vec<Arc<str>> {
        let text = |item: &Item| match item {
            Item::Sent(item) => item.to_string().into(),
            Item::Stored(text) => text.clone(),
        };
        self.own.iter().map(text).collect()
    }

    /// The messages, and the tools that items add.
    pub(super) fn into_messages(
        self,
        fields: &mut Fields,
    ) -> ApiResult<(Vec<Message>, LoadedTools)> {
        let history = self.history.into_iter().map(|text| (PREVIOUS.into(), Item::Stored(text)));
        let own = self.own.into_iter().enumerate().map(|(at, item)| (format!("input[{at}]"), item));
        let (mut all, mut loaded) = (Vec::<Message>::new(), LoadedTools::new());
        for (field, item) in history.chain(own) {
            let mut item = match item {
                Item::Sent(item) => item,
                Item::Stored(text) => fields.parse_part(&field, &text)?,
            };
            if item["type"] == "additional_tools" || item["type"] == "tool_search_output" {
                let tools: Vec<Value> = convert(&format!("{field}.tools"), item["tools"].take())?;
                item["output"] = tools::found(&tools).into();
                let named = |(at, tool)| (format!("{field}.tools[{at}]"), tool);
                loaded.extend(tools.into_iter().enumerate().map(named));
                if item["type"] == "additional_tools" {
                    continue;
                }
            }
            let next = message(&field, item, fields)?;
            // Reasoning, text and calls are items of their own, and one answer to a template.
            match all.last_mut().filter(|last| [last.role, next.role] == [Role::Assistant; 2]) {
                Some(last) => last.append(next),
                None => all.push(next),
            }
        }
        Ok((all, loaded))
    }
}

fn message(field: &str, item: Value, fields: &mut Fields) -> ApiResult<Message> {
    let mut item: serde_json::Map<String, Value> = convert(field, item)?;
    let inner = |key: &str| format!("{field}.{key}");
    let mut take = |key: &str| item.swap_remove(key).unwrap_or_default();
    let mut answer = Message::new(Role::Assistant, String::new());
    match take("type").as_str().unwrap_or("message") {
        "message" => {
            let role = messages::role(&inner("role"), &take("role"))?;
            return content::message(&inner("content"), role, take("content"));
        }
        "function_call_output" | "custom_tool_call_output" | "tool_search_output" => {
            let id = convert(&inner("call_id"), take("call_id"))?;
            return Ok(Message::result(id, content::text(&inner("output"), take("output"))?));
        }
        kind @ ("function_call" | "custom_tool_call" | "tool_search_call") => {
            let name: String = match kind {
                "tool_search_call" => SEARCH.into(),
                _ => convert(&inner("name"), take("name"))?,
            };
            let arguments = match kind {
                "custom_tool_call" => custom::arguments(convert(&inner("input"), take("input"))?),
                _ => content::arguments(&inner("arguments"), take("arguments"), fields)?,
            };
            answer.calls.push(EarlierCall {
                id: convert(&inner("call_id"), take("call_id"))?,
                name: qualified(take("namespace").as_str(), &name),
                arguments,
            });
        }
        "reasoning" => {
            let parts = content::message(&inner("content"), Role::Assistant, take("content"))?;
            let summary = content::text(&inner("summary"), take("summary"))?;
            let mut texts = [parts.reasoning, parts.content, summary].into_iter();
            answer.reasoning = texts.find(|text| !text.is_empty()).unwrap_or_default();
        }
        _ => {
            let problem = "must be message, reasoning, function_call, function_call_output, custom_tool_call, custom_tool_call_output, tool_search_call, tool_search_output, additional_tools or item_reference";
            return Err(ApiError::invalid(&inner("type"), problem));
        }
    }
    Ok(answer)
}
