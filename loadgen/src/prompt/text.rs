//! Sends the words that a trace holds.
//!
//! The first pass is sent word for word, with a `cache_salt` that keeps it from the cache of earlier
//! runs. Not every server heeds a salt, so text that it may have seen also starts with a mark.

use std::collections::BTreeMap;
use std::io::Write;

use serde_json::value::RawValue;
use serde_json::{Map, Value, json};
use terrace_traces::{Invalid, Text, TextPrompt, Trace};

use super::pass_salt;
use crate::client::Endpoint;

/// How many of its own ids a prompt of ids is marked with.
const MARK_IDS: u32 = 8;

/// That a trace's text is to be sent, and what that takes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SendText {
    /// The only route that takes all of it. Plain prompts can go to either.
    pub(crate) endpoint: Option<Endpoint>,
}

impl SendText {
    /// Checks that `trace` has text, and that one route takes it.
    pub fn of(trace: &Trace) -> Result<Self, Invalid> {
        let texts = trace.requests().iter().filter_map(|request| request.text.as_deref());
        let mut needs = texts.clone().filter_map(|text| match &text.prompt {
            TextPrompt::Messages(_) => Some(Endpoint::Chat),
            TextPrompt::Completion(json) => json.starts_with('[').then_some(Endpoint::Completions),
        });
        let endpoint = needs.next();
        let refuse = |reason: &str| Err(Invalid(format!("--send-text: {reason}")));
        if texts.clone().next().is_none() {
            return refuse(
                "the trace holds no prompts or messages; conversations, batch files, API requests \
                 and logs that record content do. Spans need gen_ai.input.messages: the older \
                 gen_ai.prompt.N attributes are not read",
            );
        }
        match needs.all(|other| Some(other) == endpoint) {
            true => Ok(Self { endpoint }),
            false => refuse("the trace mixes chats with token ids, which no one route takes"),
        }
    }
}

/// The texts of one run.
pub(crate) struct Texts {
    pub(crate) endpoint: Endpoint,
    pub(crate) seed: u64,
    /// Whether the first pass is to hit the cache of other runs.
    pub(crate) reuses_cache: bool,
    /// Whether the salt alone is not trusted to keep the first pass from that cache.
    pub(crate) marks_first_pass: bool,
    /// The user's fields, which replace the trace's.
    pub(crate) extra_body: Map<String, Value>,
}

impl Texts {
    /// Appends the fields of a request in `pass`, the prompt last and with no comma after it.
    pub(crate) fn write(&self, pass: usize, text: &Text, out: &mut Vec<u8>) {
        let salt = pass_salt(self.seed, pass);
        let salt_json = format!(r#""{salt:016x}""#);
        let fields: BTreeMap<&str, &RawValue> =
            serde_json::from_str(&text.fields).expect("a reader wrote an object");
        let fields = fields.into_iter().map(|(key, json)| (key, json.get()));
        let salted = (pass > 0 || !self.reuses_cache).then_some(("cache_salt", &*salt_json));
        for (key, json) in fields.chain(salted) {
            if !self.extra_body.contains_key(key) {
                write!(out, r#""{key}":{json},"#).expect("a Vec grows");
            }
        }
        let is_marked = pass > 0 || self.marks_first_pass && !self.reuses_cache;
        let first = |json: &str, pointer: &str| match is_marked {
            true => marked(json, pointer, salt),
            false => json.to_owned(),
        };
        let written = match (&text.prompt, self.endpoint) {
            (TextPrompt::Completion(json), Endpoint::Completions) => {
                write!(out, r#""prompt":{}"#, first(json, ""))
            }
            (TextPrompt::Completion(json), Endpoint::Chat) => {
                write!(out, r#""messages":[{{"role":"user","content":{}}}]"#, first(json, ""))
            }
            (TextPrompt::Messages(messages), _) => {
                write!(out, r#""messages":[{}"#, first(&messages[0], "/content"))
                    .and_then(|()| messages[1..].iter().try_for_each(|json| write!(out, ",{json}")))
                    .and_then(|()| write!(out, "]"))
            }
        };
        written.expect("a Vec grows");
    }
}

/// `json` with a mark made of `salt` at the start of the content that `pointer` names.
fn marked(json: &str, pointer: &str, salt: u64) -> String {
    let mut whole: Value = serde_json::from_str(json).expect("a reader wrote JSON");
    let mark = format!("[{:08x}] ", salt as u32);
    match whole.pointer_mut(pointer) {
        Some(Value::String(text)) => text.insert_str(0, &mark),
        Some(Value::Array(ids)) if pointer.is_empty() => {
            let pick = |byte: u32| ids[(salt >> (8 * byte)) as u8 as usize % ids.len()].clone();
            let picked: Vec<_> = (0..MARK_IDS).map(pick).collect();
            ids.splice(..0, picked);
        }
        Some(Value::Array(parts)) => parts.insert(0, json!({"type": "text", "text": mark})),
        _ => whole["content"] = mark.into(),
    }
    whole.to_string()
}
