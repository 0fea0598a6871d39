//! The tools that a model is offered, and the calls that its answer may have.

use serde_json::{Map, Value, json};

use super::error::{RequestError, RequestResult};
use super::schema_limits::check_size;
use crate::chat::{CallFormat, Calls, ChatFormat, Signature};
use crate::grammar::Callable;
use crate::schema::{self, Obstacles};

pub(crate) struct Tool {
    pub(crate) name: String,
    pub(crate) parameters: Option<Map<String, Value>>,
    /// Whether its arguments are held to `parameters` even if the call is not forced.
    pub(crate) is_strict: bool,
    /// What the template lists.
    pub(crate) definition: Value,
}

#[derive(PartialEq, Eq)]
pub(crate) enum ToolChoice {
    None,
    Auto,
    Required,
    Named(String),
}

pub(crate) struct Tools {
    /// For the template.
    pub(crate) listed: Vec<Value>,
    /// Those that may be called.
    functions: Vec<Tool>,
    choice: ToolChoice,
    parallel: bool,
}

impl Tools {
    /// With [`ToolChoice::None`] there are none, so the model is not tempted.
    pub(crate) fn new(
        mut functions: Vec<Tool>,
        choice: ToolChoice,
        parallel: bool,
    ) -> RequestResult<Self> {
        functions.retain(|_| choice != ToolChoice::None);
        let listed = functions.iter_mut().map(|tool| tool.definition.take()).collect();
        if let ToolChoice::Named(name) = &choice {
            functions.retain(|tool| tool.name == *name);
        }
        let problem = match &choice {
            ToolChoice::Required if functions.is_empty() => "needs `tools`".into(),
            ToolChoice::Named(name) if functions.is_empty() => {
                format!("`tools` has no function `{name}`")
            }
            _ => return Ok(Self { listed, functions, choice, parallel }),
        };
        Err(RequestError::invalid("tool_choice", problem))
    }

    /// The calls to look for in the answer, and those for a grammar unless the model is free to
    /// write them as it likes. `is_structured` says that content is held to a grammar.
    pub(crate) fn calls(
        self,
        chat: &ChatFormat,
        is_structured: bool,
        obstacles: &mut Obstacles,
    ) -> RequestResult<(Option<Calls>, Option<Callable>)> {
        let (format, required) = (chat.calls, self.choice != ToolChoice::Auto);
        let is_strict = |function: &Tool| required || function.is_strict;
        if self.functions.is_empty() {
            return Ok((None, None));
        } else if is_structured && !required && format == CallFormat::Llama3 {
            return Err(RequestError::invalid(
                "tool_choice",
                "this model's calls are plain JSON, so `auto` cannot be used with a response format",
            ));
        }
        let has_grammar = is_structured || self.functions.iter().any(is_strict);
        let with_schema = |function: Tool| {
            let is_strict = is_strict(&function);
            let mut schema = arguments(function.parameters.unwrap_or_default());
            schema::strip_notes(&mut schema);
            (is_strict, function.name, schema)
        };
        let functions: Vec<_> = self.functions.into_iter().map(with_schema).collect();
        let enforced = functions.iter().filter(|(is_strict, ..)| *is_strict);
        check_size("tools", enforced.map(|(.., schema)| schema))?;

        let (mut signatures, mut tools) = (Vec::new(), Vec::new());
        let budget = schema::Budget::default();
        for (is_strict, name, mut schema) in functions {
            if is_strict {
                schema::rewrite(&mut schema, &budget);
                obstacles.find(&mut schema, Some(&name));
            } else if format == CallFormat::QwenXml && check_size("tools", [&schema]).is_err() {
                // Finding the types of its parameters could take any time.
                schema = json!({});
            }
            signatures.push(Signature::new(format, name.clone(), &schema, is_strict));
            tools.push((name, if is_strict { schema } else { json!({"type": "object"}) }));
        }
        let anywhere = format != CallFormat::Llama3 && !is_structured;
        let calls = Calls { format, tools: signatures.into(), anywhere, several: self.parallel };
        // A model that never learnt to call does not know when to stop.
        let can_repeat = chat.knows_tools && format.can_repeat();
        let several = self.parallel && !matches!(self.choice, ToolChoice::Named(_)) && can_repeat;
        let callable = has_grammar.then(|| Callable::new(format, tools, required, several));
        Ok((
            Some(calls),
            callable.transpose().map_err(|cause| RequestError::invalid("tools", cause))?,
        ))
    }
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
