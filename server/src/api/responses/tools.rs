//! The tools of a request of the Responses API.

use std::collections::HashMap;

use serde_json::{Map, Value};

use crate::api::error::{ApiError, ApiResult};
use crate::api::fields::{Fields, convert};
use crate::api::tools::{self, ToolList};
use crate::frontend::Tools;

/// The namespace and the name of each tool that has one, by the name that the model knows.
pub(super) type Namespaced = HashMap<String, (String, String)>;

/// The name by which the model knows a tool.
pub(super) fn qualified(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.into(), |namespace| format!("{namespace}.{name}"))
}

/// Takes the fields about tools, and puts them into `echo` for the response.
pub(super) fn take(
    fields: &mut Fields,
    echo: &mut Map<String, Value>,
) -> ApiResult<(Tools, Namespaced)> {
    let (mut list, mut namespaced, mut offered) =
        (ToolList::default(), Namespaced::new(), Vec::new());
    let unsupported = |field: &str| {
        ApiError::invalid(
            &format!("{field}.type"),
            "only `function` tools, and a `namespace` of them, are supported",
        )
    };
    for (field, tool) in tools::sent(fields)? {
        match tool["type"].as_str().unwrap_or_default() {
            "function" => list.add_flat(&field, &tool, "parameters")?,
            "namespace" => {
                let namespace: String = convert(&format!("{field}.name"), tool["name"].clone())?;
                let members: Vec<Value> =
                    convert(&format!("{field}.tools"), tool["tools"].clone())?;
                for (at, mut member) in members.into_iter().enumerate() {
                    let field = format!("{field}.tools[{at}]");
                    if member["type"] != "function" {
                        return Err(unsupported(&field));
                    }
                    let name: String = convert(&format!("{field}.name"), member["name"].take())?;
                    let known_as = qualified(Some(&namespace), &name);
                    member["name"] = known_as.as_str().into();
                    list.add_flat(&field, &member, "parameters")?;
                    namespaced.insert(known_as, (namespace.clone(), name));
                }
            }
            // Codex offers it to every server. The response's own list shows that it was left out.
            "web_search" => continue,
            _ => return Err(unsupported(&field)),
        }
        offered.push(tool);
    }
    let choice: Value = fields.take("tool_choice")?.unwrap_or("auto".into());
    let parallel = fields.flag("parallel_tool_calls", true)?;
    let tools = list.choose(tools::choice(&choice)?, parallel)?;
    echo.insert("tools".into(), offered.into());
    echo.insert("tool_choice".into(), choice);
    echo.insert("parallel_tool_calls".into(), parallel.into());
    Ok((tools, namespaced))
}
