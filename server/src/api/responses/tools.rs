//! The tools of a request of the Responses API.

use std::collections::{HashMap, HashSet};

use serde_json::{Map, Value};

use super::custom;
use crate::api::error::{ApiError, ApiResult};
use crate::api::fields::{Fields, convert};
use crate::api::tools::{self, ToolList};
use crate::frontend::Tools;

/// What the client calls its tools, by the names that the model knows.
#[derive(Default)]
pub(super) struct ToolNames {
    /// The namespace and the name of each tool that has one.
    pub(super) namespaced: HashMap<String, (String, String)>,
    pub(super) custom: HashSet<String>,
}

/// The name by which the model knows a tool.
pub(super) fn qualified(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.into(), |namespace| format!("{namespace}.{name}"))
}

/// Takes the fields about tools, and puts them into `echo` for the response.
pub(super) fn take(
    fields: &mut Fields,
    echo: &mut Map<String, Value>,
) -> ApiResult<(Tools, ToolNames)> {
    let (mut list, mut names, mut offered) =
        (ToolList::default(), ToolNames::default(), Vec::new());
    for (field, tool) in tools::sent(fields)? {
        match tool["type"].as_str().unwrap_or_default() {
            "namespace" => {
                let namespace: String = convert(&format!("{field}.name"), tool["name"].clone())?;
                let members: Vec<Value> =
                    convert(&format!("{field}.tools"), tool["tools"].clone())?;
                for (at, mut member) in members.into_iter().enumerate() {
                    let field = format!("{field}.tools[{at}]");
                    let name: String = convert(&format!("{field}.name"), member["name"].clone())?;
                    let known_as = qualified(Some(&namespace), &name);
                    member["name"] = known_as.as_str().into();
                    add(&mut list, &mut names, &field, &member)?;
                    names.namespaced.insert(known_as, (namespace.clone(), name));
                }
            }
            // Codex offers it to every server. The response's own list shows that it was left out.
            "web_search" => continue,
            _ => add(&mut list, &mut names, &field, &tool)?,
        }
        offered.push(tool);
    }
    let choice: Value = fields.take("tool_choice")?.unwrap_or("auto".into());
    let parallel = fields.flag("parallel_tool_calls", true)?;
    let tools = list.choose(tools::choice(&choice)?, parallel)?;
    echo.insert("tools".into(), offered.into());
    echo.insert("tool_choice".into(), choice);
    echo.insert("parallel_tool_calls".into(), parallel.into());
    Ok((tools, names))
}

fn add(list: &mut ToolList, names: &mut ToolNames, field: &str, tool: &Value) -> ApiResult<()> {
    match tool["type"].as_str() {
        Some("function") => list.add_flat(field, tool, "parameters"),
        Some("custom") => {
            names.custom.extend(tool["name"].as_str().map(String::from));
            list.add_flat(field, &custom::as_function(field, tool)?, "parameters")
        }
        _ => Err(ApiError::invalid(
            &format!("{field}.type"),
            "only `function` and `custom` tools, and a `namespace` of them, are supported",
        )),
    }
}
