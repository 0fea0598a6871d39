//! The tools of a request of the Responses API.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use super::custom;
use crate::api::error::{ApiError, ApiResult};
use crate::api::fields::{Fields, convert};
use crate::api::tools::{self, MAX_NAME_BYTES, ToolList};
use crate::frontend::Tools;

/// The function that stands for a `tool_search` which the client runs.
pub(super) const SEARCH: &str = "tool_search";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ToolKind {
    Function,
    Custom,
    Search,
}

/// A tool as its client knows it.
pub(super) struct ClientTool {
    pub(super) kind: ToolKind,
    pub(super) namespace: Option<String>,
    pub(super) name: String,
}

/// By the name that the model knows.
pub(super) type ClientTools = HashMap<String, ClientTool>;

/// The tools that items of the input add, each with its field.
pub(super) type LoadedTools = Vec<(String, Value)>;

/// The name by which the model knows a tool.
pub(super) fn qualified(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.into(), |namespace| format!("{namespace}.{name}"))
}

/// Takes the fields about tools, and puts them into `echo` for the response.
pub(super) fn take(
    fields: &mut Fields,
    loaded: LoadedTools,
    echo: &mut Map<String, Value>,
) -> ApiResult<(Tools, ClientTools)> {
    let (mut offer, mut offered) = (Offer::default(), Vec::new());
    for (field, tool) in tools::sent(fields)?.into_iter().filter(|(_, tool)| !is_left_out(tool)) {
        offer.add(&field, &tool)?;
        offered.push(tool);
    }
    offer.skips_known = true;
    for (field, tool) in loaded.iter().filter(|(_, tool)| !is_left_out(tool)) {
        offer.add(field, tool)?;
    }
    let choice: Value = fields.take("tool_choice")?.unwrap_or("auto".into());
    let parallel = fields.flag("parallel_tool_calls", true)?;
    let tools = offer.list.choose(tools::choice(&choice)?, parallel)?;
    echo.insert("tools".into(), offered.into());
    echo.insert("tool_choice".into(), choice);
    echo.insert("parallel_tool_calls".into(), parallel.into());
    Ok((tools, offer.known))
}

/// Codex offers `web_search` to every server, and a search among the request's own tools is
/// needless, as the model sees them all. The response's own list shows that they were left out.
fn is_left_out(tool: &Value) -> bool {
    tool["type"] == "web_search" || tool["type"] == SEARCH && tool["execution"] != "client"
}

#[derive(Default)]
struct Offer {
    list: ToolList,
    known: ClientTools,
    /// Two searches may find the same tool.
    skips_known: bool,
}

impl Offer {
    fn add(&mut self, field: &str, tool: &Value) -> ApiResult<()> {
        if tool["type"] != "namespace" {
            return self.add_one(field, tool, None);
        }
        let namespace: String = convert(&format!("{field}.name"), tool["name"].clone())?;
        let members: Vec<Value> = convert(&format!("{field}.tools"), tool["tools"].clone())?;
        members.iter().enumerate().try_for_each(|(at, member)| {
            self.add_one(&format!("{field}.tools[{at}]"), member, Some(namespace.clone()))
        })
    }

    fn add_one(&mut self, field: &str, tool: &Value, namespace: Option<String>) -> ApiResult<()> {
        let (kind, mut function) = match tool["type"].as_str() {
            Some("function") => (ToolKind::Function, tool.clone()),
            Some("custom") => (ToolKind::Custom, custom::as_function(field, tool)?),
            Some(SEARCH) => (ToolKind::Search, tool.clone()),
            _ => {
                let problem = "only `function`, `custom` and `tool_search` tools, and a `namespace` of them, are supported";
                return Err(ApiError::invalid(&format!("{field}.type"), problem));
            }
        };
        let name: String = match kind {
            ToolKind::Search => SEARCH.into(),
            _ => convert(&format!("{field}.name"), function["name"].take())?,
        };
        let known_as = qualified(namespace.as_deref(), &name);
        if !(self.skips_known && self.known.contains_key(&known_as)) {
            function["name"] = known_as.as_str().into();
            self.list.add_flat(field, &function, "parameters")?;
            self.known.insert(known_as, ClientTool { kind, namespace, name });
        }
        Ok(())
    }
}

/// What the model is told of a search: the tools that it now has.
pub(super) fn found(tools: &[Value]) -> String {
    let names = |tool: &Value| match (tool["name"].as_str(), tool["tools"].as_array()) {
        // It is refused when the tools are added, and would be repeated for each member here.
        (Some(name), _) if name.len() > MAX_NAME_BYTES => Vec::new(),
        (namespace, Some(members)) => {
            let names = members.iter().filter_map(|member| member["name"].as_str());
            names.map(|name| qualified(namespace, name)).collect()
        }
        (name, None) => Vec::from_iter(name.map(String::from)),
    };
    json!({"loaded_tools": tools.iter().flat_map(names).collect::<Value>()}).to_string()
}
