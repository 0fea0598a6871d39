//! The formats that hold text and no counts: conversations, OpenAI's batch input and plain requests.

use std::sync::Arc;

use serde_json::{Value, json};

use super::body::{Body, parsed};
use super::cells::span;
use super::error::{Fault, Problem};
use super::format::Format;
use super::number::{Numbers, first_word, tokens};
use super::object::Object;
use super::scan::{Row, Scan, Turn};
use crate::{MAX_TOKENS, Text};

const BLOCK_SIZE: u32 = 16;
/// The bytes that count as a token when there is no tokenizer.
const BYTES_PER_TOKEN: usize = 4;
const ASSUMED_OUTPUT: u32 = 256;
const PROMPT_KEYS: [&str; 4] = ["messages", "prompt", "input", "text_input"];
/// Of those that a request has, the last counts.
const LIMIT_KEYS: [&str; 5] =
    ["max_tokens", "max_output_tokens", "max_completion_tokens", "output_tokens", "output_length"];
/// The time of a plain request, in milliseconds as in aiperf's files.
const TIME_KEY: &str = "timestamp";

/// The format of a file that starts with `first`, if it is one of these.
pub(crate) fn format_of(first: &Object) -> Option<Format> {
    let has = |name: &str| first.json(name).is_some();
    let is_answered = first.text("messages.-1.role").is_some_and(|role| role == "assistant");
    // `input` is too common a name for a count.
    let has_text = |key| first.value(key).is_some_and(|json| json.starts_with(['"', '[']));
    if has("conversations") || is_answered && !LIMIT_KEYS.into_iter().any(has) {
        Some(Format::ShareGpt)
    } else if has("custom_id") && has("body") {
        Some(Format::OpenAiBatch)
    } else {
        let is_request = has("messages.0.role") || has_text("prompt") || has_text("text_input");
        // A log's own counts and times would be lost, so it is asked for `--columns`.
        let is_logged = first.keys().map(str::to_lowercase).any(|key| {
            let is_ours = LIMIT_KEYS.contains(&&*key) || key == TIME_KEY;
            !is_ours
                && ["token", "len", "time", "usage", "_at"].iter().any(|sign| key.contains(sign))
        });
        (is_request && !is_logged).then_some(Format::Requests)
    }
}

pub(crate) fn begin(format: Format, first: &Object, scan: &mut Scan) {
    let timed = format == Format::Requests && first.json(TIME_KEY).is_some();
    scan.describe(format, timed, Some(scan.options.block_size.unwrap_or(BLOCK_SIZE)));
    let what = match scan.options.keep_text {
        true => "the text is sent, and measured for its lengths and shared prefixes",
        false => "the text is reduced to its lengths and shared prefixes",
    };
    scan.note(match scan.options.encode {
        Some(_) => what.to_owned(),
        None => format!(
            "{what}, estimated at {BYTES_PER_TOKEN} bytes a token; pass --tokenizer to count them"
        ),
    });
}

/// Each answer in a conversation is a request whose prompt is everything before it.
pub(crate) fn read_conversation(conversation: &Object, scan: &mut Scan) -> Result<(), Problem> {
    let line = conversation.line();
    let mut prompt = Prompt::default();
    for key in ["tools", "system"] {
        if conversation.text(key).is_some_and(|text| !matches!(text.trim(), "" | "[]")) {
            prompt.add_field("system", conversation, key, scan)?;
        }
    }
    let mut body = scan.options.keep_text.then(|| opening(&conversation.whole()));
    let mut after = None;
    let mut answered = false;
    let list =
        if conversation.json("conversations").is_some() { "conversations" } else { "messages" };
    for message in conversation.list(list)? {
        let key = |one, other| if message.json(other).is_some() { other } else { one };
        let speaker = message.required(key("from", "role"), |role| Ok(role.to_lowercase()))?;
        let role = match speaker.as_str() {
            "gpt" | "chatgpt" | "assistant" | "bing" | "bard" | "model" | "function_call" => {
                "assistant"
            }
            "human" | "user" => "user",
            "system" | "developer" => "system",
            "tool" | "function" | "observation" => "tool",
            _ => {
                let fault =
                    Fault::is_not(&speaker, "a known speaker, such as human, gpt or system");
                return Err(fault.at(message.place(key("from", "role"))));
            }
        };
        let input = prompt.tokens.len();
        match message.value("tool_calls") {
            Some(_) => prompt.add_message(&message, scan)?,
            None => prompt.add_field(&speaker, &message, key("value", "content"), scan)?,
        }
        answered = role == "assistant" && input > 0;
        if answered {
            let id = Some(scan.rows());
            let turn = Turn { id, after, ..Turn::default() };
            let text = scan.keep_text(|| body.as_ref().filter(|body| !body.messages.is_empty()));
            let output = (prompt.tokens.len() - input) as u32;
            prompt.push(input, (0, output, turn, text), conversation, scan)?;
            after = id;
        } else if role == "assistant" {
            scan.tally("opening answers without a question, kept as history only", line);
        }
        if let Some(body) = &mut body {
            add_said(body, (&speaker, role), &message, key("value", "content"));
        }
    }
    if !answered {
        scan.tally("conversations whose unanswered end makes no request", line);
    }
    Ok(())
}

/// The tools and the system prompt that a conversation has beside its messages.
fn opening(conversation: &Value) -> Body {
    let mut body = Body::with_fields(conversation);
    if let Some(system) = conversation["system"].as_str().filter(|text| !text.trim().is_empty()) {
        body.add(&json!({"role": "system", "content": system}));
    }
    body
}

/// Adds a message of a conversation. ShareGPT's calls and their results have no ids, and get some.
fn add_said(body: &mut Body, (speaker, role): (&str, &str), message: &Object, key: &str) {
    let whole = message.whole();
    if whole["role"] == role && (role != "tool" || whole["tool_call_id"].is_string()) {
        return body.add(&whole);
    }
    let said = Value::from(message.text(key).unwrap_or_default());
    let call =
        Some(parsed(&said)).filter(|call| speaker == "function_call" && call["name"].is_string());
    let last_call = body.messages.last().map(|last| last["tool_calls"][0]["id"].clone());
    let part = match (call, last_call.filter(|id| role == "tool" && id.is_string())) {
        (Some(call), _) => {
            let id = format!("call{:05}", body.messages.len());
            json!({"type": "tool_call", "id": id, "name": call["name"], "arguments": call["arguments"]})
        }
        (None, Some(id)) => json!({"type": "tool_result", "id": id, "result": said}),
        (None, None) => json!({"type": "text", "text": said}),
    };
    // A result that answers no call can only be told by the user.
    body.add(&json!({"role": if role == "tool" { "user" } else { role }, "parts": [part]}));
}

/// One line of a batch for `/v1/chat/completions`, `/v1/completions` or `/v1/responses`.
pub(crate) fn read_batch(line: &Object, scan: &mut Scan) -> Result<(), Problem> {
    if let Some(url) = line.text("url")
        && !["completions", "responses"].iter().any(|route| url.trim().ends_with(route))
    {
        return Err(Fault::is_not(&url, "a route that generates text").at(line.place("url")));
    }
    let text = scan.keep_text(|| Body::of(&line.nested(line.value("body")?)?.whole()));
    read_body(line, "body.", (0, text), scan)
}

/// The body of a request on a line of its own, perhaps with its time.
pub(crate) fn read_request(line: &Object, scan: &mut Scan) -> Result<(), Problem> {
    let unit = scan.options.time_unit.map(|unit| unit.micros());
    let time = |text: &str| {
        let number = Numbers::new(None, b',').real(text)?;
        if unit.is_none() && (number.fract() != 0.0 || (1.4e9..2.2e9).contains(&number)) {
            let reason = format!("{text} looks like seconds; pass --time-unit s or ms");
            return Err(Fault::Ambiguous(reason));
        }
        span(number * unit.unwrap_or(1e3)).ok_or_else(|| Fault::is_not(text, "a time"))
    };
    let at = scan.origin().timed.then(|| line.required(TIME_KEY, time)).transpose()?;
    if at.is_none() && line.value(TIME_KEY).is_some() {
        let reason = "this request has a time, and the first of the file has none";
        return Err(Fault::Bad(reason.into()).at(line.place(TIME_KEY)));
    }
    if line.value("session_id").is_some() {
        scan.tally(
            "requests with a session_id, each read as a whole prompt by itself",
            line.line(),
        );
    }
    let text = scan.keep_text(|| Body::of(&line.whole()));
    read_body(line, "", (at.unwrap_or_default().as_micros() as i64, text), scan)
}

/// The request whose keys in `line` start with `within`.
fn read_body(
    line: &Object,
    within: &str,
    (micros, text): (i64, Option<Arc<Text>>),
    scan: &mut Scan,
) -> Result<(), Problem> {
    let path = |key: &str| format!("{within}{key}");
    let mut prompt = Prompt::default();
    for key in ["tools", "instructions", "system"].map(path) {
        if line.value(&key).is_some() {
            prompt.add_field("system", line, &key, scan)?;
        }
    }
    let keys = PROMPT_KEYS.map(path);
    let key = keys.iter().find(|key| line.value(key).is_some()).unwrap_or(&keys[0]);
    let json = line.value(key).unwrap_or("[]");
    if !json.starts_with('[') {
        prompt.add_field("user", line, key, scan)?;
    } else if key.ends_with("prompt") {
        let ids: Vec<u32> = serde_json::from_str(json)
            .map_err(|_| Fault::is_not(json, "one prompt, as text or ids").at(line.place(key)))?;
        prompt.add("user", &ids).map_err(|fault| fault.at(line.place(key)))?;
    } else {
        for message in line.list(key)? {
            prompt.add_message(&message, scan)?;
        }
    }
    let mut limit = None;
    for key in LIMIT_KEYS.map(path) {
        // Null sets no limit, as in the API, but a blank is a count that was lost.
        if line.value(&key).is_some() {
            limit = Some(line.required(&key, tokens)?);
        }
    }
    let output = limit.or(scan.options.assume_output).unwrap_or_else(|| {
        scan.tally("requests without max_tokens, given 256 (see --assume-output)", line.line());
        ASSUMED_OUTPUT
    });
    prompt.push(prompt.tokens.len(), (micros, output, Turn::default(), text), line, scan)
}

/// The tokens of a prompt, each marked with who said it.
#[derive(Default)]
struct Prompt {
    tokens: Vec<[u8; 8]>,
}

impl Prompt {
    fn add(&mut self, role: &str, ids: &[u32]) -> Result<(), Fault> {
        if self.tokens.len() + ids.len() > MAX_TOKENS as usize {
            return Err(Fault::Bad(format!("the text is over the limit of {MAX_TOKENS} tokens")));
        }
        let speaker = first_word(blake3::hash(role.as_bytes()));
        self.tokens.extend(ids.iter().map(|&id| (speaker ^ u64::from(id)).to_le_bytes()));
        Ok(())
    }

    /// Adds the text under `key`. A value that is no string, such as a list of tools, counts as
    /// its compact JSON.
    fn add_field(
        &mut self,
        role: &str,
        object: &Object,
        key: &str,
        scan: &Scan,
    ) -> Result<(), Problem> {
        let located = |fault: Fault| fault.at(object.place(key));
        let json = object.value(key).ok_or_else(|| located(Fault::missing()))?;
        let text = match serde_json::from_str(json) {
            Ok(serde_json::Value::String(text)) => text,
            Ok(other) => other.to_string(),
            // Scraped text has halves of surrogate pairs, which are no string.
            Err(_) => json.to_owned(),
        };
        let ids = match &scan.options.encode {
            Some(encode) => encode(&text).map_err(|error| located(Fault::Bad(error)))?,
            None => text.as_bytes().chunks(BYTES_PER_TOKEN).map(pack).collect(),
        };
        self.add(role, &ids).map_err(located)
    }

    fn add_message(&mut self, message: &Object, scan: &mut Scan) -> Result<(), Problem> {
        let role = message.text("role").unwrap_or_default().trim().to_lowercase();
        let calls = ["tool_calls", "arguments", "output"].into_iter();
        let calls: Vec<_> = calls.filter(|key| message.value(key).is_some()).collect();
        match message.value("content") {
            Some(parts) if parts.starts_with('[') => {
                for part in message.list("content")? {
                    match part.value("text") {
                        Some(_) => self.add_field(&role, &part, "text", scan)?,
                        None => scan.tally("images, files and sounds, not counted", part.line()),
                    }
                }
            }
            None if !calls.is_empty() => {}
            _ => self.add_field(&role, message, "content", scan)?,
        }
        calls.into_iter().try_for_each(|key| self.add_field(&role, message, key, scan))
    }

    /// Passes on a request whose prompt is the first `input` tokens.
    fn push(
        &self,
        input: usize,
        (micros, output, turn, text): (i64, u32, Turn, Option<Arc<Text>>),
        record: &Object,
        scan: &mut Scan,
    ) -> Result<(), Problem> {
        let size = scan.origin().block_size.unwrap_or(BLOCK_SIZE) as usize;
        let name = |block: &[[u8; 8]]| first_word(blake3::hash(block.as_flattened()));
        let blocks = scan.chain(0, self.tokens[..input].chunks_exact(size).map(name).collect());
        let row = Row { micros, input: input as u32, output, blocks, turn, text };
        scan.push(row, record.line()).map_err(|fault| fault.at(record.place("")))
    }
}

fn pack(bytes: &[u8]) -> u32 {
    bytes.iter().fold(0, |id, &byte| id << 8 | u32::from(byte))
}
