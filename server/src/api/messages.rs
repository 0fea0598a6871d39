//! Turns `messages`, with their tools and the template's variables, into a prompt.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::app::App;
use super::error::{ApiError, ApiResult};
use super::fields::{Fields, convert};
use super::prompt::Prompt;
use super::surrogates;
use super::tools::Tools;
use crate::chat::{Effort, PromptEnd, Thinking, close_json};

const MAX_MESSAGES: usize = 32_768;
/// How many times longer than its body a prompt may be. Its lane was chosen by the body's size.
const MAX_GROWTH: usize = 16;
/// What a template may write beyond that, and beyond twice its own source and default variables.
const SPARE_BYTES: usize = 16 << 10;
const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];
/// Variables that come from fields of their own.
const RESERVED: [&str; 5] =
    ["messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template"];

impl App {
    /// Renders and tokenizes a conversation, in the same way for every route.
    pub(super) fn chat_prompt(
        &self,
        messages: Vec<Map<String, Value>>,
        fields: &mut Fields,
    ) -> ApiResult<(Prompt, Tools, Thinking)> {
        if messages.is_empty() {
            return Err(ApiError::invalid("messages", "needs at least one message"));
        } else if messages.len() > MAX_MESSAGES {
            let problem = format!("may list at most {MAX_MESSAGES} messages");
            return Err(ApiError::invalid("messages", problem));
        }
        let messages = messages.into_iter().enumerate().map(|each| normalize(each, fields));
        let messages = messages.collect::<ApiResult<_>>()?;
        let (mut tools, variables) = (Tools::take(fields)?, self.template_variables(fields)?);
        let (listed, end) = (std::mem::take(&mut tools.listed), prompt_end(fields)?);
        let most = self.max_rendered_bytes(fields.body_bytes);
        let text = self.chat.render(&self.tokenizer, messages, listed, end, variables, most);
        let text = match text.map_err(|error| ApiError::invalid("messages", error))? {
            Some(text) => text,
            None if most == self.max_text_bytes() => return Err(self.text_too_long("messages")),
            None => {
                let problem = format!(
                    "the chat template makes over {most} bytes of them, the limit for a body of this size"
                );
                return Err(ApiError::invalid("messages", problem));
            }
        };
        let thinking = self.chat.thinking(&text, end);
        let prompt =
            self.text_prompt("messages", text, fields.flag("add_special_tokens", false)?)?;
        Ok((prompt, tools, thinking))
    }

    fn max_rendered_bytes(&self, body_bytes: usize) -> usize {
        let defaults =
            self.options.template_variables.values().map(|value| value.to_string().len());
        let own = self.tokenizer.template_bytes() + defaults.sum::<usize>();
        (SPARE_BYTES + 2 * own + MAX_GROWTH * body_bytes).min(self.max_text_bytes())
    }

    fn template_variables(&self, fields: &mut Fields) -> ApiResult<Map<String, Value>> {
        let mut variables = self.options.template_variables.clone();
        if let Some(effort) = fields.take::<Effort>("reasoning_effort")? {
            self.chat.set_effort(effort, &mut variables);
        }
        let name = "chat_template_kwargs";
        let own: Map<String, Value> = fields.take(name)?.unwrap_or_default();
        if let Some(key) = RESERVED.iter().find(|&&key| own.contains_key(key)) {
            return Err(ApiError::invalid(name, format!("may not set `{key}`")));
        }
        variables.extend(own);
        Ok(variables)
    }
}

fn prompt_end(fields: &mut Fields) -> ApiResult<PromptEnd> {
    let name = "continue_final_message";
    match (fields.flag(name, false)?, fields.take("add_generation_prompt")?) {
        (true, Some(true)) => {
            Err(ApiError::invalid(name, "cannot be used with `add_generation_prompt`"))
        }
        (true, _) => Ok(PromptEnd::Continued),
        (false, Some(false)) => Ok(PromptEnd::Closed),
        (false, _) => Ok(PromptEnd::NewAnswer),
    }
}

/// A message as templates expect it: with a role that they know, its content as one string, and
/// the arguments of its calls as objects.
fn normalize(
    (index, mut message): (usize, Map<String, Value>),
    fields: &mut Fields,
) -> ApiResult<Value> {
    let field = |name: &str| format!("messages[{index}].{name}");
    // Clients send an earlier answer back with its unused fields null or empty, and templates test
    // only whether a key is there.
    message.retain(|key, value| !value.is_null() && (key != "tool_calls" || *value != json!([])));
    let role = message.get("role").and_then(Value::as_str);
    let role = match ROLES.into_iter().find(|&known| Some(known) == role) {
        Some("developer") => "system",
        Some(role) => role,
        None => {
            let problem = format!("must be one of {}", ROLES.join(", "));
            return Err(ApiError::invalid(&field("role"), problem));
        }
    };
    if let Some(name) = ["function_call", "audio"].iter().find(|&&key| message.contains_key(key)) {
        return Err(ApiError::invalid(&field(name), "this field is not supported"));
    }
    let (content, thought) = match message.get_mut("content").map(Value::take).unwrap_or_default() {
        Value::Null if ["assistant", "tool"].contains(&role) => Default::default(),
        content => text(&field("content"), content)?,
    };
    if let Some(calls) = message.get_mut("tool_calls") {
        let list: Vec<Value> = convert(&field("tool_calls"), calls.take())?;
        let one = |(at, each)| call(&field(&format!("tool_calls[{at}]")), each, fields);
        *calls = list.into_iter().enumerate().map(one).collect::<ApiResult<_>>()?;
    }
    let sent = ["reasoning", "reasoning_content", "thinking"].map(|key| message.shift_remove(key));
    let sent = sent.into_iter().flatten().chain([thought.into()]);
    if let Some(reasoning) = sent.into_iter().find(|text| text.is_string() && text != "") {
        message.insert("reasoning".into(), reasoning.clone());
        message.insert("reasoning_content".into(), reasoning);
    }
    message.extend([("role".into(), role.into()), ("content".into(), content.into())]);
    Ok(message.into())
}

/// The text in `content`, and the reasoning.
fn text(field: &str, content: Value) -> ApiResult<(String, String)> {
    let parts = match content {
        Value::String(text) => return Ok((text, String::new())),
        Value::Array(parts) => parts,
        _ => return Err(ApiError::invalid(field, "must be a string or a list of parts")),
    };
    let (mut texts, mut thoughts) = (Vec::new(), Vec::new());
    for (at, mut part) in parts.into_iter().enumerate() {
        let (list, key) = match part["type"].as_str() {
            None if part.is_string() => {
                texts.push(convert(field, part)?);
                continue;
            }
            Some("text" | "input_text" | "output_text") => (&mut texts, "text"),
            Some("refusal") => (&mut texts, "refusal"),
            Some("thinking") => (&mut thoughts, "thinking"),
            Some("reasoning" | "reasoning_text") => (&mut thoughts, "text"),
            Some("redacted_thinking") => continue,
            other => return Err(not_text(&format!("{field}[{at}].type"), other)),
        };
        // Mistral's clients have reasoning as a list of parts.
        list.push(text(&format!("{field}[{at}].{key}"), part[key].take())?.0);
    }
    Ok((texts.join("\n"), thoughts.join("\n")))
}

fn not_text(field: &str, kind: Option<&str>) -> ApiError {
    let is_named = |medium: &&str| kind.is_some_and(|kind| kind.contains(medium));
    match ["image", "audio", "video", "file", "document"].into_iter().find(is_named) {
        Some(medium) => {
            let problem = format!(
                "{medium} input is not supported: this server runs only the text part of a model"
            );
            ApiError::invalid(field, problem).with_code("unsupported_content")
        }
        None => ApiError::invalid(field, "only `text` and `thinking` parts are supported"),
    }
}

fn call(field: &str, call: Value, fields: &mut Fields) -> ApiResult<Value> {
    #[derive(Deserialize)]
    struct SentCall {
        id: Option<String>,
        function: SentFunction,
    }
    #[derive(Deserialize)]
    struct SentFunction {
        name: String,
        #[serde(default)]
        arguments: Value,
    }
    let SentCall { id, function: SentFunction { name, arguments } } = convert(field, call)?;
    let field = format!("{field}.function.arguments");
    let arguments: Option<Map<String, Value>> = match arguments {
        // A model wrote them, so it is no mistake of the client's if they are cut off or broken.
        Value::String(text) => {
            let text =
                close_json(&String::from_utf8_lossy(&surrogates::replace_lone(text.as_bytes())));
            convert(&field, fields.parse_part(&field, &text)?)?
        }
        other => convert(&field, other)?,
    };
    let function = json!({"name": name, "arguments": arguments.unwrap_or_default()});
    Ok(json!({"id": id.unwrap_or_default(), "type": "function", "function": function}))
}
