//! Writes an answer as a list of blocks, whole or as server-sent events. The Messages and the
//! Responses API both do, each with its own names.

use std::convert::Infallible;

use axum::Json;
use axum::http::uri::Authority;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures::stream::{self, StreamExt};
use serde_json::Value;

use super::error::{ApiError, ApiResult};
use super::handoff;
use crate::chat::is_object;
use crate::frontend::{AnswerEvent, Finish, Generation, Usage};

#[derive(Debug, PartialEq, Eq)]
pub(super) enum BlockKind {
    Reasoning,
    Text,
    /// A call of this tool.
    Call(String),
}

pub(super) struct Block {
    pub(super) index: usize,
    pub(super) kind: BlockKind,
    /// Of a call, the arguments.
    pub(super) text: String,
    /// Whether it ended before the model had written all of it.
    pub(super) is_cut: bool,
}

/// An API that has blocks. Each event is an object with its name under `type`.
pub(super) trait BlockDialect: Send + 'static {
    /// Whether the first events have to wait until the cache hits are known.
    const OPENS_WITH_USAGE: bool;
    /// The key under which events are numbered, if they are.
    const EVENT_NUMBER: Option<&str>;

    fn opening(&self, usage: Usage) -> Vec<Value>;
    fn block_started(&self, block: &Block) -> Vec<Value>;
    fn block_grew(&mut self, block: &Block, text: &str) -> Option<Value>;
    fn block_ended(&mut self, block: &Block) -> Vec<Value>;
    /// The whole answer. This is called once, whether it is streamed or not.
    fn finish(&mut self, blocks: &[Block], finish: Finish, usage: Usage) -> Value;
    /// The last events, from that answer.
    fn closing(&self, answer: Value) -> Vec<Value>;
    fn failure(&self, error: &ApiError) -> Value;
}

pub(super) async fn reply<D: BlockDialect>(
    dialect: D,
    generation: Generation,
    host: Option<Authority>,
) -> ApiResult<Response> {
    let events = generation.is_streamed().then(Vec::new);
    let writer = BlockWriter { dialect, generation, blocks: Vec::new(), has_opened: false, events };
    match writer.events {
        Some(_) => Ok(writer.streamed()),
        None => writer.whole(host).await,
    }
}

struct BlockWriter<D> {
    dialect: D,
    generation: Generation,
    blocks: Vec<Block>,
    has_opened: bool,
    /// Those that are not sent yet. `None` if the answer is not streamed.
    events: Option<Vec<Value>>,
}

impl<D: BlockDialect> BlockWriter<D> {
    async fn whole(mut self, host: Option<Authority>) -> ApiResult<Response> {
        loop {
            if let Some(mut answer) = self.advance().await? {
                handoff::add_to_reply(&mut answer, &self.generation, host.as_ref());
                return Ok(Json(answer).into_response());
            }
        }
    }

    fn streamed(self) -> Response {
        let batches = stream::unfold(Some(self), |writer| async move {
            let mut writer = writer?;
            let last = match writer.advance().await {
                Ok(answer) => answer.map(|answer| writer.dialect.closing(answer)),
                Err(error) => Some(vec![writer.dialect.failure(&error)]),
            };
            let (events, goes_on) = (writer.events.replace(Vec::new()), last.is_none());
            Some((events.into_iter().chain(last).flatten(), goes_on.then_some(writer)))
        });
        let events = batches.flat_map(stream::iter).enumerate().map(|(number, mut event)| {
            if let Some(key) = D::EVENT_NUMBER {
                event[key] = number.into();
            }
            let name = event["type"].as_str().unwrap_or_default();
            Ok::<_, Infallible>(Event::default().event(name).data(event.to_string()))
        });
        Sse::new(events).keep_alive(KeepAlive::default()).into_response()
    }

    /// Writes the next events, and gives the whole answer after the last.
    async fn advance(&mut self) -> ApiResult<Option<Value>> {
        let waits = self.has_opened || D::OPENS_WITH_USAGE;
        let next = if waits { self.generation.next().await? } else { None };
        if !std::mem::replace(&mut self.has_opened, true) {
            let usage = self.generation.usage();
            self.send(|dialect, _| dialect.opening(usage));
        }
        for event in next.into_iter().flat_map(|(_, delta)| delta.into_events()) {
            match event {
                AnswerEvent::Reasoning(text) => self.write(Some(BlockKind::Reasoning), &text),
                AnswerEvent::Text(text) => self.write(Some(BlockKind::Text), &text),
                AnswerEvent::ToolCall(name) => self.start_block(BlockKind::Call(name)),
                AnswerEvent::Arguments(text) => self.write(None, &text),
                AnswerEvent::Finish(finish) => {
                    self.end_block(finish == Finish::Length);
                    let usage = self.generation.usage();
                    return Ok(Some(self.dialect.finish(&self.blocks, finish, usage)));
                }
            }
        }
        Ok(None)
    }

    /// Adds `text` to the last block, or to a new one if that is not of this `kind`.
    fn write(&mut self, kind: Option<BlockKind>, text: &str) {
        let last = self.blocks.last().map(|last| &last.kind);
        if let Some(kind) = kind.filter(|kind| Some(kind) != last) {
            self.start_block(kind);
        }
        if let Some(last) = self.blocks.last_mut() {
            last.text += text;
        }
        self.send(|dialect, last| last.and_then(|block| dialect.block_grew(block, text)));
    }

    fn start_block(&mut self, kind: BlockKind) {
        self.end_block(false);
        self.blocks.push(Block {
            index: self.blocks.len(),
            kind,
            text: String::new(),
            is_cut: false,
        });
        self.send(|dialect, last| {
            last.map(|block| dialect.block_started(block)).unwrap_or_default()
        });
    }

    fn end_block(&mut self, is_out_of_tokens: bool) {
        if let Some(last) = self.blocks.last_mut() {
            let is_call = matches!(last.kind, BlockKind::Call(_));
            last.is_cut = if is_call { !is_object(&last.text) } else { is_out_of_tokens };
        }
        self.send(|dialect, last| last.map(|block| dialect.block_ended(block)).unwrap_or_default());
    }

    /// Makes events from the last block, unless nobody reads them.
    fn send<E: IntoIterator<Item = Value>>(
        &mut self,
        make: impl FnOnce(&mut D, Option<&Block>) -> E,
    ) {
        if let Some(events) = &mut self.events {
            events.extend(make(&mut self.dialect, self.blocks.last()));
        }
    }
}
