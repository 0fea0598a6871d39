//! Request bodies, built ahead of their time so that a long prompt is not sent late.

use std::collections::HashMap;
use std::io::Write;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use serde_json::{Map, Value, json};
use terrace_traces::Invalid;

use super::settings::Settings;
use crate::client::Endpoint;
use crate::load::Workload;
use crate::prompt::Prompts;

/// How many bytes of bodies wait at most.
const AHEAD_BYTES: usize = 128 << 20;

/// The JSON around a prompt, in a request and in a hint.
#[derive(Clone)]
pub(super) struct Template {
    before_prompt: String,
    /// Up to the length of the answer.
    after_prompt: String,
    /// Has the extra body too, whose salt or tools decide which blocks the prompt has.
    hint_before_prompt: String,
    hint_after_prompt: &'static str,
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
        let (opening, closing) = match endpoint {
            Endpoint::Completions => (r#""prompt":"#, ""),
            Endpoint::Chat => (r#""messages":[{"role":"user","content":"#, "}]"),
        };
        let start = |ours: Value| {
            let mut fields: Map<_, _> = ours.as_object().cloned().unwrap_or_default();
            fields.extend(extra.clone());
            let kept = fields.iter().filter(|(_, value)| !value.is_null());
            let kept: String =
                kept.map(|(key, value)| format!("{}:{value},", json!(key))).collect();
            format!("{{{kept}{opening}")
        };
        let limit =
            if settings.max_completion_tokens { "max_completion_tokens" } else { "max_tokens" };
        Ok(Self {
            before_prompt: start(json!({
                "model": model,
                "stream": true,
                "stream_options": {"include_usage": true},
                "ignore_eos": true,
            })),
            after_prompt: format!(r#"{closing},"{limit}":"#),
            hint_before_prompt: start(json!({"model": model})),
            hint_after_prompt: closing,
        })
    }

    /// A hint about the prompt that `write_prompt` appends as a JSON value.
    pub(super) fn hint(&self, ttl: Duration, write_prompt: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
        let mut body = self.hint_before_prompt.clone().into_bytes();
        write_prompt(&mut body);
        let (after, ttl_s) = (self.hint_after_prompt, ttl.as_secs_f64());
        write!(body, r#"{after},"ttl_s":{ttl_s}}}"#).expect("a Vec grows");
        body
    }
}

/// The bodies of one run.
pub(super) struct Bodies {
    pub(super) workload: Arc<Workload>,
    template: Template,
    prompts: Prompts,
    shelf: Mutex<Shelf>,
    has_room: Condvar,
}

#[derive(Default)]
struct Shelf {
    ready: HashMap<usize, Vec<u8>>,
    bytes: usize,
    /// The first request whose body has not been started.
    next: usize,
    is_taken: Vec<bool>,
    is_closed: bool,
}

impl Bodies {
    pub(super) fn new(workload: Arc<Workload>, template: Template, prompts: Prompts) -> Self {
        let is_taken = vec![false; workload.trace().requests().len()];
        let shelf = Mutex::new(Shelf { is_taken, ..Shelf::default() });
        Self { workload, template, prompts, shelf, has_room: Condvar::new() }
    }

    /// Builds the body of the request at `position`.
    pub(super) fn build(&self, position: usize) -> Vec<u8> {
        let request = &self.workload.trace().requests()[position];
        let mut body = self.template.before_prompt.clone().into_bytes();
        body.reserve(7 * request.input_tokens as usize + 32);
        self.prompts.write(position, request, &mut body);
        let after = &self.template.after_prompt;
        write!(body, "{after}{}}}", request.output_tokens).expect("a Vec grows");
        body
    }

    /// Builds the hint for the request at `position`.
    pub(super) fn build_hint(&self, position: usize, ttl: Duration) -> Vec<u8> {
        let request = &self.workload.trace().requests()[position];
        self.template.hint(ttl, |body| self.prompts.write(position, request, body))
    }

    /// The body of the request at `position`, if it is ready. If not, it is the caller's to build.
    pub(super) fn take(&self, position: usize) -> Option<Vec<u8>> {
        let mut shelf = self.lock();
        shelf.is_taken[position] = true;
        let body = shelf.ready.remove(&position)?;
        shelf.bytes -= body.capacity();
        self.has_room.notify_one();
        Some(body)
    }

    /// Builds bodies in the trace's order until the shelf is full. False if none is left to build.
    pub(super) fn fill(&self) -> bool {
        let mut shelf = self.lock();
        while shelf.bytes < AHEAD_BYTES {
            let next = (shelf.next..shelf.is_taken.len()).find(|&at| !shelf.is_taken[at]);
            let Some(position) = next.filter(|_| !shelf.is_closed) else { return false };
            shelf.next = position + 1;
            drop(shelf);
            let body = self.build(position);
            shelf = self.lock();
            if !shelf.is_taken[position] {
                shelf.bytes += body.capacity();
                shelf.ready.insert(position, body);
            }
        }
        !shelf.is_closed
    }

    /// Fills the shelf whenever it has room, until all is built or it is closed.
    pub(super) fn keep_filled(&self) {
        while self.fill() {
            let is_full = |shelf: &mut Shelf| shelf.bytes >= AHEAD_BYTES && !shelf.is_closed;
            drop(self.has_room.wait_while(self.lock(), is_full));
        }
    }

    pub(super) fn close(&self) {
        self.lock().is_closed = true;
        self.has_room.notify_one();
    }

    fn lock(&self) -> MutexGuard<'_, Shelf> {
        self.shelf.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
