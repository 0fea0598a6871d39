//! Reads a stream of server-sent completion chunks, and notes when its tokens came.

use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_json::value::RawValue;
use sse_core::{SseDecoder, SseEvent};

use crate::report::{Failure, FailureKind, HitTokens};

const MAX_EVENT_BYTES: NonZeroUsize = NonZeroUsize::new(16 << 20).expect("it is not zero");

/// An answer, as much of it as has come.
pub(crate) struct Answer {
    decoder: SseDecoder,
    has_events: bool,
    has_finish_reason: bool,
    is_done: bool,
    /// When the first and the latest chunk with output came.
    output: Option<(Instant, Instant)>,
    /// When the latest chunk with output or a reason to finish came.
    pub(crate) end: Option<Instant>,
    /// The time between each chunk with output and the next.
    pub(crate) gaps: Vec<Duration>,
    pub(crate) calls_tool: bool,
    usage: Usage,
    /// The cached tokens in llama.cpp's `timings`.
    cache_n: Option<u32>,
}

#[derive(Deserialize)]
struct Chunk<'a> {
    #[serde(borrow)]
    choices: Option<Vec<StreamedChoice<'a>>>,
    usage: Option<Usage>,
    timings: Option<&'a RawValue>,
    error: Option<&'a RawValue>,
    object: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct StreamedChoice<'a> {
    #[serde(borrow)]
    text: Option<&'a RawValue>,
    delta: Option<Delta<'a>>,
    finish_reason: Option<&'a RawValue>,
}

#[derive(Default, Deserialize)]
struct Delta<'a> {
    #[serde(borrow)]
    content: Option<&'a RawValue>,
    reasoning: Option<&'a RawValue>,
    reasoning_content: Option<&'a RawValue>,
    refusal: Option<&'a RawValue>,
    tool_calls: Option<&'a RawValue>,
}

#[derive(Clone, Copy, Default, Deserialize)]
struct Usage {
    prompt_tokens: Option<u32>,
    completion_tokens: Option<u32>,
    prompt_tokens_details: Option<Details>,
    /// DeepSeek's name for the cached tokens.
    prompt_cache_hit_tokens: Option<u32>,
}

#[derive(Clone, Copy, Deserialize)]
struct Details {
    cached_tokens: Option<u32>,
    #[serde(default, deserialize_with = "tiers_if_ours")]
    hit_tokens: Option<HitTokens>,
}

#[derive(Deserialize)]
struct Timings {
    cache_n: u32,
}

/// The key is not OpenAI's, so another server may mean something else by it.
fn tiers_if_ours<'de, D: Deserializer<'de>>(json: D) -> Result<Option<HitTokens>, D::Error> {
    Ok(HitTokens::deserialize(serde_json::Value::deserialize(json)?).ok())
}

fn is_filled(value: Option<&RawValue>) -> bool {
    value.is_some_and(|json| !matches!(json.get(), "\"\"" | "[]"))
}

impl StreamedChoice<'_> {
    fn has_output(&self) -> bool {
        let none = Delta::default();
        let Delta { content, reasoning, reasoning_content, refusal, tool_calls } =
            *self.delta.as_ref().unwrap_or(&none);
        [self.text, content, reasoning, reasoning_content, refusal, tool_calls]
            .into_iter()
            .any(is_filled)
    }
}

impl Answer {
    pub(crate) fn new() -> Self {
        Self {
            decoder: SseDecoder::with_limit(MAX_EVENT_BYTES),
            has_events: false,
            has_finish_reason: false,
            is_done: false,
            output: None,
            end: None,
            gaps: Vec::new(),
            calls_tool: false,
            usage: Usage::default(),
            cache_n: None,
        }
    }

    /// Whether the answer is whole.
    pub(super) fn is_done(&self) -> bool {
        self.is_done
    }

    pub(crate) fn first_token(&self) -> Option<Instant> {
        self.output.map(|(first, _)| first)
    }

    pub(crate) fn prompt_tokens(&self) -> Option<u32> {
        self.usage.prompt_tokens
    }

    pub(crate) fn cached_tokens(&self) -> Option<u32> {
        let usual = self.usage.prompt_tokens_details.and_then(|details| details.cached_tokens);
        usual.or(self.usage.prompt_cache_hit_tokens).or(self.cache_n)
    }

    pub(crate) fn hit_tokens(&self) -> Option<HitTokens> {
        self.usage.prompt_tokens_details?.hit_tokens
    }

    /// The server's count, or without one the number of chunks.
    pub(crate) fn output_tokens(&self) -> u32 {
        let chunks = self.output.map_or(0, |_| self.gaps.len() as u32 + 1);
        self.usage.completion_tokens.unwrap_or(chunks)
    }

    /// Reads bytes that have just come.
    pub(super) fn read(&mut self, mut bytes: &[u8]) -> Result<(), Failure> {
        let now = Instant::now();
        while !self.is_done
            && let Some(event) = self.decoder.next(&mut bytes)
        {
            match event.map_err(|error| Failure::new(FailureKind::Protocol, &error.to_string()))? {
                SseEvent::Message(error) if error.event == "error" => {
                    return Err(stream_error(&error.data));
                }
                SseEvent::Message(message) if message.event != "ping" => {
                    self.read_data(message.data.trim(), now)?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Notes that the body has ended.
    pub(super) fn close(&mut self) -> Result<(), Failure> {
        // Some servers leave out the blank line after their last event.
        let last_event = self.read(b"\n\n");
        if !self.has_events {
            return Err(Failure::new(
                FailureKind::Protocol,
                "the answer is not a stream of events",
            ));
        }
        match last_event {
            Err(failure) if failure.kind == FailureKind::Stream => Err(failure),
            Ok(()) if self.is_done || self.has_finish_reason => {
                self.is_done = true;
                Ok(())
            }
            _ => Err(Failure::new(FailureKind::Disconnected, "the stream ended before the answer")),
        }
    }

    fn read_data(&mut self, data: &str, now: Instant) -> Result<(), Failure> {
        self.has_events = true;
        match data {
            "" => return Ok(()),
            "[DONE]" if self.end.is_none() => {
                return Err(Failure::new(FailureKind::Protocol, "the stream has no answer in it"));
            }
            "[DONE]" => {
                self.is_done = true;
                return Ok(());
            }
            _ => {}
        }
        let chunk: Chunk = serde_json::from_str(data).map_err(|error| {
            Failure::new(
                FailureKind::Protocol,
                &format!("not a completion chunk ({error}): {data}"),
            )
        })?;
        if chunk.error.is_some() || chunk.object.is_some_and(|kind| kind.get() == "\"error\"") {
            return Err(stream_error(data));
        }
        self.usage = chunk.usage.unwrap_or(self.usage);
        let timings = chunk.timings.and_then(|json| serde_json::from_str(json.get()).ok());
        self.cache_n = timings.map(|Timings { cache_n }| cache_n).or(self.cache_n);
        let Some(choice) = chunk.choices.iter().flatten().next() else { return Ok(()) };
        if choice.has_output() {
            self.gaps.extend(self.output.map(|(_, latest)| now - latest));
            self.output = Some((self.first_token().unwrap_or(now), now));
            self.end = Some(now);
            self.calls_tool |=
                choice.delta.as_ref().is_some_and(|delta| is_filled(delta.tool_calls));
        }
        if let Some(reason) = choice.finish_reason.filter(|&reason| is_filled(Some(reason))) {
            if matches!(reason.get(), "\"error\"" | "\"abort\"") {
                return Err(Failure::new(
                    FailureKind::Stream,
                    &format!("finish_reason is {reason}"),
                ));
            }
            (self.has_finish_reason, self.end) = (true, Some(now));
        }
        Ok(())
    }
}

fn stream_error(data: &str) -> Failure {
    let message = serde_json::from_str(data).map_or(data.to_owned(), |json| error_message(&json));
    Failure::new(FailureKind::Stream, &message)
}

/// The words in an error of OpenAI's shape, or of one of the shapes that others use.
pub(super) fn error_message(json: &Value) -> String {
    let places = ["/error/message", "/error", "/message", "/detail"].into_iter();
    let words = places.filter_map(|place| json.pointer(place)?.as_str()).next();
    words.map_or_else(|| json.to_string(), str::to_owned)
}
