//! `tools`, `tool_choice` and `parallel_tool_calls`.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::error::{ApiError, ApiResult};
use super::fields::{Fields, convert};
use super::structured_output;
use crate::chat::{CallFormat, Calls, ChatFormat, Signature, is_name_char};
use crate::grammar::Callable;
use crate::schema::{self, Obstacles};

const MAX_TOOLS: usize = 1024;
const MAX_NAME_BYTES: usize = 128;

#[derive(Deserialize)]
struct ToolFunction {
    name: String,
    parameters: Option<Map<String, Value>>,
    strict: Option<bool>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum ToolChoice {
    Auto,
    Required,
    Named,
}

/// The tools that a model is offered.
pub(super) struct Tools {
    /// As the client wrote them, for the template.
    pub(super) listed: Vec<Value>,
    /// Those that may be called.
    functions: Vec<ToolFunction>,
    choice: ToolChoice,
    parallel: bool,
}

impl Tools {
    /// With `tool_choice: "none"` there are none, so the model is not tempted.
    pub(super) fn take(fields: &mut Fields) -> ApiResult<Self> {
        let mut listed: Vec<Value> = fields.take("tools")?.unwrap_or_default();
        if listed.len() > MAX_TOOLS {
            return Err(ApiError::invalid("tools", format!("may list at most {MAX_TOOLS} tools")));
        }
        let mut functions: Vec<ToolFunction> = Vec::new();
        for (index, tool) in listed.iter().enumerate() {
            functions.push(function(&format!("tools[{index}]"), tool, &functions)?);
        }
        let invalid = |problem: &str| Err(ApiError::invalid("tool_choice", problem));
        let asked = fields.take::<Value>("tool_choice")?.unwrap_or("auto".into());
        let choice = match (asked.as_str(), asked["function"]["name"].as_str()) {
            (Some("auto"), _) => ToolChoice::Auto,
            (Some("none"), _) => {
                (listed, functions) = Default::default();
                ToolChoice::Auto
            }
            (Some("required"), _) if functions.is_empty() => return invalid("needs `tools`"),
            (Some("required"), _) => ToolChoice::Required,
            (_, Some(name)) => {
                functions.retain(|function| function.name == name);
                if functions.is_empty() {
                    return invalid(&format!("`tools` has no function `{name}`"));
                }
                ToolChoice::Named
            }
            _ => {
                return invalid(
                    r#"must be "none", "auto", "required" or {"type": "function", "function": {"name": ...}}"#,
                );
            }
        };
        Ok(Self { listed, functions, choice, parallel: fields.flag("parallel_tool_calls", true)? })
    }

    /// The calls to look for in the answer, and those for a grammar unless the model is free to
    /// write them as it likes. `is_structured` says that content is held to a grammar.
    pub(super) fn calls(
        self,
        chat: &ChatFormat,
        is_structured: bool,
        obstacles: &mut Obstacles,
    ) -> ApiResult<(Option<Calls>, Option<Callable>)> {
        let (format, required) = (chat.calls, self.choice != ToolChoice::Auto);
        let is_strict = |function: &ToolFunction| required || function.strict == Some(true);
        if self.functions.is_empty() {
            return Ok((None, None));
        } else if is_structured && !required && format == CallFormat::Llama3 {
            return Err(ApiError::invalid(
                "tool_choice",
                "this model's calls are plain JSON, so `auto` cannot be used with a response format",
            ));
        }
        let has_grammar = is_structured || self.functions.iter().any(is_strict);
        let with_schema = |function: ToolFunction| {
            (
                is_strict(&function),
                function.name,
                arguments(function.parameters.unwrap_or_default()),
            )
        };
        let functions: Vec<_> = self.functions.into_iter().map(with_schema).collect();
        let enforced = functions.iter().filter(|(is_strict, ..)| *is_strict);
        structured_output::check_size("tools", enforced.map(|(.., schema)| schema))?;

        let (mut signatures, mut tools) = (Vec::new(), Vec::new());
        for (is_strict, name, mut schema) in functions {
            if is_strict {
                schema::rewrite(&mut schema);
                obstacles.find(&mut schema, Some(&name));
            }
            signatures.push(Signature::new(format, name.clone(), &schema, is_strict));
            tools.push((name, if is_strict { schema } else { json!({"type": "object"}) }));
        }
        let anywhere = format != CallFormat::Llama3 && !is_structured;
        let calls = Calls { format, tools: signatures.into(), anywhere, several: self.parallel };
        // A model that never learnt to call does not know when to stop.
        let can_repeat = chat.knows_tools && format.can_repeat();
        let several = self.parallel && self.choice != ToolChoice::Named && can_repeat;
        let callable = has_grammar.then(|| Callable::new(format, tools, required, several));
        Ok((Some(calls), callable.transpose().map_err(|cause| ApiError::invalid("tools", cause))?))
    }
}

fn function(field: &str, tool: &Value, earlier: &[ToolFunction]) -> ApiResult<ToolFunction> {
    if tool.get("type").is_some_and(|kind| kind != "function") {
        return Err(ApiError::invalid(&format!("{field}.type"), "only `function` is supported"));
    }
    let function: ToolFunction = convert(&format!("{field}.function"), tool["function"].clone())?;
    let name = &function.name;
    let kind = function.parameters.as_ref().and_then(|schema| schema.get("type"));
    let (part, problem) =
        if !(1..=MAX_NAME_BYTES).contains(&name.len()) || !name.chars().all(is_name_char) {
            ("name", format!("must be 1 to {MAX_NAME_BYTES} letters, digits or any of _-.:/"))
        } else if earlier.iter().any(|other| other.name == *name) {
            ("name", format!("an earlier tool is also named `{name}`"))
        } else if kind.is_some_and(|kind| kind != "object") {
            ("parameters", "must be the schema of an object".into())
        } else {
            return Ok(function);
        };
    Err(ApiError::invalid(&format!("{field}.function.{part}"), problem))
}

/// The schema that arguments are held to. JSON Schema allows properties that it does not list,
/// but a function takes none, so they are ruled out wherever the list is plainly complete.
fn arguments(mut schema: Map<String, Value>) -> Value {
    const PLAIN: [&str; 7] =
        ["type", "properties", "required", "title", "description", "$defs", "$schema"];
    let listed = schema.get("properties");
    let is_listed =
        |name: &Value| listed.zip(name.as_str()).is_some_and(|(l, n)| l.get(n).is_some());
    let is_complete = (schema.is_empty() || listed.is_some())
        && schema.keys().all(|keyword| PLAIN.contains(&keyword.as_str()))
        && schema.get("required").and_then(Value::as_array).into_iter().flatten().all(is_listed);
    if is_complete {
        schema.insert("additionalProperties".into(), false.into());
    }
    schema.insert("type".into(), "object".into());
    schema.into()
}
