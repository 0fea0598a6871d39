//! The formats that hold text, ShareGPT and OpenAI's batch input, reduced to lengths and block ids.

use super::error::{Fault, Problem};
use super::format::Format;
use super::number::{first_word, tokens};
use super::object::Object;
use super::scan::{Row, Scan, Turn};
use crate::MAX_TOKENS;

const BLOCK_SIZE: u32 = 16;
/// The bytes that count as a token when there is no tokenizer.
const BYTES_PER_TOKEN: usize = 4;
const ASSUMED_OUTPUT: u32 = 256;

pub(crate) fn begin(format: Format, scan: &mut Scan) {
    scan.describe(format, false, Some(scan.options.block_size.unwrap_or(BLOCK_SIZE)));
    scan.note(match scan.options.encode {
        Some(_) => "the text is reduced to its lengths and shared prefixes".to_owned(),
        None => format!(
            "the text is reduced to its lengths and shared prefixes, estimated at \
             {BYTES_PER_TOKEN} bytes a token; pass --tokenizer to count them"
        ),
    });
}

/// Each answer in a conversation is a request whose prompt is everything before it.
pub(crate) fn read_sharegpt(conversation: &Object, scan: &mut Scan) -> Result<(), Problem> {
    let line = conversation.line();
    let mut prompt = Prompt::default();
    let mut after = None;
    let mut answered = false;
    for message in conversation.list("conversations")? {
        let key = |one, other| if message.json(other).is_some() { other } else { one };
        let role = message.required(key("from", "role"), |role| Ok(role.to_lowercase()))?;
        let is_answer = match role.as_str() {
            "gpt" | "chatgpt" | "assistant" | "bing" | "bard" | "model" | "function_call" => true,
            "human" | "user" | "system" | "tool" | "function" | "observation" => false,
            _ => {
                let fault = Fault::is_not(&role, "a known speaker, such as human, gpt or system");
                return Err(fault.at(message.place(key("from", "role"))));
            }
        };
        let input = prompt.tokens.len();
        prompt.add_field(&role, &message, key("value", "content"), scan)?;
        answered = is_answer && input > 0;
        if answered {
            let id = Some(scan.rows());
            let turn = Turn { id, after, ..Turn::default() };
            prompt.push(input, (prompt.tokens.len() - input) as u32, turn, conversation, scan)?;
            after = id;
        } else if is_answer {
            scan.tally("opening answers without a question, kept as history only", line);
        }
    }
    if !answered {
        scan.tally("conversations whose unanswered end makes no request", line);
    }
    Ok(())
}

/// One line of a batch for `/v1/chat/completions`, `/v1/completions` or `/v1/responses`.
pub(crate) fn read_batch(line: &Object, scan: &mut Scan) -> Result<(), Problem> {
    if let Some(url) = line.text("url")
        && !["completions", "responses"].iter().any(|route| url.trim().ends_with(route))
    {
        return Err(Fault::is_not(&url, "a route that generates text").at(line.place("url")));
    }
    let mut prompt = Prompt::default();
    for key in ["body.tools", "body.instructions"] {
        if line.value(key).is_some() {
            prompt.add_field("system", line, key, scan)?;
        }
    }
    let keys = ["body.messages", "body.prompt", "body.input"];
    let key = keys.into_iter().find(|key| line.value(key).is_some()).unwrap_or(keys[0]);
    let json = line.value(key).unwrap_or("[]");
    if !json.starts_with('[') {
        prompt.add_field("user", line, key, scan)?;
    } else if key == "body.prompt" {
        let ids: Vec<u32> = serde_json::from_str(json)
            .map_err(|_| Fault::is_not(json, "one prompt, as text or ids").at(line.place(key)))?;
        prompt.add("user", &ids).map_err(|fault| fault.at(line.place(key)))?;
    } else {
        for message in line.list(key)? {
            prompt.add_message(&message, scan)?;
        }
    }
    let mut limit = None;
    for key in ["body.max_tokens", "body.max_output_tokens", "body.max_completion_tokens"] {
        // Null sets no limit, as in the API, but a blank is a count that was lost.
        if line.value(key).is_some() {
            limit = Some(line.required(key, tokens)?);
        }
    }
    let output = limit.or(scan.options.assume_output).unwrap_or_else(|| {
        scan.tally("requests without max_tokens, given 256 (see --assume-output)", line.line());
        ASSUMED_OUTPUT
    });
    prompt.push(prompt.tokens.len(), output, Turn::default(), line, scan)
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
        output: u32,
        turn: Turn,
        record: &Object,
        scan: &mut Scan,
    ) -> Result<(), Problem> {
        let size = scan.origin().block_size.unwrap_or(BLOCK_SIZE) as usize;
        let name = |block: &[[u8; 8]]| first_word(blake3::hash(block.as_flattened()));
        let blocks = scan.chain(0, self.tokens[..input].chunks_exact(size).map(name).collect());
        let row = Row { micros: 0, input: input as u32, output, blocks, turn };
        scan.push(row, record.line()).map_err(|fault| fault.at(record.place("")))
    }
}

fn pack(bytes: &[u8]) -> u32 {
    bytes.iter().fold(0, |id, &byte| id << 8 | u32::from(byte))
}
