//! The JSON around a prompt, in a request and in a hint.

use std::io::Write;
use std::time::Duration;

use serde_json::{Map, Value, json};
use terrace_traces::Invalid;

use super::settings::Settings;
use crate::client::Endpoint;

#[derive(Clone)]
pub(super) struct Template {
    /// The opening brace and the fields before the prompt, with a comma after each.
    head: String,
    /// Has the extra body too, whose salt or tools decide which blocks the prompt has.
    hint_head: String,
    /// The key of the answer's length.
    limit: &'static str,
    endpoint: Endpoint,
}

impl Template {
    /// The extra body adds fields or replaces ours, and removes those that it sets to null.
    pub(super) fn new(
        endpoint: Endpoint,
        model: Option<&str>,
        settings: &Settings,
    ) -> Result<Self, Invalid> {
        let extra = &settings.extra_body;
        let ours = ["prompt", "messages", "max_tokens", "max_completion_tokens", "stream", "n"];
        if let Some(key) = ours.into_iter().find(|&key| extra.contains_key(key)) {
            return Err(Invalid(format!(
                "--extra-body cannot set {key:?}, on which the run relies"
            )));
        }
        let head = |ours: Value| {
            let mut fields: Map<_, _> = ours.as_object().cloned().unwrap_or_default();
            fields.extend(extra.clone());
            let kept = fields.iter().filter(|(_, value)| !value.is_null());
            let kept: String =
                kept.map(|(key, value)| format!("{}:{value},", json!(key))).collect();
            format!("{{{kept}")
        };
        Ok(Self {
            head: head(json!({
                "model": model,
                "stream": true,
                "stream_options": {"include_usage": true},
                // Past its end a real answer is noise, which speculation and tool parsers never see.
                "ignore_eos": settings.send_text.is_none().then_some(true),
            })),
            hint_head: head(json!({"model": model})),
            limit: match settings.max_completion_tokens {
                true => "max_completion_tokens",
                false => "max_tokens",
            },
            endpoint,
        })
    }

    /// A request for `output` tokens, whose prompt `write_prompt` appends as fields.
    pub(super) fn request(&self, output: u32, write_prompt: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
        let mut body = self.head.clone().into_bytes();
        write_prompt(&mut body);
        write!(body, r#","{}":{output}}}"#, self.limit).expect("a Vec grows");
        body
    }

    /// A hint about such a prompt.
    pub(super) fn hint(&self, ttl: Duration, write_prompt: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
        let mut body = self.hint_head.clone().into_bytes();
        write_prompt(&mut body);
        write!(body, r#","ttl_s":{}}}"#, ttl.as_secs_f64()).expect("a Vec grows");
        body
    }

    /// Appends the field for a prompt that `write_value` appends as one JSON value.
    pub(super) fn write_field(&self, out: &mut Vec<u8>, write_value: impl FnOnce(&mut Vec<u8>)) {
        let (opening, closing) = match self.endpoint {
            Endpoint::Completions => (r#""prompt":"#, ""),
            Endpoint::Chat => (r#""messages":[{"role":"user","content":"#, "}]"),
        };
        out.extend_from_slice(opening.as_bytes());
        write_value(out);
        out.extend_from_slice(closing.as_bytes());
    }
}
