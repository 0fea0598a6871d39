//! `tools`, `tool_choice` and `parallel_tool_calls`.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::error::{ApiError, ApiResult};
use super::fields::{Fields, convert};
use crate::chat::is_name_char;
use crate::frontend::{Tool, ToolChoice, Tools};

const MAX_TOOLS: usize = 1024;
pub(super) const MAX_NAME_BYTES: usize = 128;

#[derive(Deserialize)]
struct ToolFunction {
    name: String,
    parameters: Option<Map<String, Value>>,
    strict: Option<bool>,
}

/// The tools of one request, each checked as it is added.
#[derive(Default)]
pub(super) struct ToolList(Vec<Tool>);

impl ToolList {
    /// `definition` is a tool as chat completions have it, and `field` is where its name is.
    fn add(&mut self, field: &str, definition: Value) -> ApiResult<()> {
        if self.0.len() == MAX_TOOLS {
            return Err(too_many());
        }
        let function: Map<String, Value> = convert(field, definition["function"].clone())?;
        let ToolFunction { name, parameters, strict } = convert(field, function.into())?;
        let kind = parameters.as_ref().and_then(|schema| schema.get("type"));
        let (part, problem) =
            if !(1..=MAX_NAME_BYTES).contains(&name.len()) || !name.chars().all(is_name_char) {
                ("name", format!("must be 1 to {MAX_NAME_BYTES} letters, digits or any of _-.:/"))
            } else if self.0.iter().any(|other| other.name == name) {
                ("name", format!("an earlier tool is also named `{name}`"))
            } else if kind.is_some_and(|kind| kind != "object") {
                ("parameters", "must be the schema of an object".into())
            } else {
                self.0.push(Tool { name, parameters, is_strict: strict == Some(true), definition });
                return Ok(());
            };
        Err(ApiError::invalid(&format!("{field}.{part}"), problem))
    }

    /// Adds a tool that has its name in itself, and its schema under `schema_key`.
    pub(super) fn add_flat(
        &mut self,
        field: &str,
        tool: &Value,
        schema_key: &str,
    ) -> ApiResult<()> {
        let keys = [("name", "name"), ("description", "description"), ("parameters", schema_key)];
        let present = keys.into_iter().filter(|(_, sent)| !tool[sent].is_null());
        let mut function: Value = present.map(|(key, sent)| (key, tool[sent].clone())).collect();
        if tool["strict"] == true {
            function["strict"] = true.into();
        }
        self.add(field, json!({"type": "function", "function": function}))
    }

    pub(super) fn choose(self, choice: ToolChoice, parallel: bool) -> ApiResult<Tools> {
        Ok(Tools::new(self.0, choice, parallel)?)
    }
}

fn too_many() -> ApiError {
    ApiError::invalid("tools", format!("may list at most {MAX_TOOLS} tools"))
}

/// The field `tools`, with the name of each item.
pub(super) fn sent(fields: &mut Fields) -> ApiResult<Vec<(String, Value)>> {
    let tools: Vec<Value> = fields.take("tools")?.unwrap_or_default();
    if tools.len() > MAX_TOOLS {
        return Err(too_many());
    }
    Ok(tools.into_iter().enumerate().map(|(at, tool)| (format!("tools[{at}]"), tool)).collect())
}

/// The `tool_choice` of either of OpenAI's APIs.
pub(super) fn choice(asked: &Value) -> ApiResult<ToolChoice> {
    let is_tool = asked["type"] == "function" || asked["type"] == "custom";
    let flat = || asked["name"].as_str().filter(|_| is_tool);
    match (asked.as_str(), asked["function"]["name"].as_str().or_else(flat)) {
        (Some("auto"), _) => Ok(ToolChoice::Auto),
        (Some("none"), _) => Ok(ToolChoice::None),
        (Some("required"), _) => Ok(ToolChoice::Required),
        (_, Some(name)) => Ok(ToolChoice::Named(name.into())),
        _ => Err(ApiError::invalid(
            "tool_choice",
            r#"must be "none", "auto", "required" or an object that names a function"#,
        )),
    }
}

/// The tools of a chat completion.
pub(super) fn take(fields: &mut Fields) -> ApiResult<Tools> {
    let mut list = ToolList::default();
    for (field, tool) in sent(fields)? {
        if tool.get("type").is_some_and(|kind| kind != "function") {
            return Err(ApiError::invalid(
                &format!("{field}.type"),
                "only `function` is supported",
            ));
        }
        list.add(&format!("{field}.function"), tool)?;
    }
    let choice = choice(&fields.take("tool_choice")?.unwrap_or("auto".into()))?;
    list.choose(choice, fields.flag("parallel_tool_calls", true)?)
}
