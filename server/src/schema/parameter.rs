//! How to read an argument that is written as bare text.

use std::collections::HashMap;

use serde_json::Value;

use super::shape::{Shape, shapes};
use super::tree::resolve;
use super::types::{JsonType, Types};

/// The most alternatives of a tool's schema whose parameters are looked at.
const MAX_OBJECTS: usize = 16;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Parameter {
    pub(crate) types: Types,
    /// Whether a string is written as in JSON, because its grammar cannot hold it as bare text.
    pub(crate) is_quoted: bool,
}

impl Parameter {
    /// `is_enforced` says that a grammar holds the value to `schema`.
    pub(crate) fn new(root: &Value, schema: &Value, is_enforced: bool) -> Self {
        let types = Types::allowed(root, schema);
        let has_other_types = types != JsonType::String.into();
        let could_be_misread = |text: &str| {
            let word = text.trim();
            let is_json =
                word.parse::<Value>().is_ok() || ["True", "False", "None"].contains(&word);
            text.contains("</") || text.contains("<parameter") || has_other_types && is_json
        };
        let can_be_bare = |shape: &Shape| match shape {
            Shape::Values(values) => !values.iter().filter_map(Value::as_str).any(could_be_misread),
            Shape::Any | Shape::Typed(..) => true,
        };
        let is_plain = || shapes(root, schema).is_some_and(|all| all.iter().all(can_be_bare));
        Self { types, is_quoted: is_enforced && types.has(JsonType::String) && !is_plain() }
    }
}

/// The parameters that a tool's schema lists, and any others.
pub(crate) fn parameters(
    root: &Value,
    is_enforced: bool,
) -> (HashMap<String, Parameter>, Parameter) {
    let objects = match shapes(root, root) {
        Some(shapes) => {
            let object =
                |shape| if let Shape::Typed(_, schema) = shape { Some(schema) } else { None };
            shapes.into_iter().filter_map(object).take(MAX_OBJECTS).collect()
        }
        None => vec![resolve(root, root).1],
    };
    let parameter = |schema| Parameter::new(root, schema, is_enforced);
    let listed = objects.iter().filter_map(|object| object["properties"].as_object()).flatten();
    let others = objects.first().and_then(|object| object.get("additionalProperties"));
    let others = others.filter(|others| others.is_object()).map(parameter).unwrap_or_default();
    (listed.map(|(key, schema)| (key.clone(), parameter(schema))).collect(), others)
}
