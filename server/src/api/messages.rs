//! Turns `messages`, with their tools and the template's variables, into a prompt.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::app::App;
use super::error::{ApiError, ApiResult};
use super::fields::{Fields, convert};
use super::prompt::Prompt;
use super::tools::Tools;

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
    ) -> ApiResult<(Prompt, Tools)> {
        if messages.is_empty() {
            return Err(ApiError::invalid("messages", "needs at least one message"));
        } else if messages.len() > MAX_MESSAGES {
            let problem = format!("may list at most {MAX_MESSAGES} messages");
            return Err(ApiError::invalid("messages", problem));
        }
        let messages = messages.into_iter().enumerate().map(|each| normalize(each, fields));
        let messages = messages.collect::<ApiResult<_>>()?;
        let (mut tools, variables) = (Tools::take(fields)?, self.template_variables(fields)?);
        let (listed, opens_answer) =
            (std::mem::take(&mut tools.listed), fields.flag("add_generation_prompt", true)?);
        let most = self.max_rendered_bytes(fields.body_bytes);
        let text =
            self.chat.render(&self.tokenizer, messages, listed, opens_answer, variables, most);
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
        Ok((self.text_prompt("messages", text, fields.flag("add_special_tokens", false)?)?, tools))
    }

    fn max_rendered_bytes(&self, body_bytes: usize) -> usize {
        let defaults =
            self.options.template_variables.values().map(|value| value.to_string().len());
        let own = self.tokenizer.template_bytes() + defaults.sum::<usize>();
        (SPARE_BYTES + 2 * own + MAX_GROWTH * body_bytes).min(self.max_text_bytes())
    }

    fn template_variables(&self, fields: &mut Fields) -> ApiResult<Map<String, Value>> {
        let mut variables = self.options.template_variables.clone();
        let name = "reasoning_effort";
        match fields.take::<String>(name)? {
            Some(effort) if self.tokenizer.template_mentions(name) => {
                variables.insert(name.into(), effort.into());
            }
            Some(effort) if effort == "none" => {
                variables.insert("enable_thinking".into(), false.into());
            }
            Some(_) => return Err(ApiError::invalid(name, "this model takes only `none`")),
            None => {}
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
    let content = match message.get_mut("content").map(Value::take).unwrap_or_default() {
        Value::Null if role == "assistant" => String::new(),
        content => text(&field("content"), content)?,
    };
    if let Some(calls) = message.get_mut("tool_calls") {
        let list: Vec<Value> = convert(&field("tool_calls"), calls.take())?;
        let one = |(at, each)| call(&field(&format!("tool_calls[{at}]")), each, fields);
        *calls = list.into_iter().enumerate().map(one).collect::<ApiResult<_>>()?;
    }
    if let Some(reasoning) = message.get("reasoning").cloned() {
        message.entry("reasoning_content").or_insert(reasoning);
    }
    message.extend([("role".into(), role.into()), ("content".into(), content.into())]);
    Ok(message.into())
}

fn text(field: &str, content: Value) -> ApiResult<String> {
    let part = |(at, mut part): (usize, Value)| match part["type"] == "text" {
        true => convert::<String>(&format!("{field}[{at}].text"), part["text"].take()),
        false => Err(ApiError::invalid(
            &format!("{field}[{at}].type"),
            "only `text` parts are supported",
        )),
    };
    match content {
        Value::String(text) => Ok(text),
        Value::Array(parts) => {
            Ok(parts.into_iter().enumerate().map(part).collect::<ApiResult<Vec<_>>>()?.join("\n"))
        }
        _ => Err(ApiError::invalid(field, "must be a string or a list of parts")),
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
        Value::String(text) if text.trim().is_empty() => None,
        Value::String(text) => convert(&field, fields.parse_part(&field, &text)?)?,
        other => convert(&field, other)?,
    };
    let function = json!({"name": name, "arguments": arguments.unwrap_or_default()});
    Ok(json!({"id": id.unwrap_or_default(), "type": "function", "function": function}))
}
